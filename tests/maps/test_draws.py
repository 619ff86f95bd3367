import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowqmc.maps.draws import Draws

seeds = st.integers(0, 2**32 - 1)


def shifted_normal(seed, n, log_mass=0.0):
    """Standard normal points, weighted so as to be draws of N(1, 1)."""
    x = np.random.default_rng(seed).normal(size=n)
    draws = Draws(x[:, None], -((x - 1) ** 2) / 2, x)
    return draws.times(log_mass - draws.log_mass)


@given(seeds, st.floats(-1e4, 1e4))
def test_joining_adds_the_masses(seed, log_mass):
    batches = [shifted_normal(seed + n, n, log_mass) for n in (50, 400)]
    assert Draws.joined(batches).log_mass == pytest.approx(log_mass + np.log(2), abs=1e-9)


@given(seeds)
def test_thinning_keeps_the_mass_and_the_mean(seed):
    draws = shifted_normal(seed, 20_000)
    thinned = draws.thinned(2000)
    stderr = thinned.effective_size**-0.5
    assert len(np.unique(thinned.points)) == len(thinned) <= 2000
    assert stderr < 0.04
    assert thinned.log_mass == pytest.approx(0, abs=5 * stderr)
    mean = draws.weights @ draws.points
    assert thinned.weights @ thinned.points == pytest.approx(mean, abs=5 * stderr)


@given(seeds)
def test_thinning_by_leverage_keeps_a_light_point_that_decides_a_mean(seed):
    outlier = Draws(np.array([[1e4]]), np.zeros(1), np.array([-15.0]))
    draws = Draws.joined([shifted_normal(seed, 5000), outlier])
    squares = draws.points[:, 0] ** 2
    rows, log_scales = draws.thinning(200, 1 + squares)
    terms = draws.weights[rows] * np.exp(log_scales) * squares[rows]
    stderr = np.sqrt(np.sum(terms**2 * -np.expm1(-log_scales)))
    assert stderr < 0.5
    assert terms.sum() == pytest.approx(draws.weights @ squares, abs=5 * stderr)


def test_draws_of_no_weight_have_no_effective_size():
    draws = shifted_normal(0, 10).times(-np.inf)
    assert (draws.effective_size, draws.log_mass, len(draws.thinned(5))) == (0, -np.inf, 0)
