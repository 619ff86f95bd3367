"""Densities that are zero, NaN or infinite, or that raise, on part of their space."""

import math
import re

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import flowqmc as fq

from .checks import assert_right, log_normal, plain, standard_normal

UNIT_SQUARE = [(0, 1), (0, 1)]
HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


@pytest.mark.parametrize("zero", [-np.inf, -1e300, -1e30, -1e10])
@pytest.mark.slow
def test_zero_on_half_of_the_space(dialect, zero):
    target = dialect.target(lambda x: dialect.xp.where(x[0] > 0, standard_normal(x), zero), 2)
    dialect.solves(target, math.log(0.5), [HALF_NORMAL_MEAN, 0], [0.6, 1])


@pytest.mark.parametrize("zero", [-np.inf, -1e300])
@pytest.mark.slow
def test_zero_on_99_percent_of_the_prior(dialect, zero):
    centre, radius = np.array([0.7, 0.2]), math.sqrt(0.01 / math.pi)

    def disc(x):
        return dialect.xp.where(((x - centre) ** 2).sum() < radius**2, 0.0, zero)

    dialect.solves(dialect.target(disc, bounds=UNIT_SQUARE), math.log(0.01), centre, radius / 2)


def test_zero_outside_an_order_of_the_coordinates(dialect):
    def ordered(x):
        return dialect.xp.where((x[0] < x[1]) & (x[1] < x[2]), standard_normal(x), -np.inf)

    extreme = 1.5 / math.sqrt(math.pi)
    result = fq.integrate(dialect.target(ordered, 3), tol=5e-3)
    assert_right(result, -math.log(6), [-extreme, 0, extreme], 0.75, 5e-3)


@pytest.mark.parametrize("zero", [-np.inf, -1e300, np.nan])
@pytest.mark.slow
def test_no_usable_point_is_an_error_with_the_number_tried(dialect, zero):
    target = dialect.target(lambda x: 0 * x[0] + zero, bounds=UNIT_SQUARE)
    with pytest.raises(fq.DensityError, match=r"all [\d,]+ points tried"):
        fq.integrate(target)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("edge", [0.0, 2.5])
def test_no_number_where_the_mass_is_shows_the_count_and_a_point(dialect, bad, edge):
    target = dialect.target(lambda x: dialect.xp.where(x[0] > edge, bad, standard_normal(x)), 2)
    with pytest.raises(fq.DensityError, match=r"at [\d,]+ points") as caught:
        fq.integrate(target, tol=dialect.tol)
    shown = re.search(rf"is {bad} at \[ *([^,]+),", str(caught.value))
    assert float(shown[1]) > edge


def test_nan_in_a_hole_at_the_mode_is_an_error(dialect):
    def holed(x):
        return dialect.xp.where(x @ x < 0.1, np.nan, standard_normal(x))

    with pytest.raises(fq.DensityError, match="NaN"):
        fq.integrate(dialect.target(holed, 2), tol=dialect.tol)


def test_nan_counts_as_zero_when_asked(dialect):
    target = dialect.target(lambda x: dialect.xp.log(x[0]) - x[0], 1, nan_is_zero=True)
    result = dialect.solves(target, 0.0, [2.0], math.sqrt(2))
    assert result.diagnostics.invalid_points > 0


def test_infinity_is_never_counted_as_zero(dialect):
    def spiked(x):
        return dialect.xp.where(x[0] > 1, np.inf, standard_normal(x))

    with pytest.raises(fq.DensityError, match=r"is inf at"):
        fq.integrate(dialect.target(spiked, 2, nan_is_zero=True), tol=dialect.tol)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_no_number_far_out_is_counted_and_harmless(dialect, bad):
    target = dialect.target(lambda x: dialect.xp.where(x @ x > 36, bad, standard_normal(x)), 2)
    result = dialect.solves(target, -math.exp(-18), [0, 0])
    assert result.diagnostics.invalid_points > 0
    assert f"{result.diagnostics.invalid_points:,} evaluations" in repr(result)


