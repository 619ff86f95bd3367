"""A model for the command line: counts from a decaying source over a constant background.

flowqmc integrate examples/decay.py
"""

import numpy as np
from scipy import stats

import flowqmc as fq

TIMES = np.arange(12.0)
COUNTS = np.array([49, 33, 30, 19, 12, 15, 9, 6, 8, 4, 7, 5])


def log_likelihood(p):
    """Takes a batch of each parameter."""
    decayed = np.exp(-TIMES / p["lifetime"][:, None])
    rates = p["background"][:, None] + p["amplitude"][:, None] * decayed
    return stats.poisson.logpmf(COUNTS, rates).sum(axis=1)


def half_life(p):
    return np.log(2) * p["lifetime"]


prior = {
    "amplitude": stats.lognorm(1, scale=30),
    "lifetime": stats.lognorm(1, scale=3),
    "background": stats.expon(scale=5),
}
target = fq.Target.from_prior(prior, log_likelihood, vectorized=True)
