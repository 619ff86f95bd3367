"""Time and memory, each measured in a new process, with imports and compilation counted.

    python -m benchmarks.resources

The fits start from 20,000 draws. Throughput is that of a second, compiled call to `integrate`, so
it covers the points, the flow, its Jacobian, the density and the sums.
"""

import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import flowqmc as fq
from benchmarks import cold
from benchmarks.harness import Study, median, timed

DRAWS = 20_000
REPLICATES = 16


def fit(name, seed, **choices):
    from flowqmc.problems import get_problem

    problem = get_problem(name)
    target = fq.Target(problem.log_density, dim=problem.dim)
    draws = problem.draw(DRAWS, seed)
    return target, fq.fit_transport(target, draws, seed, method=fq.Method(**choices))


def fit_only(name, seed):
    fit(name, seed)
    return {}


def through_a_flow(name, points, seed):
    target, transport = fit(name, seed, charts=1, flow=True)
    run = partial(fq.integrate, target, seed=seed, transport=transport, replicates=REPLICATES)
    run(n=4096)
    return {"points_per_second": points / timed(run, n=points // REPLICATES)[1]}


def demo(seed):
    from flowqmc.demo.run import run_demo

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        run_demo(output=Path(folder), seed=seed)
    return {}


JOBS = {
    "fit_2d": ("fit_transport on banana", partial(fit_only, "banana")),
    "fit_30d": ("fit_transport on mixture30", partial(fit_only, "mixture30")),
    "flow_2d": ("fit one flow to banana, 2^24 points", partial(through_a_flow, "banana", 2**24)),
    "flow_30d": (
        "fit one flow to mixture30, 2^21 points",
        partial(through_a_flow, "mixture30", 2**21),
    ),
    "demo": ("the default demo", demo),
}


def perform(name, seed):
    return JOBS[name][1](seed)


def measure(name, column, seed, options):
    return cold.call("benchmarks.resources.perform", name, seed)


def tabulate(records):
    for name, (description, _) in JOBS.items():
        if runs := records.of(name):
            has_rate = "points_per_second" in runs[0]
            yield {
                "job": description,
                "whole process (s)": median(runs, "seconds"),
                "peak memory (MB)": median(runs, "peak_mb"),
                "weighted points/s": median(runs, "points_per_second") if has_rate else None,
            }


if __name__ == "__main__":
    Study(
        name="resources",
        description=__doc__,
        problems=tuple(JOBS),
        measure=measure,
        tabulate=tabulate,
    ).main()