def test_overflow_in_a_likelihood_ratio(dialect):
    def logistic(x):
        odds = dialect.xp.exp(20 * x[0])
        return dialect.xp.log(20 * odds / (1 + odds) ** 2)

    result = dialect.solves(dialect.target(logistic, 1), 0.0, [0.0], 0.091)
    assert result.diagnostics.invalid_points > 0


def test_a_cholesky_that_fails_far_out(dialect):
    xp = dialect.xp

    def log_density(x):
        factor = xp.linalg.cholesky(xp.eye(2) + x[0] / 7 * (1 - xp.eye(2)))
        return standard_normal(x) + xp.log(factor[0, 0])

    result = dialect.solves(dialect.target(log_density, 2), 0.0, [0, 0])
    assert result.diagnostics.invalid_points > 0


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("kind", [OverflowError, FloatingPointError, ValueError, RuntimeError])
def test_a_solver_that_raises_far_out(kind, vectorized):
    def log_density(x):
        if np.abs(x).max() > 6:
            raise kind("the solver diverged")
        return standard_normal(x)

    result = fq.integrate(fq.Target(plain(log_density), 2, vectorized=vectorized), tol=5e-3)
    assert_right(result, 2 * math.log1p(-2 * stats.norm.sf(6)), [0, 0], tol=5e-3)
    assert result.diagnostics.invalid_points > 0


def test_a_solver_that_fails_over_most_of_the_prior():
    def log_likelihood(x):
        if abs(x[0] - 0.9) > 0.05:
            raise RuntimeError("the solver diverged")
        return log_normal(x[0], 0.9, 0.005)

    result = fq.integrate(fq.Target(plain(log_likelihood), bounds=[(0, 1)]), tol=5e-3)
    assert_right(result, 0.0, [0.9], 0.005, 5e-3)


def test_nan_gradients_of_a_finite_density():
    def log_density(x):
        return standard_normal(x) + jnp.where(x[0] > 50, jnp.sqrt(x[0] - 50), 0.0)

    assert_right(fq.integrate(fq.Target(log_density, 2)), 0.0, [0, 0])


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("kind", [KeyError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize("edge", [-np.inf, 1.0])
def test_an_exception_at_the_mass_is_the_users_own_with_the_point(kind, edge, vectorized):
    def faulty_density(x):
        if np.any(x[..., 0] > edge):
            raise kind("my own message")
        return standard_normal(x)

    target = fq.Target(plain(faulty_density), 2, vectorized=vectorized)
    with pytest.raises(kind, match="my own message") as caught:
        fq.integrate(target, tol=5e-3, search=2000)
    assert caught.traceback[-1].name == "faulty_density"
    (note,) = caught.value.__notes__
    assert float(re.search(r"at the point \[ *([^,]+),", note)[1]) > edge


def test_an_exception_in_the_integrand_is_the_users_own_with_the_point():
    with pytest.raises(ValueError, match="math domain error") as caught:
        fq.integrate(fq.Target(standard_normal, 1), lambda x: math.sqrt(x[0] + 2), tol=5e-3)
    assert "at the point [-" in caught.value.__notes__[0]


def test_an_integrand_that_is_nan_at_the_mass_is_named(dialect):
    f = dialect.wrap(lambda x: {"fine": x[0], "root": dialect.xp.sqrt(x[0])})
    with pytest.raises(fq.DensityError, match=r"root is not finite at \d+ .* nan at \[-"):
        fq.integrate(dialect.target(standard_normal, 1), f)


def test_an_integrand_is_not_needed_where_the_density_is_zero(dialect):
    target = dialect.target(lambda x: dialect.xp.where(x[0] > 0, -x[0], -np.inf), 1)
    dialect.solves(target, 0.0, math.gamma(1.5), 0.47, f=lambda x: dialect.xp.sqrt(x[0]))
