"""Fitting the conditional Gaussian, and letting validation choose what it sees of the context."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from flowqmc.density.context import LARGEST_FEATURE, ContextScaler
from flowqmc.density.emulator import Emulator
from flowqmc.density.gaussian import (
    Bottleneck,
    ConditionalGaussian,
    GaussianNetwork,
    Predictions,
    embed,
    gaussian_loss,
    network_inputs,
)
from flowqmc.density.method import DensityMethod, Plan
from flowqmc.density.ranks import ENOUGH_TO_TEST, relevant_columns
from flowqmc.density.regression import ENOUGH_ROWS, Regression, pooling_matrix
from flowqmc.density.subsets import some_rows
from flowqmc.density.trainer import Trainer
from flowqmc.fields.descent import ADAM
from flowqmc.fields.gated import ProjectionEmbedding
from flowqmc.fields.soap import SOAP

_WIDEST_TABLE = 256
_SOME_ROWS = 8192
_EMULATED_ROWS = 100_000  # with half as many real ones, there is little left to gain
_FLAT_KURTOSIS = 2.5  # a normal has 3, a uniform 1.8, and two equal spikes 1
_WORTHWHILE_NARROWING = 1.0  # nats per coordinate
_LEARNING_RATE = 1e-2


@dataclass(frozen=True, eq=False)
class GaussianFit:
    """A Gaussian, with the rows that it was fitted to: the user's, and then any emulated ones."""

    gaussian: ConditionalGaussian
    inputs: np.ndarray
    y: np.ndarray
    trainer: Trainer
    best_step: int = 0

    def held_out_losses(self) -> np.ndarray:
        held = self.trainer.held
        return self.gaussian.losses(self.inputs[held], self.y[held])


