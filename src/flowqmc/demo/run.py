"""The demo: integrate a target with a known answer, then redraw the paper's pictures for it."""

from pathlib import Path

import numpy as np

from flowqmc.demo.convergence import PAPER_METHOD, Curve, integrate_curve, paper_curves
from flowqmc.integration.integrate import fit_transport, integrate
from flowqmc.integration.result import Result
from flowqmc.integration.summary import aligned, footnotes, significant
from flowqmc.maps.transport import Transport
from flowqmc.plots.demo import error_figure, flow_figure
from flowqmc.problems import Problem, get_problem
from flowqmc.progress import Progress
from flowqmc.targets.target import Target

_DRAWS = 20_000
_REPLICATES = 32
_SIZES = tuple(2**k for k in range(6, 15))
_SECONDS_PER_CURVE = 5.0  # of modelled work


def run_demo(name: str = "banana", output: Path = Path("flowqmc-demo"), seed: int = 0) -> Result:
    """Integrate one of `flowqmc.problems` at default settings, and print how close that came.

    Two pictures go to the folder `output`: NAME-flow.png and NAME-errors.png.
    """
    problem = get_problem(name)
    output.mkdir(parents=True, exist_ok=True)
    target, draws = Target(problem.log_density, dim=problem.dim), problem.draw(_DRAWS, seed)

    print(f"Integrating {name} ({problem.dim}-D), starting from {_DRAWS:,} draws.\n", flush=True)
    result = integrate(target, samples=draws, seed=seed)
    print(_beside_the_truth(problem, result), "", *footnotes(result), sep="\n")

    print("\nFitting one flow with the paper's choices, to compare its estimators.\n", flush=True)
    flow = fit_transport(target, draws, seed, method=PAPER_METHOD)
    curves = _curves(problem, target, flow, result.transport, seed)
    print(_final_errors(curves), end="\n\n")

    figures = {
        "flow": flow_figure(problem, flow, seed),
        "errors": error_figure(f"{name} ({problem.dim}-D), {_REPLICATES} replicates", curves),
    }
    for kind, figure in figures.items():
        figure.savefig(path := output / f"{name}-{kind}.png", dpi=120)
        print(f"Wrote {path}")
    return result


def _curves(
    problem: Problem, target: Target, flow: Transport, default: Transport, seed: int
) -> dict[str, Curve]:
    sizes = [n for n in _SIZES if n * _REPLICATES * flow.seconds <= _SECONDS_PER_CURVE]
    curves: dict[str, Curve] = {}
    with Progress() as progress:
        progress.show("Measuring errors")
        for points in "random", "sobol":
            curves |= paper_curves(problem, flow, points, sizes, _REPLICATES, seed)
        curves["flowqmc defaults"] = integrate_curve(
            problem, target, default, sizes, _REPLICATES, seed
        )
    return curves


def _beside_the_truth(problem: Problem, result: Result) -> str:
    labels = [f"E[x[{i}]]" for i in range(problem.dim)] + ["log evidence"]
    estimates = np.append(result.mean, result.log_evidence)
    stderrs = np.append(result.stderr, result.log_evidence_stderr)
    truths = np.append(problem.mean, problem.log_evidence)
    rows = [
        (label, significant(x, se), significant(truth, se), f"{x - truth:.1e}", f"{se:.1e}")
        for label, x, truth, se in zip(labels, estimates, truths, stderrs, strict=True)
    ]
    return aligned([("", "estimate", "exact", "error", "stderr"), *rows])


def _final_errors(curves: dict[str, Curve]) -> str:
    n = next(iter(curves.values())).sizes[-1]
    rows = [
        (name, *(f"{rmse:.1e}" for rmse in curve.rmse[:, -1])) for name, curve in curves.items()
    ]
    return aligned([(f"RMSE at N = {n:,}", "E[x]", "E[x²]"), *rows])
