"""Fitting the conditional Gaussian, and letting validation choose what it sees of the context."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from flowqmc.density.context import LARGEST_FEATURE, ContextScaler, relevant_columns
from flowqmc.density.gaussian import (
    Bottleneck,
    ConditionalGaussian,
    GaussianNetwork,
    embed,
    gaussian_loss,
    network_inputs,
)
from flowqmc.density.method import DensityMethod, Plan
from flowqmc.density.regression import Regression
from flowqmc.density.trainer import Trainer
from flowqmc.fields.descent import ADAM
from flowqmc.fields.gated import ProjectionEmbedding
from flowqmc.fields.soap import SOAP

_WIDEST_TABLE = 256
_SOME_ROWS = 8192
_FLAT_KURTOSIS = 2.5  # a normal has 3, a uniform 1.8, and two equal spikes 1
_WORTHWHILE_NARROWING = 1.0  # nats per coordinate
_LEARNING_RATE = 1e-2


@dataclass(frozen=True, eq=False)
class _Candidate:
    gaussian: ConditionalGaussian
    inputs: np.ndarray
    best_step: int = 0


def fit_gaussian(
    y: np.ndarray,
    context: np.ndarray,
    embedding: Any,
    method: DensityMethod,
    plan: Plan,
    trainer: Trainer,
) -> tuple[ConditionalGaussian, np.ndarray]:
    """The Gaussian for `y` given `context`, and its inputs for every row."""
    fitter = _Fitter(y, context, method, plan, trainer)
    if embedding is not None:
        best = fitter.fit(ContextScaler.shared(context), embedding)
    elif method.network is not None:
        best = fitter.fit(ContextScaler.columnwise(context), None)
    elif context[0].size > _WIDEST_TABLE:
        scaler = ContextScaler.columnwise(context)
        examples = scaler(context[trainer.kept[:_SOME_ROWS]])
        key, components = jax.random.key(trainer.seed), min(48, len(examples) // 4)
        best = fitter.fit(scaler, ProjectionEmbedding(examples, key=key, components=components))
    else:
        best = fitter.fit_table()
    if _hinders(best, y):
        return _ignoring_context(best.gaussian, fitter.marginal), best.inputs
    return best.gaussian, best.inputs


def _hinders(candidate: _Candidate, y: np.ndarray) -> bool:
    """Whether the Gaussian straddles several modes while narrowing the search only a little.

    The flow must then place sharp modes relative to a frame that wobbles with the Gaussian's own
    errors, and does better in fixed coordinates.
    """
    gaussian, inputs, y = candidate.gaussian, candidate.inputs[:_SOME_ROWS], y[:_SOME_ROWS]
    standardised = gaussian.standardise(inputs, y)[0].clip(-4, 4)
    kurtosis = np.mean(standardised**4, axis=0) / np.mean(standardised**2, axis=0) ** 2
    flat = kurtosis.min() < _FLAT_KURTOSIS - 2 * math.sqrt(24 / len(y))
    scales = np.diagonal(gaussian.predict(inputs[:256])[1], axis1=1, axis2=2)
    return bool(flat and np.mean(np.log(y.std(axis=0) / scales)) < _WORTHWHILE_NARROWING)


def _ignoring_context(gaussian: ConditionalGaussian, marginal: Regression) -> ConditionalGaussian:
    """The marginal Gaussian, with the inputs and the trained embedding of this one."""
    slopes = np.zeros_like(gaussian.regression.slopes)
    regression = replace(marginal, slopes=slopes, directions=gaussian.regression.directions)
    head = jax.tree.map(lambda array: 0 * array, gaussian.network.head)
    network = eqx.tree_at(lambda network: network.head, gaussian.network, head)
    return replace(gaussian, regression=regression, network=network)


def embedded_size(embedding: Any, inputs: np.ndarray) -> int:
    """The length of the vector that `embedding` makes of one row of `inputs`."""
    try:
        return eqx.filter_eval_shape(embed, embedding, inputs[0]).size
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the embedding must map one context of shape {inputs.shape[1:]} to an array: {error}"
        ) from error


@dataclass(frozen=True, eq=False)
class _Fitter:
    y: np.ndarray
    context: np.ndarray
    method: DensityMethod
    plan: Plan
    trainer: Trainer

    @property
    def steps(self) -> int:
        return math.ceil(min(self.plan.steps, 0.4 * self.plan.steps + 600))

    @property
    def marginal(self) -> Regression:
        return self._regress(self.y[:, :0], self.trainer.kept)

    def fit_table(self) -> _Candidate:
        """Try all columns; then only the relevant ones; then, against overfitting, a bottleneck."""
        scaler = ContextScaler.tabular(self.context)
        best = self.fit(scaler, None, linear=self.method.gaussian)
        if not (self.method.gaussian and len(self.trainer.held)):
            return best
        kept = self.trainer.kept
        relevant = relevant_columns(self.context[kept], self.y[kept])
        if 0 < len(relevant) <= self.context[0].size / 2:
            screened = ContextScaler.tabular(self.context, relevant)
            best = self._better(best, self.fit(screened, None, linear=True))
        overfit = best.best_step < 0.6 * self.steps
        if overfit and best.inputs.shape[1] >= 2 * self.y.shape[1] and not _hinders(best, self.y):
            bottleneck = Bottleneck(best.gaussian.regression)
            best = self._better(best, self.fit(best.gaussian.scaler, bottleneck, linear=True))
        return best

    def fit(self, scaler: ContextScaler, embedding: Any, linear: bool = False) -> _Candidate:
        features, kept = scaler(self.context), self.trainer.kept
        regression = self.marginal
        if linear:
            # A few wild rows would dominate least squares.
            tame = kept[(np.abs(features[kept]) < LARGEST_FEATURE).all(axis=1)]
            regression = self._regress(features, tame if len(tame) > len(kept) / 2 else kept)
        inputs = network_inputs(features, regression, linear)
        rng = np.random.default_rng([self.trainer.seed, 1])
        network = GaussianNetwork(self.y.shape[1], embedding, embedded_size(embedding, inputs), rng)
        gaussian = ConditionalGaussian(scaler, regression, linear, network)
        if not self.method.gaussian:
            return _Candidate(gaussian, inputs)

        # Adam learns the directions of little variance last, which itself guards against noise.
        cautious = isinstance(embedding, Bottleneck)
        decay = 0.3 * (1e4 / len(kept)) ** 0.7
        network, history = self.trainer.train(
            "Fitting a Gaussian",
            network,
            gaussian_loss,
            gaussian.residuals(inputs, self.y),
            inputs,
            steps=self.steps,
            learning_rate=_LEARNING_RATE,
            weight_decays=(2 * decay,) if cautious else (decay / 3, decay * 1.5),
            optimizer=ADAM if cautious else SOAP,
        )
        return _Candidate(replace(gaussian, network=network), inputs, history.best_step)

    def _regress(self, features: np.ndarray, rows: np.ndarray) -> Regression:
        weights = self.trainer.weights_of(rows)
        return Regression.fit(features[rows], self.y[rows], weights, self.method.decorrelate)

    def _losses(self, candidate: _Candidate, rows: np.ndarray) -> np.ndarray:
        return candidate.gaussian.losses(candidate.inputs[rows], self.y[rows])

    def _better(self, current: _Candidate, narrower: _Candidate) -> _Candidate:
        """A narrower view hides things from the flow too, so it must win by a standard error."""
        held = self.trainer.held
        weights = np.ones(len(held)) if self.trainer.weights is None else self.trainer.weights[held]
        gains = weights * (self._losses(current, held) - self._losses(narrower, held))
        return narrower if gains.mean() > gains.std() / math.sqrt(len(held)) else current
