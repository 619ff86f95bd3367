"""flowqmc, at its default settings. Each function imports only what its own problem needs."""

from functools import partial

import numpy as np

import flowqmc as fq
from benchmarks.outcome import UNREACHABLE


def first_answer(entry):
    from flowqmc.problems import get_problem

    problem = get_problem(entry.problem)
    result = fq.integrate(fq.Target(problem.log_density, dim=problem.dim), seed=entry.seed)
    yield _mark(entry, result, result.mean)


def means(entry):
    from benchmarks.problems import posteriordb

    posterior = posteriordb.load(entry.problem, entry.data)
    result = fq.integrate(posterior.target(), tol=entry.tol, seed=entry.seed)
    claimed = np.max(result.estimate.stderr / result.estimate.spread)
    yield _mark(entry, result, posterior.reference.align(result.mean), claimed=claimed)


def evidence(entry):
    from benchmarks.problems import numpy_likelihoods

    target = numpy_likelihoods.load(entry.problem, entry.data).target()
    result = fq.integrate(target, tol=entry.tol, seed=entry.seed)
    yield _mark(entry, result, result.log_evidence, claimed=result.log_evidence_stderr)


def integral(entry):
    from benchmarks.problems import numpy_likelihoods
    from benchmarks.problems.integrals import Ripple
    from benchmarks.race.integrands import CALLS, OPTIONS

    integrate = partial(fq.integrate, seed=entry.seed, max_evaluations=CALLS)
    if entry.problem == "ripple":
        cube = fq.Target(bounds=[(0, 1)] * Ripple().dim, vectorized=True)
        result = integrate(cube, Ripple(), rtol=UNREACHABLE)
        yield _mark(entry, result, result.integral)
    elif entry.problem in OPTIONS:
        from benchmarks.problems.exact import asian_option

        case = asian_option(OPTIONS[entry.problem].principal)
        result = integrate(case.target, case.f, rtol=UNREACHABLE)
        yield _mark(entry, result, result.mean["price"])
    else:
        target = numpy_likelihoods.load(entry.problem, entry.data).target()
        result = integrate(target, tol=UNREACHABLE)
        yield _mark(entry, result, np.exp(result.log_evidence))


def _mark(entry, result, estimate, **details):
    return entry.mark(
        estimate,
        calls=int(result.n_evaluations),
        reliable=result.reliable,
        transport=repr(result.transport),
        **details,
    )
