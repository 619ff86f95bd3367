"""Integrals of signed functions, with no density."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import flowqmc as fq

from .checks import assert_within, integrate_quietly, plain, standard_normal

LINE, HALF_LINE = (-np.inf, np.inf), (0, np.inf)
INTEGRALS = {
    "signed": (lambda x, xp: xp.cos(3 * x[0]) * x[1], [(0, 1), (-1, 2)], math.sin(3) / 2),
    "peak": (lambda x, xp: xp.exp(-((x - 0.3) ** 2).sum() / 2e-4), [(0, 1)] * 3, 1.574961e-5),
    "singular": (lambda x, xp: xp.log(x[0]) / xp.sqrt(x[0]), [(0, 1)], -4.0),
    "disc": (lambda x, xp: x @ x < 1, [(-1, 1)] * 2, math.pi),
    "fixed side": (lambda x, xp: x[0] * x[1], [(0, 2), (5, 5)], 10.0),
    "plane": (lambda x, xp: xp.exp(-x @ x), [LINE] * 2, math.pi),
    "damped wave": (lambda x, xp: xp.exp(-x[0]) * xp.cos(x[0]), [HALF_LINE], 0.5),
    "power law": (lambda x, xp: -1 / (1 + x[0] ** 2), [LINE], -math.pi),
    "strip": (lambda x, xp: xp.exp(-x[0] * x[1]), [HALF_LINE, (1, 2)], math.log(2)),
    "tiny": (lambda x, xp: 1e-250 * x[0], [(0, 1)], 5e-251),
}


@pytest.mark.parametrize("name", INTEGRALS)
def test_a_plain_integral(dialect, name):
    f, bounds, exact = INTEGRALS[name]
    integrand = dialect.wrap(lambda x: f(x, dialect.xp))
    result = fq.integrate(fq.Target(bounds=bounds), integrand, rtol=dialect.tol)
    assert result.reliable
    # The reference values are given to seven digits or more.
    stderr = result.integral_stderr + 1e-7 * abs(exact)
    assert_within(result.integral, stderr, exact, 1.01 * dialect.tol * abs(exact))


def test_the_mean_over_a_box_is_the_integral_over_its_volume():
    result = fq.integrate(fq.Target(bounds=[(0, 2), (1, 4)]), lambda x: x[0] * x[1])
    assert_within(result.mean, result.stderr, 2.5, 2e-3)
    assert result.integral == pytest.approx(6 * result.mean)
    assert (result.log_evidence, result.log_evidence_stderr) == (pytest.approx(math.log(6)), 0)
    assert "integral" in repr(result)


def test_there_is_no_mean_over_an_infinite_volume():
    result = fq.integrate(fq.Target(bounds=[HALF_LINE]), lambda x: jnp.exp(-x[0]))
    assert_within(result.integral, result.integral_stderr, 1.0, 2e-3)
    assert math.isnan(result.mean)


def test_several_integrals_of_different_sizes_and_places():
    def f(x):
        return {"large": 1e30 * jnp.exp(-((x[0] - 6) ** 2)), "small": jnp.exp(-((x[0] + 6) ** 2))}

    result = fq.integrate(fq.Target(bounds=[LINE]), f, rtol=1e-3)
    for name, size in ("large", 1e30), ("small", 1.0):
        exact = size * math.sqrt(math.pi)
        assert_within(result.integral[name], result.integral_stderr[name], exact, 1e-3 * exact)


def test_a_vectorized_integrand(dialect):
    target = fq.Target(bounds=[(0, 1)] * 2, vectorized=True)
    result = fq.integrate(target, dialect.wrap(lambda x: x[:, 0] * x[:, 1]), rtol=1e-4)
    assert_within(result.integral, result.integral_stderr, 0.25, 0.25e-4)


def test_an_integral_that_cancels_still_stops():
    result = fq.integrate(fq.Target(bounds=[(-1, 1)]), lambda x: x[0] ** 3, rtol=1e-3)
    assert result.stop_reason == "tolerance"
    assert_within(result.integral, result.integral_stderr, 0.0, 1e-3)


def test_an_integrand_that_is_zero_everywhere_gets_a_bound():
    result = fq.integrate(fq.Target(bounds=[(0, 1)] * 2), lambda x: 0 * x[0], rtol=1e-2)
    assert result.integral == 0
    assert 0 < result.integral_stderr < 1e-2


def test_an_integrand_that_is_nan_inside_the_box_is_an_error():
    with pytest.raises(fq.DensityError, match="not finite"):
        fq.integrate(fq.Target(bounds=[(-1, 1)]), lambda x: jnp.sqrt(x[0]))


@pytest.mark.parametrize("bounds", [(0, 1), (1, np.inf)])
def test_an_integral_that_diverges_is_unreliable(bounds):
    result = integrate_quietly(
        fq.Target(bounds=[bounds]), lambda x: 1 / x[0], rtol=1e-2, max_evaluations=100_000
    )
    assert not result.reliable


def test_every_call_of_the_integrand_counts_against_the_budget():
    calls = []
    f = plain(lambda x: calls.append(x) or math.sin(5 * x[0]) + 2)
    result = fq.integrate(fq.Target(bounds=[(0, 1)]), f, rtol=1e-13, max_evaluations=3000)
    assert len(calls) <= result.n_evaluations <= 3000


def test_the_price_of_a_geometric_asian_option():
    dates, rate, volatility, strike = 8, 0.05, 0.2, 1.0
    times = np.arange(1, dates + 1) / dates
    drift = (rate - volatility**2 / 2) * times

    def payoff(steps):
        log_prices = drift + volatility * jnp.cumsum(steps) / math.sqrt(dates)
        return jnp.maximum(jnp.exp(log_prices.mean()) - strike, 0)

    mean, sd = drift.mean(), volatility * math.sqrt(np.minimum.outer(times, times).mean())
    exact = math.exp(mean + sd**2 / 2) * stats.norm.cdf(mean / sd + sd) - stats.norm.cdf(mean / sd)
    result = fq.integrate(fq.Target(standard_normal, dates), payoff, rtol=1e-3)
    assert result.reliable
    assert_within(result.mean, result.stderr, exact, 1e-3 * exact)
