"""What a conditional fit makes of its context: scaling, screening and embeddings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import flowqmc as fq
from flowqmc.density.context import ContextScaler
from flowqmc.density.gaussian_fit import fit_gaussian
from flowqmc.density.method import Plan
from flowqmc.density.ranks import relevant_columns
from flowqmc.density.regression import Regression, pooling_matrix
from flowqmc.density.trainer import Trainer
from flowqmc.density.warp import Warp
from flowqmc.progress import Progress


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0.5, 30), st.floats(-8, 8), st.booleans())
def test_a_warp_is_a_bijection_with_the_stated_jacobian(freedom, log_scale, skew):
    x = 10**log_scale * np.random.default_rng(0).standard_t(freedom, (200, 2))
    warp = Warp.fit(x, skew=skew)
    y, h = warp.forward(x), 1e-5
    np.testing.assert_allclose(warp.inverse(y), x, rtol=1e-6)
    slopes = (warp.inverse(y + h) - warp.inverse(y - h)) / (2 * h)
    np.testing.assert_allclose(warp.inverse_log_jacobian(y), np.log(slopes).sum(1), atol=1e-5)


def test_a_log_normal_column_is_seen_on_a_log_scale_and_a_constant_one_not_at_all():
    z = np.random.default_rng(0).normal(size=1000)
    table = np.column_stack([np.exp(4 * z), np.ones(1000), 1e-8 * z, z > 2])
    scaler = ContextScaler.tabular(table)
    features = scaler(table)
    assert 1 not in scaler.columns
    assert min(np.corrcoef(z, features[:, :2].T)[0]) > 0.995
    np.testing.assert_allclose(features.std(axis=0), 1, rtol=0.01)


def test_screening_keeps_columns_that_tell_a_level_or_a_spread():
    rng = np.random.default_rng(0)
    y, x = rng.normal(size=(2000, 2)), rng.standard_cauchy((2000, 20))
    x[:, 3], x[:, 7], x[:, 9] = y[:, 0] + rng.normal(size=2000), y[:, 1] * x[:, 7], 1
    kept = set(relevant_columns(x, y))
    assert {3, 7} <= kept
    assert len(kept) <= 3  # each of the others passes one time in a thousand


def test_regression_recovers_a_linear_model_from_collinear_features():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    factor = np.array([[0.1, 0], [0.2, 0.05]])
    y = 3 + x @ [[1, 0], [2, -1]] + rng.normal(size=(4000, 2)) @ factor.T
    fit = Regression.fit(x[:, [0, 1, 1]], y, None)
    np.testing.assert_allclose(fit.mean(np.ones(3)), [6, 2], atol=4 * 0.21 * np.sqrt(3 / 4000))
    np.testing.assert_allclose(fit.factor, factor, rtol=4 / np.sqrt(4000))


def test_pooling_finds_the_sufficient_statistic_of_mixed_families():
    rng, n = np.random.default_rng(0), 20_000
    y = rng.normal(size=(n, 1))
    columns = (
        rng.normal(y, 2),
        rng.binomial(1, special.expit(3 * y)),
        rng.poisson(np.exp(0.5 * y)),
        rng.normal(size=(n, 1)),
    )
    weights = pooling_matrix(np.hstack(columns), y)[:, 0]
    natural_slopes = np.array([1 / 4, 3, 0.5, 0])
    # No slope on y is known worse than 1 / √n, nor a noise variance worse than 3 / √n of itself.
    np.testing.assert_allclose(
        3 * weights / weights[1], natural_slopes, atol=4 / np.sqrt(n), rtol=4 * 3 / np.sqrt(n)
    )


def gaussian_for(y, x):
    method = fq.DensityMethod(steps=300)
    trainer = Trainer.split(y, None, 0.2, 128, 0, Progress(False))
    fit = fit_gaussian(y, x, None, method, Plan.of(method, len(y), y.shape[1]), trainer)
    return fit.gaussian, fit.inputs[: len(y)]


@pytest.mark.slow
def test_a_gaussian_that_would_straddle_two_modes_is_left_out():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(2000, 1))
    for x, used in (np.sign(y) * y**2, True), (y**2, False):
        gaussian, inputs = gaussian_for(y, x + 0.1 * rng.normal(size=x.shape))
        assert (np.ptp(gaussian.predict(inputs[:9])[1]) > 0) == used


@pytest.mark.slow
def test_many_weak_columns_go_through_a_bottleneck():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 40))
    signal = np.tanh(x.sum(axis=1, keepdims=True) / 3)
    gaussian, inputs = gaussian_for(signal + 0.2 * rng.normal(size=signal.shape), x)
    assert np.std(gaussian.predict(inputs)[0] - signal) < 0.12  # a straight line leaves 0.3


@pytest.mark.slow
def test_long_data_get_an_embedding_by_default():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(1000, 1))
    gaussian, inputs = gaussian_for(y, rng.normal(y, 1, (1000, 300)) * np.logspace(-5, 5, 300))
    assert isinstance(gaussian.network.embedding, fq.ProjectionEmbedding)
    assert np.std(gaussian.predict(inputs)[0] - y) < 2 / np.sqrt(300)


class Scaled(eqx.Module):
    """Projects a (2, length) series, through a gain that only training can change."""

    projection: fq.ProjectionEmbedding
    gain: jax.Array

    def __call__(self, x):
        assert x.ndim == 2
        return self.gain * self.projection(x)


@pytest.mark.slow
def test_an_embedding_compresses_long_data_and_is_trained_with_the_flow():
    rng = np.random.default_rng(0)
    template = 0.5 * np.sin(np.arange(400) / 7).reshape(2, 200)
    theta = rng.normal(size=3000)
    x = rng.normal(theta[:, None, None] * template)
    projection = fq.ProjectionEmbedding(x, key=jax.random.key(0), components=2, width=8, blocks=0)
    method = fq.DensityMethod(width=8, blocks=1, steps=300, validation_share=0)
    posterior = fq.fit_posterior(theta, x, embedding=Scaled(projection, jnp.ones(8)), method=method)

    observed = rng.normal(0.7 * template)
    precision = 1 + np.sum(template**2)
    exact = stats.norm(np.sum(template * observed) / precision, precision**-0.5)
    draws = posterior.given(observed).sample(2048, points="sobol")
    assert draws.mean() == pytest.approx(exact.mean(), abs=0.4 * exact.std())
    assert draws.std() == pytest.approx(exact.std(), rel=0.15)

    trained = posterior.network.embedding
    assert not np.array_equal(trained.gain, posterior.gaussian.network.embedding.gain)
    np.testing.assert_array_equal(trained.projection.basis, projection.basis)
    with pytest.warns(fq.UnusualObservationWarning, match="too small"):
        posterior.given(0.7 * template)  # no noise at all


def test_an_embedding_of_the_wrong_shape_is_named():
    rng = np.random.default_rng(0)
    embedding = eqx.nn.Linear(5, 2, key=jax.random.key(0))
    with pytest.raises(ValueError, match=r"one context of shape \(3,\)"):
        fq.fit_posterior(rng.random(50), rng.random((50, 3)), embedding=embedding)
