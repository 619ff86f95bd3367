"""Rounds of importance sampling as one weighted sample."""

import numpy as np
import pytest

from flowqmc.fitting.pool import Pool
from flowqmc.maps.draws import Draws

from .gaussians import assert_mean_is, round_density, round_mixture, unwidened


def pooled_draws(density, rounds):
    """Those of 16 independent pools, from the same rounds of (mixture, size)."""
    for seed in range(16):
        pool = Pool(density, np.random.default_rng(seed))
        for mixture, size in rounds:
            pool.sample(unwidened(mixture), size)
            assert len(pool.draws)  # weighing between rounds must not leave anything stale
        yield pool.draws


@pytest.mark.parametrize("repeats", [1, 3])
def test_unlike_rounds_together_give_the_mass_and_the_mean(repeats):
    rounds = [
        (round_mixture([[0, 0]], 3.0), 256),
        (round_mixture([[2, -1]], 0.5), 1024),
        (round_mixture([[0, -1], [2, 0]], 1.2, [0.8, 0.2]), 512),
    ]
    pools = list(pooled_draws(round_density([[1, -1]], masses=7.0), rounds * repeats))
    assert_mean_is([np.exp(draws.log_mass) for draws in pools], 7.0, 0.03)
    assert_mean_is([draws.weights @ draws.points for draws in pools], [1, -1], 0.01)


def test_mass_that_only_the_last_round_reaches_counts_in_full():
    density = round_density([[0, 0], [30, 0]], masses=[0.6, 0.4])
    rounds = [(round_mixture([[0, 0]], 1.3), 1024)] * 3 + [(round_mixture([[30, 0]], 1.3), 256)]
    masses = [
        np.bincount(draws.points[:, 0] > 15, np.exp(draws.log_weights))
        for draws in pooled_draws(density, rounds)
    ]
    assert_mean_is(masses, [0.6, 0.4], 1e-3)


def test_an_empty_pool_has_no_mass():
    draws = Pool(round_density([[0, 0]]), np.random.default_rng(0)).draws
    assert (len(draws), draws.log_mass) == (0, -np.inf)


def test_particles_count_only_where_no_round_reaches():
    density, rng = round_density([[0, 0], [30, 0]], masses=[0.6, 0.4]), np.random.default_rng(0)
    points = rng.normal(size=(40, 2)) + np.repeat([[0, 0], [30, 0]], 20, axis=0)
    pool = Pool(density, rng)
    pool.sample(unwidened(round_mixture([[0, 0]])), 4096)
    pool.add_particles(Draws(points, density.log_prob(points), np.log(np.full(40, 0.01))))

    def masses():
        return np.bincount(pool.draws.points[:, 0] > 15, np.exp(pool.draws.log_weights))

    np.testing.assert_allclose(masses(), [0.6, 0.2], rtol=0.01)
    pool.sample(unwidened(round_mixture([[30, 0]])), 4096)
    np.testing.assert_allclose(masses(), [0.6, 0.4], rtol=0.01)