def fit_gaussian(
    y: np.ndarray,
    context: np.ndarray,
    embedding: Any,
    method: DensityMethod,
    plan: Plan,
    trainer: Trainer,
) -> GaussianFit:
    """The Gaussian for `y` given `context`."""
    fitter = _Fitter(y, context, method, plan, trainer)
    if embedding is not None:
        best = fitter.fit(ContextScaler.shared(context), embedding)
    elif method.network is not None:
        best = fitter.fit(ContextScaler.columnwise(context), None)
    elif context[0].size > _WIDEST_TABLE:
        scaler = ContextScaler.columnwise(context)
        examples = scaler(context[some_rows(trainer.kept, _SOME_ROWS)])
        key, components = jax.random.key(trainer.seed), min(48, len(examples) // 4)
        best = fitter.fit(scaler, ProjectionEmbedding(examples, key=key, components=components))
    else:
        best = fitter.fit_table()
    if _hinders(best):
        return replace(best, gaussian=_ignoring_context(best.gaussian, fitter.marginal))
    return best


def _hinders(fit: GaussianFit) -> bool:
    """Whether the Gaussian straddles several modes while narrowing the search only a little.

    The flow must then place sharp modes relative to a frame that wobbles with the Gaussian's own
    errors, and does better in fixed coordinates.
    """
    gaussian, inputs, y = fit.gaussian, *(some_rows(a, _SOME_ROWS) for a in (fit.inputs, fit.y))
    standardised = gaussian.standardise(inputs, y)[0].clip(-4, 4)
    kurtosis = np.mean(standardised**4, axis=0) / np.mean(standardised**2, axis=0) ** 2
    flat = kurtosis.min() < _FLAT_KURTOSIS - 2 * math.sqrt(24 / len(y))
    narrowing = np.log(y.std(axis=0)).mean() - gaussian.mean_log_scale(inputs, y)
    return bool(flat and narrowing < _WORTHWHILE_NARROWING)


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
        return self._regress(self.y[:, :0], some_rows(self.trainer.kept, ENOUGH_ROWS))

    def fit_table(self) -> GaussianFit:
        """Try all columns, then each remedy for overfitting that may suit them."""
        best = self.fit(ContextScaler.tabular(self.context), None, linear=self.method.gaussian)
        if not (self.method.gaussian and len(self.trainer.held)):
            return best
        for remedy in self._screened, self._emulated, self._through_bottleneck:
            if (other := remedy(best)) is not None and _is_better(other, best):
                best = other
        return best

    def fit(self, scaler: ContextScaler, embedding: Any, linear: bool = False) -> GaussianFit:
        features, kept = scaler(self.context), self.trainer.kept
        regression = self.marginal
        if linear:
            # A few wild rows would dominate least squares.
            rows = some_rows(kept, ENOUGH_ROWS)
            tame = rows[(np.abs(features[rows]) < LARGEST_FEATURE).all(axis=1)]
            rows = tame if len(tame) > len(rows) / 2 else rows
            if isinstance(embedding, Predictions):
                pooling = pooling_matrix(features[rows], self.y[rows])
                regression = self._regress(features @ pooling, rows).after(pooling)
            else:
                regression = self._regress(features, rows)
        inputs = network_inputs(features, regression, linear)
        rng = np.random.default_rng([self.trainer.seed, 1])
        network = GaussianNetwork(self.y.shape[1], embedding, embedded_size(embedding, inputs), rng)
        gaussian = ConditionalGaussian(scaler, regression, linear, network)
        if not self.method.gaussian:
            return GaussianFit(gaussian, inputs, self.y, self.trainer)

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
        gaussian = replace(gaussian, network=network)
        return GaussianFit(gaussian, inputs, self.y, self.trainer, history.best_step)

    def _regress(self, features: np.ndarray, rows: np.ndarray) -> Regression:
        weights = self.trainer.weights_of(rows)
        return Regression.fit(features[rows], self.y[rows], weights, self.method.decorrelate)

    def _test_rows(self) -> tuple[np.ndarray, np.ndarray]:
        rows = some_rows(self.trainer.kept, ENOUGH_TO_TEST)
        return self.y[rows], self.context[rows].reshape(len(rows), -1)

    def _screened(self, best: GaussianFit) -> GaussianFit | None:
        """On the columns that are correlated with `y`, if most are not."""
        y, table = self._test_rows()
        relevant = relevant_columns(table, y)
        if not 0 < len(relevant) <= table.shape[1] / 2:
            return None
        return self.fit(ContextScaler.tabular(self.context, relevant), None, linear=True)

    def _emulated(self, best: GaussianFit) -> GaussianFit | None:
        """With emulated rows if the real ones are few, and with the columns pooled if many."""
        if not self.method.emulate or self.trainer.weights is not None:
            return None
        rng, (y, table) = np.random.default_rng([self.trainer.seed, 3]), self._test_rows()
        few_rows, many_columns = len(self.y) < _EMULATED_ROWS / 2, table.shape[1] >= 2 * y.shape[1]
        if not (few_rows or many_columns) or (emulator := Emulator.fit(y, table, rng)) is None:
            return None
        fitter = self._extended(*emulator.draw(_EMULATED_ROWS, rng)) if few_rows else self
        embedding = Predictions(y.shape[1]) if many_columns else None
        return fitter.fit(best.gaussian.scaler, embedding, linear=True)

    def _extended(self, y: np.ndarray, table: np.ndarray) -> "_Fitter":
        """With more rows to train on. Those held out stay the same, so all of them are real."""
        kept = np.append(self.trainer.kept, len(self.y) + np.arange(len(y)))
        return replace(
            self,
            y=np.vstack([self.y, y]),
            context=np.concatenate([self.context, table.reshape(-1, *self.context.shape[1:])]),
            trainer=replace(self.trainer, kept=kept),
        )

    def _through_bottleneck(self, best: GaussianFit) -> GaussianFit | None:
        """On a few learned sums of the columns, if the best so far overfits them."""
        is_plain = best.trainer is self.trainer and best.gaussian.network.embedding is None
        is_wide = best.inputs.shape[1] >= 2 * self.y.shape[1]
        if not (is_plain and is_wide and best.best_step < 0.6 * self.steps) or _hinders(best):
            return None
        return self.fit(best.gaussian.scaler, Bottleneck(best.gaussian.regression), linear=True)


def _is_better(other: GaussianFit, current: GaussianFit) -> bool:
    """A remedy binds the flow too, so it must win by a standard error."""
    gains, trainer = current.held_out_losses() - other.held_out_losses(), current.trainer
    if trainer.weights is not None:
        gains *= trainer.weights[trainer.held]
    return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))
