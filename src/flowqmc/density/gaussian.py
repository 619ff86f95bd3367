"""A Gaussian whose mean and covariance depend on the context.

A posterior can be a thousand times narrower than its prior. This model takes over that change of
place and scale, so that the flow sees residuals of unit size and has only their shape to learn.
"""

import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowqmc.density.batches import in_batches
from flowqmc.density.context import ContextScaler
from flowqmc.density.regression import Regression
from flowqmc.fields.gated import Encoder
from flowqmc.fields.networks import Linear

_WIDTH, _BLOCKS = 48, 2
_LARGEST_CORRELATED = 16
_LARGEST_LOG_SCALE = 9.0
_DEGREES_OF_FREEDOM = 30.0


class Predictions(eqx.Module):
    """An embedding that keeps only a regression's `dim` predictions."""

    dim: int = eqx.field(static=True)

    def __call__(self, inputs: Array) -> Array:
        return inputs[: self.dim]


class Bottleneck(eqx.Module):
    """An embedding that keeps only a regression's predictions, with a learned linear correction."""

    correction: Linear
    to_residual: Array

    def __init__(self, regression: Regression) -> None:
        features, dim = regression.slopes.shape
        self.correction = Linear(features, dim, None)
        whitened_slopes = np.linalg.solve(regression.factor, regression.slopes.T).T
        self.to_residual = jnp.float32(np.linalg.lstsq(regression.directions, whitened_slopes)[0])

    def __call__(self, inputs: Array) -> Array:
        return inputs[: len(self.to_residual)] + self._change(inputs)

    def mean_shift(self, inputs: Array) -> Array:
        """How the correction moves the regression's own mean, whose noise would otherwise stay."""
        return self._change(inputs) @ jax.lax.stop_gradient(self.to_residual)

    def _change(self, inputs: Array) -> Array:
        return self.correction(0.3 * inputs[len(self.to_residual) :])


class GaussianNetwork(eqx.Module):
    """Predicts (mean, log_scale, mixing) such that mixing (r - mean) / scale is standard normal."""

    embedding: Any
    encoder: Encoder
    head: Linear
    dim: int = eqx.field(static=True)

    def __init__(self, dim: int, embedding: Any, size: int, rng: np.random.Generator) -> None:
        correlations = math.comb(dim, 2) if dim <= _LARGEST_CORRELATED else 0
        width = max(_WIDTH, 2 * dim)
        self.embedding = embedding
        self.encoder = Encoder(size, width, _BLOCKS, rng)
        self.head = Linear(width, 2 * dim + correlations, None)
        self.dim = dim

    def __call__(self, inputs: Array) -> tuple[Array, Array, Array]:
        outputs = self.head(self.encoder(embed(self.embedding, inputs)))
        mean, log_scale, below = jnp.split(outputs, [self.dim, 2 * self.dim])
        if isinstance(self.embedding, Bottleneck):
            mean += self.embedding.mean_shift(inputs)
        mixing = jnp.eye(self.dim)
        if len(below):
            mixing = mixing.at[np.tril_indices(self.dim, -1)].set(0.3 * below)
        return mean, _LARGEST_LOG_SCALE * jnp.tanh(log_scale / 2 / _LARGEST_LOG_SCALE), mixing

    def whiten(self, residual: Array, inputs: Array) -> tuple[Array, Array, Array]:
        """The standardised point, and the mean and log scale that made it."""
        mean, log_scale, mixing = self(inputs)
        centred = residual - mean
        if self.dim <= _LARGEST_CORRELATED:
            centred = (mixing * centred).sum(axis=1)
        return centred * jnp.exp(-log_scale), mean, log_scale


def gaussian_loss(network: GaussianNetwork, key: Any, residuals: Array, inputs: Any) -> Array:
    """Minus the log likelihood of each row, with Student's tails so that outliers do no harm."""
    y, _, log_scale = jax.vmap(network.whiten)(residuals, inputs)
    return _student_loss(y, log_scale, jnp)


def _student_loss(y: Any, log_scale: Any, xp: Any) -> Any:
    distance = xp.log1p((y**2).sum(axis=1) / (_DEGREES_OF_FREEDOM - 2))
    return (_DEGREES_OF_FREEDOM + y.shape[1]) / 2 * distance + log_scale.sum(axis=1)


@dataclass(frozen=True, eq=False)
class ConditionalGaussian:
    """A linear regression on the context's features, refined by a network.

    Methods take the `inputs` that `prepare` makes from contexts. With `linear`, those are the
    linear predictions followed by the features; without, the features alone.
    """

    scaler: ContextScaler
    regression: Regression
    linear: bool
    network: GaussianNetwork

    def prepare(self, context: np.ndarray) -> np.ndarray:
        return network_inputs(self.scaler(context), self.regression, self.linear)

    def residuals(self, inputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The linear regression's whitened residuals, which the network models."""
        return self.regression.residuals(self._regressors(inputs), y)

    def losses(self, inputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The loss of each row, on a scale that is common to all Gaussians for `y`."""
        standardised, _, log_scale = self._whitened(inputs, y)
        return (
            _student_loss(standardised, log_scale, np)
            + np.log(np.diag(self.regression.factor)).sum()
        )

    def standardise(self, inputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standardised points, and a summary of each one's Gaussian for the flow to read."""
        standardised, mean, log_scale = self._whitened(inputs, y)
        return standardised, self._summary(inputs, mean, log_scale)

    def mean_log_scale(self, inputs: np.ndarray, y: np.ndarray) -> float:
        """The log of the Gaussians' typical width."""
        return self._whitened(inputs, y)[2].mean() + np.log(np.diag(self.regression.factor)).mean()

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a few rows: the means, the Cholesky factors and the summaries."""
        outputs = in_batches(GaussianNetwork.__call__, self.network, inputs)
        mean, log_scale, mixing = (output.astype(float) for output in outputs)
        factors = np.tril(np.linalg.inv(mixing)) * np.exp(log_scale)[:, None]
        summary = self._summary(inputs, mean, log_scale)
        return summary[:, : self.network.dim], self.regression.factor @ factors, summary

    def embedded(self, inputs: np.ndarray) -> np.ndarray:
        """A short description of each context: its features, or their embedding if it is long."""
        if self.linear:
            return self._regressors(inputs)
        return in_batches(embed, self.network.embedding, inputs)

    def _whitened(self, inputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        return in_batches(_whiten, self.network, (self.residuals(inputs, y), inputs))

    def _regressors(self, inputs: np.ndarray) -> np.ndarray:
        return inputs[:, self.network.dim :] if self.linear else np.empty((len(inputs), 0))

    def _summary(self, inputs: np.ndarray, mean: np.ndarray, log_scale: np.ndarray) -> np.ndarray:
        mean = self.regression.mean(self._regressors(inputs)) + mean @ self.regression.factor.T
        return np.hstack([mean, log_scale / 2])


def network_inputs(features: np.ndarray, regression: Regression, linear: bool) -> np.ndarray:
    if not linear:
        return features
    return np.hstack([regression.predictions(features), features], dtype=np.float32)


def embed(embedding: Any, inputs: Array) -> Array:
    """One context's inputs as a vector, through the embedding if there is one."""
    return jnp.ravel(inputs if embedding is None else embedding(inputs))


def _whiten(network: GaussianNetwork, row: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    return network.whiten(*row)
