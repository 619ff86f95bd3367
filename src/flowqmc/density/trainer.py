"""The training recipe that every network of a density fit goes through."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from flowqmc.density.batches import has_long_rows
from flowqmc.fields.descent import History, Model
from flowqmc.fields.soap import SOAP
from flowqmc.fields.training import VALIDATION_BATCH, RowLoss, Rows, train_on_rows
from flowqmc.progress import Progress

_VALIDATIONS = 20
_PATIENCE = 8
_MANY_ROWS, _FEW_PASSES = 20_000, 40
_FEWEST_BATCHES = 4
_OVERFIT_BEFORE = 0.4  # a best model this early in the schedule shows overfitting
_EMA = 0.998
# Standardised points are clipped, so that a few wild ones neither steer nor judge the training.
_FARTHEST_TRAINED, _FARTHEST_VALIDATED = 12.0, 5.0


@dataclass(frozen=True, eq=False)
class Trainer:
    """One split of the rows into those trained on and those held out."""

    kept: np.ndarray
    held: np.ndarray
    weights: np.ndarray | None
    batch_size: int
    seed: int
    progress: Progress

    @classmethod
    def split(
        cls,
        x: np.ndarray,
        weights: np.ndarray | None,
        share: float,
        batch_size: int,
        seed: int,
        progress: Progress,
    ) -> "Trainer":
        """Hold out a `share` of the distinct rows of `x`.

        Repeated rows, as MCMC and resampling leave them, stay on one side: otherwise validation
        would reward learning them by heart.
        """
        as_bytes = np.ascontiguousarray(x).view(f"V{x[0].nbytes}")  # sorts far faster than rows
        _, first, group = np.unique(as_bytes, return_index=True, return_inverse=True)
        # Numbered by first appearance, so that the split does not depend on the units.
        distinct, group = np.unique(first[group], return_inverse=True)
        rng = np.random.default_rng(seed)
        if len(distinct) < 1 / max(share, 0.01):  # a few values, each repeated by nature
            distinct, group = x, np.arange(len(x))
        count = min(math.ceil(share * len(distinct)), len(distinct) - 1)
        is_held = rng.permutation(len(distinct))[group.ravel()] < count
        kept, held = np.flatnonzero(~is_held), rng.permutation(np.flatnonzero(is_held))
        return cls(kept, held, weights, batch_size, seed, progress)

    def weights_of(self, index: np.ndarray) -> np.ndarray | None:
        return None if self.weights is None else self.weights[index]

    def train(
        self,
        phase: str,
        model: Model,
        loss: RowLoss,
        y: np.ndarray,
        context: Any,
        *,
        steps: int,
        learning_rate: float,
        weight_decays: Iterable[float],
        optimizer: optax.GradientTransformation = SOAP,
        clip: bool = False,
    ) -> tuple[Model, History]:
        """Train under each weight decay in turn until one does not overfit; return the best."""
        held = self.held
        if not has_long_rows(context):
            # Whole batches compile once, and repeats give a small set more draws of the noise.
            batches = max(math.ceil(len(held) / VALIDATION_BATCH), _FEWEST_BATCHES)
            held = np.resize(held, batches * VALIDATION_BATCH)
        rows = self._rows(y, context, self.kept, _FARTHEST_TRAINED if clip else np.inf)
        held_out = self._rows(y, context, held, _FARTHEST_VALIDATED if clip else np.inf)
        # In a few passes over many rows, an early stall is only the noise of a high learning rate.
        may_overfit = len(self.kept) < max(_MANY_ROWS, steps * self.batch_size / _FEW_PASSES)
        fits = []
        for weight_decay in weight_decays:
            fits.append(
                train_on_rows(
                    model,
                    loss,
                    rows,
                    held_out if len(self.held) else None,
                    seed=self.seed,
                    steps=steps,
                    batch_size=self.batch_size,
                    learning_rate=learning_rate,
                    weight_decay=weight_decay,
                    ema=_EMA,
                    optimizer=optimizer,
                    patience=_PATIENCE if may_overfit else None,
                    chunk=math.ceil(steps / _VALIDATIONS),
                    callback=lambda done, _: self.progress.show(phase, done, steps),
                )
            )
            if not may_overfit or fits[-1][1].best_step >= _OVERFIT_BEFORE * steps:
                break
        return min(fits, key=lambda fit: fit[1].best_validation_loss)

    def _rows(self, y: np.ndarray, context: Any, index: np.ndarray, farthest: float) -> Rows:
        columns = y, context, self.weights
        y, context, weights = jax.tree.map(lambda a: np.asarray(a, "f4")[index], columns)
        return Rows(*jax.device_put((y.clip(-farthest, farthest, out=y), context, weights)))
