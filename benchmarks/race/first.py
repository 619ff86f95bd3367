"""The time from starting Python to a first answer on a 2-D density, at default settings."""

import numpy as np

from benchmarks.harness import Study, median
from benchmarks.race.process import Contestant, add_options

NAMES = ("banana", "warped")


def measure(name, column, seed, options):
    from flowqmc.problems import get_problem

    problem = get_problem(name)
    run = Contestant("ours.first_answer").run(name, seed, options)
    (mark,) = run.pop("marks")
    errors = (mark["estimate"] - problem.mean) / np.sqrt(np.diag(problem.covariance))
    return run | {"seconds": mark["seconds"], "error": np.abs(errors).max()}


def tabulate(records):
    for name in NAMES:
        if runs := records.of(name):
            seconds, error = median(runs, "seconds"), median(runs, "error")
            yield {"density": name, "seconds": seconds, "worst error / sd": error}


STUDY = Study(
    name="race_first",
    description=__doc__,
    problems=NAMES,
    seeds=range(3),
    add_options=add_options,
    measure=measure,
    tabulate=tabulate,
)
