"""Fitting one component to structure that is not along the user's axes."""

import numpy as np
import pytest
from scipy import stats

from flowqmc.fitting.component_fit import Shapes, covering, fit_component
from flowqmc.fitting.directions import independent_directions
from flowqmc.maps.draws import Draws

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
