"""The integrals of the race at a fixed number of calls, as functions on the unit cube."""

import numpy as np
from scipy import special

from benchmarks.problems import numpy_likelihoods, references
from benchmarks.problems.integrals import AsianOption, Ripple

CALLS = 500_000
OPTIONS = {"asian": AsianOption(), "asian_principal": AsianOption(principal=True)}
NAMES = (*numpy_likelihoods.NAMES, *numpy_likelihoods.DENSITIES, "ripple", *OPTIONS)


def truth(name, folder):
    """The integral, and its relative standard error."""
    if name == "ripple":
        return Ripple().integral, 0.0
    if name in OPTIONS:
        return OPTIONS[name].price, 0.0
    log_evidence, stderr = references.true_log_evidence(name, numpy_likelihoods.load(name, folder))
    return np.exp(log_evidence), stderr


def on_the_cube(name, folder):
    """The dimension, and the integrand as a function of points (n, dim) in the open cube."""
    if name == "ripple":
        return Ripple().dim, Ripple()
    if name in OPTIONS:
        return OPTIONS[name].dates, lambda u: OPTIONS[name].payoff(special.ndtri(u))
    problem = numpy_likelihoods.load(name, folder)

    def likelihood(u):
        pairs = zip(problem.priors.items(), u.T, strict=True)
        return np.exp(problem.log_likelihood({key: prior.ppf(p) for (key, prior), p in pairs}))

    return len(problem.priors), likelihood
