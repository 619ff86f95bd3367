"""Fitting the conditional Gaussian, and letting validation choose what it sees of the context."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from flowqmc.density.context import ContextScaler, relevant_columns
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
from flowqmc.fields.networks import Linear
from flowqmc.fields.soap import SOAP

_WIDEST_TABLE = 256
_PROJECTION_ROWS = 8192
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
        examples = scaler(context[trainer.kept[:_PROJECTION_ROWS]])
        key, components = jax.random.key(trainer.seed), min(48, len(examples) // 4)
        best = fitter.fit(scaler, ProjectionEmbedding(examples, key=key, components=components))
    else:
        best = fitter.fit_table()
    return best.gaussian, best.inputs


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
        dim = self.y.shape[1]
        if best.inputs.shape[1] >= 2 * dim and best.best_step < 0.6 * self.steps:
            bottleneck = Bottleneck(Linear(best.inputs.shape[1] - dim, dim, None))
            best = self._better(best, self.fit(best.gaussian.scaler, bottleneck, linear=True))
        return best

    def fit(self, scaler: ContextScaler, embedding: Any, linear: bool = False) -> _Candidate:
        features, kept = scaler(self.context), self.trainer.kept
        regressors = features[kept] if linear else np.empty((len(kept), 0))
        regression = Regression.fit(regressors, self.y[kept], self.trainer.weights_of(kept))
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

    def _losses(self, candidate: _Candidate, rows: np.ndarray) -> np.ndarray:
        return candidate.gaussian.losses(candidate.inputs[rows], self.y[rows])

    def _better(self, current: _Candidate, narrower: _Candidate) -> _Candidate:
        """A narrower view hides things from the flow too, so it must win by a standard error."""
        held = self.trainer.held
        weights = np.ones(len(held)) if self.trainer.weights is None else self.trainer.weights[held]
        gains = weights * (self._losses(current, held) - self._losses(narrower, held))
        return narrower if gains.mean() > gains.std() / math.sqrt(len(held)) else current
