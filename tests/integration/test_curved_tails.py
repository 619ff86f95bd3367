"""Posteriors that reach a bound, so that their tail bends to follow an axis."""

import numpy as np
import pytest
from scipy import special, stats

import flowqmc as fq

from .checks import assert_right

TIMES = np.arange(12.0)
COUNTS = np.array([49, 33, 30, 19, 12, 15, 9, 6, 8, 4, 7, 5])


def decay_log_density(x):
    """Counts from a source over a background that may well be zero, under flat priors."""
    amplitude, lifetime, background = np.moveaxis(np.asarray(x), -1, 0)[..., None]
    rates = background + amplitude * np.exp(-TIMES / lifetime)
    return (COUNTS * np.log(rates) - rates).sum(axis=-1)


@pytest.fixture(scope="module")
def decay_by_quadrature():
    nodes, weights = special.roots_sh_legendre(60)
    lower, widths = np.array([15.0, 0.7, 0.0]), np.array([75.0, 9.0, 14.0])
    points = lower + widths * np.stack(np.meshgrid(*[nodes] * 3), axis=-1).reshape(-1, 3)
    log_terms = decay_log_density(points) + np.log(np.prod(np.meshgrid(*[weights] * 3), 0).ravel())
    shares = special.softmax(log_terms)
    mean = shares @ points
    log_evidence = special.logsumexp(log_terms) + np.log(widths).sum()
    return log_evidence, mean, np.sqrt(shares @ (points - mean) ** 2)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("tol", [1e-2, 1e-3])
@pytest.mark.slow
def test_a_background_that_may_be_zero(decay_by_quadrature, tol, seed):
    bounds = [(15, 90), (0.7, 9.7), (0, np.inf)]
    target = fq.Target(decay_log_density, bounds=bounds, vectorized=True)
    assert_right(fq.integrate(target, tol=tol, seed=seed), *decay_by_quadrature, tol)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("upper", [np.inf, 30.0])
@pytest.mark.slow
def test_a_correlated_gaussian_that_a_bound_cuts(dialect, upper, seed):
    dim, distance = 5, 2.0
    covariance = 0.9 + 0.1 * np.eye(dim)
    precision = np.linalg.inv(covariance)
    target = dialect.target(
        lambda x: -0.5 * ((x - distance) @ precision * (x - distance)).sum(axis=-1),
        bounds=[(0, upper)] + [(None, None)] * (dim - 1),
        vectorized=True,
    )
    log_evidence = np.linalg.slogdet(2 * np.pi * covariance)[1] / 2 + special.log_ndtr(distance)
    mean = distance + stats.truncnorm(-distance, np.inf).mean() * covariance[0]
    dialect.solves(target, log_evidence, mean, seed=seed)
