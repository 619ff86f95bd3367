"""nautilus and pocoMC at their defaults, free to use both cores."""

from functools import partial

from benchmarks.peers.evidence import MAX_CALLS, TOLERANCE, run_nautilus, run_pocomc
from benchmarks.problems import numpy_likelihoods

CORES = 2


def nautilus(entry):
    # The likelihood is vectorised, so the workers serve only to train the networks.
    return _marks(entry, partial(run_nautilus, pool=(None, CORES)))


def pocomc(entry):
    return _marks(entry, run_pocomc)


def _marks(entry, run):
    problem, marks = numpy_likelihoods.load(entry.problem, entry.data), []
    for log_evidence, error, work in run(problem, entry.seed):
        details = {"claimed": float(error), "work": float(work), "calls": problem.calls}
        marks.append(entry.mark(log_evidence, rate=0.5, **details))
        waited = entry.seconds - marks[0]["seconds"]
        enough = error <= TOLERANCE and waited > entry.patience
        if enough or error <= entry.tol or problem.calls >= MAX_CALLS:
            break
    return marks
