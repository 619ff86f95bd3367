"""The search for modes, on its own."""

import jax.numpy as jnp
import numpy as np
import pytest

from flowqmc.fitting.search import Effort, ModeSearch

from .gaussians import density_of, round_density


def searched(density, seed=0):
    effort, rng = Effort.of("normal", density), np.random.default_rng(seed)
    search = ModeSearch(density, density.scatter, effort, rng)
    search.run()
    return search


@pytest.mark.parametrize("seed", range(3))
def test_every_mode_is_found_once_with_its_mass(seed):
    centres = np.array([[0, 0, 0], [9, 0, 0], [0, -8, 5], [-7, 7, 0], [5, 5, -9]])
    masses = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    search = searched(round_density(centres, [1.0, 0.5, 0.7, 0.4, 1.0], masses), seed)
    peaks = sorted(search.peaks, key=lambda peak: -peak.log_mass)
    np.testing.assert_allclose([peak.gaussian.centre for peak in peaks], centres, atol=1e-2)
    np.testing.assert_allclose(np.exp([peak.log_mass for peak in peaks]), masses, rtol=1e-2)


def test_a_second_peak_lengthens_the_search():
    one, two = searched(round_density([[0, 0]])), searched(round_density([[0, 0], [8, 0]]))
    assert (len(one.peaks), len(two.peaks)) == (1, 2)
    assert one.effort.usual <= one.spent < 1.25 * one.effort.usual
    assert 2 * one.effort.usual <= two.spent < two.effort.rugged


@pytest.mark.parametrize("dim", [3, 8])
def test_the_points_of_a_curved_ridge_are_not_counted_as_modes(dim):
    search = searched(density_of(lambda x: -50 * (jnp.linalg.norm(x - 1) - 2) ** 2, dim))
    assert 0 < len(search.peaks) < 300  # though every order of a point's coordinates is as high
    assert not any(peak.is_regular for peak in search.peaks)


def test_modes_with_flat_tops_are_counted():
    centres = np.array([[0.0, 0, 0], [7, 0, 0]])
    search = searched(density_of(lambda x: -jnp.sum((x - centres) ** 4, axis=1).min(), 3))
    regular = sorted(peak.gaussian.centre.tolist() for peak in search.peaks if peak.is_regular)
    np.testing.assert_allclose(regular, centres, atol=0.5)


def test_the_relabellings_of_a_peak_with_no_curvature_are_followed():
    def log_density(x):
        """A narrow ring in the last two coordinates, at either order of the first two."""
        gaps = jnp.sort(x[:2]) - np.array([-30.0, 40.0])
        return -gaps @ gaps - 50 * (jnp.linalg.norm(x[2:]) - 2) ** 2

    def near_one_order(n, rng):
        return rng.normal([-30, 40, 0, 0], 1, (n, 4))

    density = density_of(log_density, 4)
    search = ModeSearch(density, near_one_order, Effort.of(256, density), np.random.default_rng(0))
    search.run()
    assert not any(peak.is_regular for peak in search.peaks)
    assert {np.sign(peak.gaussian.centre[0]) for peak in search.peaks} == {-1, 1}
