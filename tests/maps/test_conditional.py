"""The parts of the map of the locals: bands, Newton's method, shapes and annealing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special

from flowqmc.fitting.multilevel.structure import split
from flowqmc.maps.conditional.annealing import annealed
from flowqmc.maps.conditional.band import cholesky, solve
from flowqmc.maps.conditional.laplace import Conditionals, laplace
from flowqmc.maps.conditional.shapes import NODES, to_shapes

seeded = settings(max_examples=25, deadline=None, derandomize=True)


def sparse_precision(rng, size, share):
    half = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < share), -1)
    return half + half.T + np.diag(np.abs(half + half.T).sum(axis=1) + rng.uniform(0.1, 3, size))


def fitted(gradient, graph, count=1):
    """Gaussians for all coordinates but the first, which is 0, 1, 2 and so on."""
    dim = len(graph)
    _, local, band = split(sparse.csr_array(graph), dim, np.array([0]))
    points = np.arange(count)[:, None] * np.eye(1, dim)
    conditionals = Conditionals(gradient, points, local)
    return laplace(conditionals, np.zeros((count, dim - 1)), band, np.ones(dim - 1), 1e-6), local


@seeded
@given(st.integers(0, 2**32), st.integers(3, 40), st.sampled_from([0.0, 0.03, 0.2, 1.0]))
def test_laplace_is_exact_for_a_gaussian_of_any_sparsity(seed, size, share):
    precision = sparse_precision(np.random.default_rng(seed), size, share)

    def gradient(u):
        return -np.sum(u @ precision * u, axis=1) / 2, -u @ precision

    gaussians, local = fitted(gradient, precision != 0, count=3)
    own = precision[np.ix_(local, local)]
    means = -np.outer(np.arange(3), np.linalg.solve(own, precision[local, 0]))
    np.testing.assert_allclose(gaussians.centres, means, atol=1e-6)
    np.testing.assert_allclose(gaussians.log_volumes, -np.linalg.slogdet(own)[1] / 2, atol=1e-6)


def test_a_matrix_that_is_not_positive_is_repaired_only_where_it_fails():
    pairs = np.tile([[2.0, 1.0], [2.0, 0.0]], (1, 6, 1))
    pairs[0, 10, 1] = 5.0
    factors = cholesky(pairs, np.ones(12))
    assert np.all(factors[0, :, 0] > 0)
    np.testing.assert_allclose(factors[0, :8, 0], np.tile(np.sqrt([2, 1.5]), 4))


def test_an_overflow_at_one_point_does_not_reach_the_next():
    factors = np.ones((2, 8, 2))
    factors[:, -1, 1], factors[0, :, 0] = 0, 1e-60
    np.testing.assert_array_equal(solve(factors, np.ones((2, 8)))[1], [1, 0] * 4)


@seeded
@given(st.integers(0, 2**32), st.sampled_from([0.1, 3.0, 1e4]))
def test_a_shape_is_monotone_and_has_its_stated_slope_whatever_the_scores(seed, size):
    rng = np.random.default_rng(seed)
    residuals = size * rng.normal(size=(len(NODES), 1))
    residuals[rng.random(len(NODES)) < 0.1] = np.nan
    z = np.sort(rng.uniform(-6, 6, (200, 1)), axis=0)
    (below, _), (t, log_slopes), (above, _) = (
        to_shapes(residuals, z + h) for h in (-1e-6, 0, 1e-6)
    )
    assert np.all(np.diff(t, axis=0) >= 0)
    np.testing.assert_allclose((above - below) / 2e-6, np.exp(log_slopes), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("shape", [1.5, 4.0, 30.0])
def test_the_shape_of_a_log_gamma_gives_even_weights(shape):
    sd = shape**-0.5
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    t, log_slopes = to_shapes((NODES - sd * shape * np.expm1(sd * NODES))[:, None], z[:, None])
    x = np.log(shape) + sd * t[:, 0]
    log_weights = shape * x - np.exp(x) - special.gammaln(shape) + np.log(sd) + log_slopes[:, 0]
    log_weights += (z**2 + np.log(2 * np.pi)) / 2
    assert np.average(log_weights**2, weights=weights) < 0.01**2


def test_annealing_keeps_the_mass_and_evens_the_weights():
    shape, size, count = 4.0, 12, 4000

    def gradient(u):
        x = u[:, 1:]
        values = (shape * x - np.exp(x) - special.gammaln(shape)).sum(axis=1)
        return values, np.c_[0 * u[:, :1], shape - np.exp(x)]

    gaussians, _ = fitted(gradient, np.eye(size + 1, dtype=bool), count)
    z = np.random.default_rng(0).normal(size=(1, count, size))

    def log_weights(whitened, log_factor):
        heights = gaussians.conditionals(gaussians.locals(whitened))[0]
        log_base = -(z**2 + np.log(2 * np.pi)).sum(axis=2) / 2
        return (heights + log_factor + gaussians.log_volumes - log_base).ravel()

    plain, long = log_weights(z, 0.0), log_weights(*annealed(gaussians, z, 64, 0.4))
    stderr = np.exp(long).std() / np.sqrt(count)
    assert abs(np.exp(long).mean() - 1) < 4 * stderr < 0.04
    assert long.var() < plain.var() / 4
