"""One flow, fitted to weighted points of a curved density on a half-strip, and its contract."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import flowqmc as fq

BOUNDS = [(0, 1), (0, np.inf)]


def true_log_prob(x):
    a, b = x.T
    return stats.beta(2, 2).logpdf(a) + stats.lognorm(0.3, scale=np.exp(np.cos(6 * a))).logpdf(b)


@pytest.fixture(scope="module")
def flow():
    rng = np.random.default_rng(0)
    a = rng.random(6000)  # only the weights make this a Beta(2, 2)
    x = np.column_stack([a, rng.lognormal(np.cos(6 * a), 0.3)])
    method = fq.DensityMethod(width=32, blocks=2, steps=1500)
    return fq.fit_density(x, weights=a * (1 - a), bounds=BOUNDS, method=method)


def test_the_fit_is_close_to_the_weighted_distribution(flow):
    # From true draws: under the flow's own, a few in its tails make the mean erratic.
    rng = np.random.default_rng(1)
    a = rng.beta(2, 2, 8192)
    x = np.column_stack([a, rng.lognormal(np.cos(6 * a), 0.3)])
    excess = true_log_prob(x) - flow.log_prob(x)
    # A network this small leaves 0.025, which varies by 0.003 between data sets. Ignoring the
    # weights would add 0.125.
    assert excess.mean() < 0.025 + 4 * np.hypot(0.003, stats.sem(excess))


def test_the_density_is_normalised(flow):
    a, log_b = np.meshgrid((np.arange(100) + 0.5) / 100, np.linspace(-4, 4, 161))
    density = np.exp(flow.log_prob(np.stack([a, np.exp(log_b)], axis=-1)) + log_b)
    assert density.sum() * 0.01 * 0.05 == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("stepper", ["rk4", "euler"])
def test_log_prob_is_the_density_of_the_draws(flow, stepper):
    flow = replace(flow.with_steps(6, stepper), noise_scale=1.1)
    x, log_q = flow.sample(1000, seed=1, with_log_prob=True)
    np.testing.assert_allclose(flow.log_prob(x), log_q, atol=1e-3)
    np.testing.assert_allclose(flow.sample(1000, seed=1), x, rtol=1e-4)


def test_log_prob_is_independent_of_the_batch(flow):
    x = flow.sample(300)
    x[5:] *= [1, 3]
    alone = [flow.log_prob(point) for point in x[:10]]
    assert np.ndim(alone[0]) == 0
    np.testing.assert_allclose(flow.log_prob(x)[:10], alone, atol=1e-4, rtol=1e-5)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(allow_nan=False), st.floats(allow_nan=False))
def test_log_prob_is_minus_infinity_exactly_outside_the_support(flow, a, b):
    log_q = flow.log_prob([a, b])
    assert np.isfinite(log_q) if 0 <= a <= 1 and 0 <= b < np.inf else log_q == -np.inf


def test_the_continuous_density_is_the_limit_of_many_steps(flow):
    x, log_q = flow.with_steps(64).sample(16, with_log_prob=True)
    np.testing.assert_allclose(flow.continuous_log_prob(x, tolerance=1e-6), log_q, atol=2e-3)


def test_hutchinsons_trace_is_unbiased(flow):
    x, log_q = flow.with_steps(64).sample(1, with_log_prob=True)
    estimates = flow.continuous_log_prob(np.repeat(x, 256, axis=0), probes=1)
    assert estimates.std() > 0
    assert estimates.mean() == pytest.approx(log_q[0], abs=4 * stats.sem(estimates) + 2e-3)


@pytest.mark.parametrize("points", ["sobol", "lattice"])
def test_quasi_random_draws_give_better_averages(flow, points):
    def scatter(kind):
        return np.std([flow.sample(1024, seed=s, points=kind)[:, 0].mean() for s in range(16)])

    assert scatter(points) < scatter("random") / 4


def test_draws_depend_on_the_seed_alone(flow):
    with jax.enable_x64(True):
        again = flow.sample(50, seed=3)
    np.testing.assert_array_equal(flow.sample(50, seed=3), again)
    assert not np.allclose(flow.sample(50, seed=4), again)
    assert flow.sample(0).shape == (0, 2)
    assert not jax.config.jax_enable_x64


def test_trajectories_end_in_the_draws(flow):
    times, states = flow.trajectories(5, seed=2)
    assert (times[0], times[-1], len(times)) == (0, 1, len(states))
    np.testing.assert_array_equal(states[-1], flow.sample(5, seed=2))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda flow: flow.log_prob([0.5, np.nan]), "NaN"),
        (lambda flow: flow.log_prob(np.ones((4, 3))), r"shape \(\.\.\., 2\)"),
        (lambda flow: flow.sample(2.5), "whole number"),
        (lambda flow: flow.sample(4, points="halton"), "halton"),
        (lambda flow: flow.with_steps(4, "leapfrog"), "stepper"),
        (lambda flow: flow.continuous_log_prob([0.5, 1], probes=0), "probes"),
    ],
)
def test_bad_calls_are_refused(flow, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(flow)
