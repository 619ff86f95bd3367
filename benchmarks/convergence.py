"""With the paper's choices, FM-QMC levels off and FM-ISQMC does not, out to a million points.

    python -m benchmarks.convergence

The choices are `flowqmc.demo.convergence.PAPER_METHOD`.
The late slope is fitted to the five largest N.
The Monte Carlo estimators hold no surprise, and stop earlier.
"""

import numpy as np
from matplotlib.figure import Figure

import flowqmc as fq
from benchmarks.harness import Study
from flowqmc.demo.convergence import PAPER_METHOD, Curve, paper_curves
from flowqmc.plots.demo import draw_errors
from flowqmc.problems import get_problem

NAMES = ("banana", "square", "mixture30")
DRAWS = 20_000
REPLICATES = 8
LARGEST_MONTE_CARLO = 2**16
LATE = 5


def measure(name, column, seed, options):
    problem = get_problem(name)
    target = fq.Target(problem.log_density, dim=problem.dim)
    transport = fq.fit_transport(target, problem.draw(DRAWS, seed), seed, method=PAPER_METHOD)
    sizes = [2**k for k in range(6, options.log2_n + 1)]
    early = [n for n in sizes if n <= LARGEST_MONTE_CARLO]
    curves = paper_curves(problem, transport, "random", early, REPLICATES, seed)
    curves |= paper_curves(problem, transport, "sobol", sizes, REPLICATES, seed)
    return {"curves": {k: [c.sizes.tolist(), c.rmse.tolist()] for k, c in curves.items()}}


def stored_curves(records):
    """Each problem's curves by estimator, from its first seed."""
    return {
        name: {key: Curve(*map(np.array, arrays)) for key, arrays in runs[0]["curves"].items()}
        for name in NAMES
        if (runs := records.of(name))
    }


def tabulate(records):
    for name, curves in stored_curves(records).items():
        for estimator, curve in curves.items():
            yield {
                "target": name,
                "estimator": estimator,
                "N": curve.sizes[-1],
                "RMSE of E[x], E[x²]": curve.rmse[:, -1],
                "slopes": [f"{slope:.2f}" for slope in curve.slopes],
                "late slopes": [f"{slope:.2f}" for slope in curve.last(LATE).slopes],
            }


def draw(records):
    problems = stored_curves(records)
    figure = Figure(figsize=(4 * len(problems), 3.6), layout="constrained")
    for index, (name, curves) in enumerate(problems.items(), start=1):
        draw_errors(figure.add_subplot(1, len(problems), index, title=name), curves, moment=0)
    return figure


def add_options(parser):
    parser.add_argument("--log2-n", type=int, default=20, help="the largest N is 2 to this power")


if __name__ == "__main__":
    Study(
        name="convergence",
        description=__doc__,
        problems=NAMES,
        add_options=add_options,
        measure=measure,
        tabulate=tabulate,
        draw=draw,
    ).main()
