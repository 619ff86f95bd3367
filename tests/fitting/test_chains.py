"""Markov chains, and subset simulation with them."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from flowqmc.fitting.audit import SURVIVING_SHARE, subset_simulation
from flowqmc.fitting.chains import Chains

from .gaussians import assert_mean_is, density_of, round_density, round_mixture

MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[1.0, 1.2], [1.2, 4.0]])


def first_coordinate(points, log_density):
    return points[:, 0]


@pytest.mark.parametrize("with_gradients", [False, True])
def test_chains_keep_a_gaussians_moments_under_a_wrong_guide(with_gradients):
    rng, precision = np.random.default_rng(0), np.linalg.inv(COVARIANCE)
    density = density_of(lambda x: -(x - MEAN) @ precision @ (x - MEAN) / 2, 2)
    starts = rng.multivariate_normal(MEAN, COVARIANCE, 2000)
    chains = Chains(density, starts, rng, with_gradients)
    chains.move(round_mixture([[0, 0], [2, -3]], [1.5, 0.8]), 20)
    offsets = chains.points - MEAN
    assert_mean_is(offsets, 0, 0.05)
    assert_mean_is(offsets[:, :, None] * offsets[:, None], COVARIANCE, 0.15)
    assert_mean_is(offsets * (starts - MEAN) / np.diag(COVARIANCE), 0, 0.03)  # they have moved
    np.testing.assert_allclose(chains.log_density, density.log_prob(chains.points))


def test_constrained_chains_draw_from_the_truncated_density():
    starts = np.full((1000, 2), 2.5)
    chains = Chains(round_density([[0, 0]]), starts, np.random.default_rng(0), False)
    chains.move(round_mixture([[0, 0]]), 40, lambda points, _: points[:, 0] > 2)
    assert chains.points[:, 0].min() > 2
    assert_mean_is(chains.points, [stats.truncnorm.mean(2, np.inf), 0], 0.04)


def climbing(seed, highest=np.inf):
    rng, origin = np.random.default_rng(seed), np.zeros((1, 3))
    chains = Chains(round_density(origin), rng.normal(size=(500, 3)), rng, False)
    return chains, subset_simulation(chains, round_mixture(origin), first_coordinate, 4, highest)


def test_each_level_of_subset_simulation_keeps_the_same_share_of_the_mass():
    levels = [list(itertools.islice(climbing(seed)[1], 1, 7)) for seed in range(10)]
    assert_mean_is(levels, stats.norm.isf(SURVIVING_SHARE ** np.arange(1, 7)), 0.04)


def test_subset_simulation_goes_no_higher_than_it_is_asked():
    chains, levels = climbing(0, highest=3.0)
    assert list(itertools.islice(levels, 10))[-3:] == [3.0] * 3
    assert chains.points[:, 0].min() >= 3
    assert_mean_is(chains.points, [stats.truncnorm.mean(3, np.inf), 0, 0], 0.06)


def test_chains_slide_along_a_thin_ridge_that_the_bounds_bend():
    """a + b = 1 with a > 0 and b in (0, 1), where a has the density 2a."""
    rng, bounds = np.random.default_rng(0), [(0, np.inf), (0, 1)]
    density = density_of(lambda x: jnp.log(x[0]) - ((x.sum() - 1) / 1e-3) ** 2 / 2, 2, bounds)
    a = rng.uniform(0.4, 0.5, 1000)
    chains = Chains(density, density.unit_box.unconstrain(np.column_stack([a, 1 - a])), rng, False)
    chains.move(round_mixture([[0, 0]]), 150)
    a = np.exp(chains.points[:, 0])
    assert_mean_is(np.column_stack([a, a * a]), [2 / 3, 1 / 2], 0.01)


def test_the_weights_of_subset_simulation_add_up_to_the_mass_above_its_level():
    ratios = []
    for seed in range(10):
        chains, levels = climbing(seed)
        *_, level = itertools.islice(levels, 5)
        ratios.append(np.exp(chains.draws.log_mass) / stats.norm.sf(level))
    assert_mean_is(ratios, 1, 0.1)
