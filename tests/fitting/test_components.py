"""Fitting one component to structure that is not along the user's axes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flowqmc.fitting.component_fit import Shapes, covering, fit_component
from flowqmc.fitting.conditional import Conditionals, Form, Layout
from flowqmc.fitting.directions import independent_directions
from flowqmc.maps.draws import Draws
from flowqmc.maps.unit_box import UnitBox

SIZE = 8192
CURVED = Shapes(curve_above=0.01, box=None)
EQUAL_WEIGHTS = np.full(SIZE, 1 / SIZE)


def whitened(y):
    """With the least turn that gives mean 0 and covariance I."""
    values, vectors = np.linalg.eigh(np.cov(y.T))
    return (y - y.mean(axis=0)) @ (vectors / np.sqrt(values)) @ vectors.T


@pytest.mark.parametrize("seed", range(3))
def test_independent_directions_undo_the_rotation_of_a_product(seed):
    rng = np.random.default_rng(seed)
    factors = [stats.expon(), stats.laplace(), stats.uniform(), stats.norm(), stats.norm()]
    sources = np.column_stack([(f.rvs(SIZE, rng) - f.mean()) / f.std() for f in factors])
    rotation = stats.special_ortho_group.rvs(5, random_state=rng)
    axes, active = independent_directions(whitened(sources @ rotation), EQUAL_WEIGHTS)
    np.testing.assert_allclose(axes.T @ axes, np.eye(5), atol=1e-10)
    # Each of an axis's four angles has a standard error of up to about 2 / √SIZE.
    cosines = np.abs(rotation[:3] @ axes[:, :3]).max(axis=1)
    assert np.all(1 - cosines**2 < stats.chi2.isf(1e-4, 4) * 4 / SIZE)
    assert active == 3


def test_a_gaussian_has_no_special_directions():
    y = whitened(np.random.default_rng(0).normal(size=(SIZE, 5)))
    assert independent_directions(y, EQUAL_WEIGHTS).active == 0


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("dim", [2, 5])
def test_a_banana_is_fitted_closely_whatever_its_axes(dim, is_rotated):
    rng = np.random.default_rng(0)
    rotation = stats.special_ortho_group.rvs(dim, random_state=rng) if is_rotated else np.eye(dim)

    def draws():
        z = rng.normal(size=(SIZE, dim))
        log_density = stats.norm.logpdf(z).sum(axis=1)
        z[:, 1] += (z[:, 0] ** 2 - 1) / 2
        return Draws(z @ rotation + 3, log_density, np.log(EQUAL_WEIGHTS))

    def divergence(component):
        return np.mean(fresh.log_density - component.log_prob(fresh.points))

    sample, fresh = draws(), draws()
    affine = fit_component(covering(sample), sample)
    assert affine.is_affine
    of_best_gaussian = np.log(1.5) / 2  # the bend raises a variance from 1 to 1.5
    stderr = np.std(fresh.log_density - affine.log_prob(fresh.points)) / np.sqrt(SIZE)
    assert divergence(affine) > of_best_gaussian - 5 * stderr
    assert abs(divergence(fit_component(affine, sample, CURVED))) < 0.02 * of_best_gaussian


@given(st.integers(0, 2**32 - 1), st.integers(1, 3), st.booleans(), st.booleans())
def test_the_slopes_by_the_drivers_against_differences(seed, drivers, skewed, bent):
    rng, layout = np.random.default_rng(seed), Layout.of(4, Form(drivers, skewed, bent))
    y, theta = rng.normal(size=(4, 50)), layout.zeros()
    for row, free in zip(theta, layout.free, strict=True):
        row[free.columns] = 0.05 * rng.normal(size=len(free.columns))

    def log_prob(y):
        return Conditionals(layout, y).residuals(theta).log_prob.sum(axis=0, dtype=float)

    data, steps = Conditionals(layout, y), 0.005 * np.eye(4)[:drivers, :, None]
    differences = [(log_prob(y + step) - log_prob(y - step)) / 0.01 for step in steps]
    slopes = data.driver_slopes(theta, data.residuals(theta))
    np.testing.assert_allclose(slopes, differences, rtol=0.02, atol=0.02)


def test_a_ridge_between_two_bounds_is_fitted_in_the_box():
    rng, box = np.random.default_rng(0), UnitBox(np.ones(2, bool), np.zeros(2, bool))
    a, noise = rng.random(SIZE), rng.normal(size=SIZE)
    x = np.column_stack([a, 0.6 - a + 0.003 * noise])
    u = box.unconstrain(x[x[:, 1] > 0])
    log_density = box.constrain(u)[1].sum(axis=1) + stats.norm.logpdf(noise[x[:, 1] > 0])
    sample = Draws(u, log_density - np.log(0.003 * 0.6), np.zeros(len(u)))
    component = fit_component(covering(sample), sample, CURVED._replace(box=box))
    # No end of the ridge is left out, as it is by a map that has to bend.
    assert np.max(sample.log_density - component.log_prob(u)) < 2


@pytest.mark.parametrize("seed", range(3))
def test_a_rotated_funnel_is_fitted_closely(seed):
    rng, dim = np.random.default_rng(seed), 8
    rotation = stats.special_ortho_group.rvs(dim, random_state=rng)

    def draws():
        z = rng.normal(size=(SIZE, dim))
        log_density = stats.norm.logpdf(z).sum(axis=1) - (dim - 1) * z[:, 0] / 2
        z[:, 1:] *= np.exp(z[:, :1] / 2)
        return Draws(z @ rotation, log_density, np.log(EQUAL_WEIGHTS))

    sample, fresh = draws(), draws()
    component = fit_component(covering(sample), sample, CURVED)
    # The best Gaussian leaves a divergence of (dim - 1) / 4.
    assert abs(np.mean(fresh.log_density - component.log_prob(fresh.points))) < 0.005
