"""How hard the search for modes looks, and what a result says of them."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import flowqmc as fq

from .checks import SIGMAS, assert_right, log_normal, standard_normal


def with_narrow_mode(x, centre, xp=jnp):
    """0.7 N(0, I) + 0.3 N(centre, 0.5² I)."""
    narrow = log_normal(x, centre, 0.5).sum(axis=-1)
    return xp.logaddexp(math.log(0.7) + standard_normal(x), math.log(0.3) + narrow)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("xp", [jnp, np], ids=["jax", "numpy"])
def test_a_narrow_second_mode_in_six_dimensions(xp, seed):
    centre = np.full(6, 8 / math.sqrt(6))
    target = fq.Target(
        lambda x: with_narrow_mode(xp.asarray(x), centre, xp), 6, vectorized=xp is np
    )
    assert_right(fq.integrate(target, tol=1e-2, seed=seed), 0.0, 0.3 * centre, 1.8, 1e-2)


def test_a_very_light_mode_counts_if_it_is_far_enough_to_move_the_mean():
    def log_density(x):
        return jnp.logaddexp(log_normal(x[0], 1, 0.05), math.log(2e-6) + log_normal(x[0], 60, 3))

    result = fq.integrate(fq.Target(log_density, bounds=[(0, 100)]), tol=1e-2)
    assert_right(result, 2e-6, 1 + 59 * 2e-6, 0.1, 1e-2)


def test_a_ridge_is_one_mode_with_its_whole_share():
    def log_density(x):
        ridge = log_normal(x.sum(), 0.4, 0.005) - math.log(0.4)
        return jnp.logaddexp(ridge, log_normal(x, 0.75, 0.04).sum())

    result = fq.integrate(fq.Target(log_density, bounds=[(0, 1)] * 2), tol=1e-2)
    assert_right(result, math.log(2), [0.475, 0.475], 0.3, 1e-2)
    stderr = 0.5 / math.sqrt(result.diagnostics.ess)
    np.testing.assert_allclose(
        [mode.share for mode in result.modes], [0.5] * 2, atol=SIGMAS * stderr
    )


def test_each_of_two_shells_is_one_mode():
    centres = np.array([[-4.0, 0, 0], [4, 0, 0]])

    def log_density(x):
        return jnp.logaddexp(*log_normal(jnp.linalg.norm(x - centres, axis=1), 2, 0.1))

    result = fq.integrate(fq.Target(log_density, 3), tol=3e-2)
    assert sorted(np.sign(location[0]) for location, _ in result.modes) == [-1, 1]
    stderr = 0.5 / math.sqrt(result.diagnostics.ess)
    assert result.modes[0].share == pytest.approx(0.5, abs=SIGMAS * stderr)


def test_modes_have_their_locations_and_shares_also_after_saving(tmp_path):
    centre = np.array([7.0, -5.0])
    result = fq.integrate(fq.Target(lambda x: with_narrow_mode(x, centre), 2))
    locations, shares = zip(*result.modes, strict=True)
    np.testing.assert_allclose(locations, [[0, 0], centre], atol=1e-2)
    stderr = math.sqrt(0.7 * 0.3 * np.exp(2 * result.log_weights).sum())
    np.testing.assert_allclose(shares, [0.7, 0.3], atol=SIGMAS * stderr)
    assert sum(shares) == pytest.approx(1)

    result.save(tmp_path / "result")
    np.testing.assert_equal(fq.load(tmp_path / "result").modes, result.modes)


def test_the_location_of_a_mode_is_shaped_like_a_point():
    target = fq.Target(lambda x: standard_normal(x - np.array([1.0, 2.0])), names=["a", "b"])
    result = fq.integrate(target, tol=1e-2)
    ((location, share),) = result.modes
    assert location == pytest.approx(result.mean, abs=0.05)
    assert share == pytest.approx(1)


@pytest.mark.parametrize("entry", [fq.integrate, fq.fit_transport])
@pytest.mark.parametrize(
    "search", ["fast", "", 0, -1000, 10, 1000.5, math.nan, math.inf, None, True]
)
def test_a_bad_search_is_refused(entry, search):
    with pytest.raises((TypeError, ValueError), match="search must be"):
        entry(fq.Target(standard_normal, 2), search=search)


def searched(search):
    result = fq.integrate(fq.Target(standard_normal, 2), tol=1e-2, search=search)
    assert_right(result, 0.0, [0, 0], tol=1e-2)
    return result


def test_a_more_thorough_search_spends_more_and_sees_smaller_basins():
    quick, normal, thorough = map(searched, ["quick", "normal", "thorough"])
    assert quick.n_evaluations < normal.n_evaluations < thorough.n_evaluations
    basins = [result.diagnostics.smallest_basin for result in (quick, normal, thorough)]
    assert basins[0] > basins[1] > basins[2]


def test_a_search_of_a_given_number_of_evaluations():
    short, long = searched(2000), searched(1e5)
    assert long.n_evaluations - short.n_evaluations == pytest.approx(98_000, rel=0.2)
