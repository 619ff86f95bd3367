"""Conditional flow matching: regress a velocity field on the velocities of a probability path.

A field is any Equinox module with `field(t, x, context=None) -> array (dim,)` for one point.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowqmc.fields.descent import History, Model, descend
from flowqmc.fields.discrete import cast
from flowqmc.fields.paths import Path, PathName, as_path, power_law_times
from flowqmc.maps.base import BaseName
from flowqmc.weights import normalised_weights

RowLoss = Callable[[Any, Array, Array, Array | None], Array]
"""loss(model, key, x, context) -> one loss for each row of x."""

VALIDATION_BATCH = 1024


class Rows(NamedTuple):
    """Training rows in float32. `weights` has mean 1, or is None when all are equal."""

    x: Array
    context: Any  # an array, a tree of arrays or None
    weights: Array | None

    def take(self, index: Any) -> "Rows":
        return jax.tree.map(lambda column: column[index], self)


class FlowMatchingLoss(eqx.Module):
    """The squared error of the field against the path's velocity, per coordinate.

    Each row gets `draws` pairs of time and noise, with stratified times. Whatever the field
    computes from the context alone is shared between them.
    """

    path: Path = eqx.field(static=True)
    time_power: float = 0.0
    base: BaseName = "normal"
    draws: int = 1

    def __check_init__(self) -> None:
        if not self.time_power > -1:
            raise ValueError(f"time_power must exceed -1, got {self.time_power}")
        if self.base not in ("normal", "logistic"):
            raise ValueError(f"base must be 'normal' or 'logistic', got {self.base!r}")

    def __call__(self, field: Any, key: Array, x: Array, context: Array | None) -> Array:
        def error(t: Array, z: Array, x: Array, context: Array | None) -> Array:
            x_t, velocity = self.path.interpolate(t, z, x)
            return jnp.mean((field(t, x_t, context) - velocity) ** 2)

        errors_of_row = jax.vmap(error, in_axes=(0, 0, None, None))
        return jax.vmap(errors_of_row)(*self.times_and_noise(key, *x.shape), x, context).mean(1)

    def times_and_noise(self, key: Array, n: int, dim: int) -> tuple[Array, Array]:
        """Times of shape (n, draws) and unit-variance noise of shape (n, draws, dim)."""
        time_key, noise_key = jax.random.split(key)
        u = (jnp.arange(self.draws) + jax.random.uniform(time_key, (n, self.draws))) / self.draws
        shape = (n, self.draws, dim)
        if self.base == "normal":
            noise = jax.random.normal(noise_key, shape)
        else:
            noise = math.sqrt(3) / math.pi * jax.random.logistic(noise_key, shape)
        return power_law_times(u, self.time_power), noise


def train_field(
    field: Model,
    x: ArrayLike,
    *,
    seed: int,
    weights: ArrayLike | None = None,
    context: ArrayLike | None = None,
    path: PathName | Path = "variance_preserving",
    time_power: float = 0.0,
    base: BaseName = "normal",
    steps: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
    validation_share: float = 0.0,
    **descent: Any,
) -> tuple[Model, History]:
    """Train `field`, in float32, to carry the base at t = 0 to the rows of `x` at t = 1.

    Args:
        weights: non-negative weights of the rows; batches are drawn in proportion to them.
        time_power: times have density (1 + time_power) t^time_power.
        validation_share: the share of rows held out to choose the best model.
        descent: further options of `descend`, such as `ema`, `patience` and `callback`.
    """
    with jax.enable_x64(False):
        loss = FlowMatchingLoss(as_path(path), time_power, base)
        rows, held_out = split_rows(as_rows(x, context, weights), validation_share, seed)
        return train_on_rows(
            field,
            loss,
            rows,
            held_out,
            seed=seed,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            **descent,
        )


def train_on_rows(
    model: Model,
    loss: RowLoss,
    rows: Rows,
    held_out: Rows | None,
    *,
    batch_size: int,
    **descent: Any,
) -> tuple[Model, History]:
    """Minimise the weighted mean of `loss` over `rows` by minibatches, in float32."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    with jax.enable_x64(False):
        cumulative = None
        if rows.weights is not None:
            sums = np.cumsum(np.asarray(rows.weights), dtype=np.float64)
            cumulative = jnp.asarray(sums / sums[-1], jnp.float32)
        validate = None if held_out is None else lambda model: mean_loss(model, loss, held_out)
        minibatch = _MinibatchLoss(loss, batch_size)
        data = rows._replace(weights=None), cumulative
        return descend(cast(model, np.float32), minibatch, data, validate=validate, **descent)


def as_rows(x: ArrayLike, context: ArrayLike | None, weights: ArrayLike | None) -> Rows:
    """Check the shapes and values of the training data, and convert them."""
    x = np.asarray(x, np.float32)
    if x.ndim != 2 or x.size == 0:
        raise ValueError(f"expected training points of shape (n, dim) with n > 0, got {x.shape}")
    if not np.isfinite(x).all():
        raise ValueError(f"{(~np.isfinite(x).all(1)).sum()} training points are not finite")
    if context is not None:
        context = np.asarray(context, np.float32)
        if context.shape[:1] != x.shape[:1]:
            raise ValueError(f"expected {len(x)} rows of context, got shape {context.shape}")
    if weights is not None:
        weights = normalised_weights(weights, len(x)).astype(np.float32)
    return jax.tree.map(jnp.asarray, Rows(x, context, weights))  # pyright: ignore[reportArgumentType]


def split_rows(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows | None]:
    """Hold out a random share of the rows, but never all of them."""
    if not 0 <= share < 1:
        raise ValueError(f"validation_share must lie in [0, 1), got {share}")
    n = len(rows.x)
    held = min(math.ceil(share * n), n - 1)
    if held == 0:
        return rows, None
    order = np.random.default_rng(seed).permutation(n)
    return rows.take(order[held:]), rows.take(order[:held])


def mean_loss(model: Any, loss: RowLoss, rows: Rows) -> float:
    """The weighted mean loss, with the same noise at every call so that models compare."""
    starts = range(0, len(rows.x), VALIDATION_BATCH)
    batches = (rows.take(slice(start, start + VALIDATION_BATCH)) for start in starts)
    losses = [_row_losses(model, loss, jax.random.key(i), b) for i, b in enumerate(batches)]
    return float(np.average(np.concatenate(losses), weights=rows.weights))


@eqx.filter_jit
def _row_losses(model: Any, loss: RowLoss, key: Array, rows: Rows) -> Array:
    return loss(model, key, rows.x, rows.context)


class _MinibatchLoss(eqx.Module):
    loss: RowLoss
    size: int

    def __call__(self, model: Any, key: Array, data: tuple[Rows, Array | None]) -> Array:
        rows, cumulative = data
        pick_key, loss_key = jax.random.split(key)
        if cumulative is None:
            index = jax.random.randint(pick_key, (self.size,), 0, len(rows.x))
        else:
            u = jax.random.uniform(pick_key, (self.size,))
            index = jnp.searchsorted(cumulative, u, side="right")
        batch = rows.take(index)
        return self.loss(model, loss_key, batch.x, batch.context).mean()
