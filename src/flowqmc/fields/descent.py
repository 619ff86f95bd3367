"""Stochastic gradient descent on any loss, compiled once and run in chunks of steps."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Model = TypeVar("Model")
Loss = Callable[[Any, Array, Any], Array]
"""loss(model, key, data) -> scalar. A module-level function or an Equinox module compiles once;
a fresh closure compiles at every call."""
Callback = Callable[[int, float], bool | None]
"""Called between chunks with the steps done and the latest loss. Returning True stops."""

ADAM = optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam(b2=0.99))
_WARMUP_SHARE = 0.03


@dataclasses.dataclass(frozen=True)
class History:
    """The losses after each chunk of steps. The last two fields are of the model returned."""

    steps: np.ndarray
    loss: np.ndarray
    validation_loss: np.ndarray | None
    best_step: int
    best_validation_loss: float


class _State(NamedTuple):
    weights: Any
    average: Any
    moments: Any


class _Rates(NamedTuple):
    """Traced, so that changing one of them compiles nothing."""

    steps: Array
    learning_rate: Array
    weight_decay: Array
    ema: Array


def descend(
    model: Model,
    loss: Loss,
    data: Any,
    *,
    seed: int,
    steps: int,
    learning_rate: float,
    weight_decay: float = 0.0,
    ema: float = 0.0,
    optimizer: optax.GradientTransformation = ADAM,
    trainable: Any = eqx.is_inexact_array,
    validate: Callable[[Model], float] | None = None,
    patience: int | None = None,
    chunk: int = 100,
    callback: Callback | None = None,
) -> tuple[Model, History]:
    """Minimise `loss(model, key, data)`, with a fresh key at each step.

    The learning rate warms up, then falls to zero along a cosine. A step whose gradient is not
    finite counts as a zero gradient. The precision is the caller's.

    Args:
        weight_decay: decoupled decay of matrices, per unit of learning rate.
        ema: decay of a moving average of the weights, which is what is validated and returned.
        optimizer: turns gradients into directions of ascent, without a learning rate.
        trainable: an Equinox filter that selects the leaves to change.
        validate: scores the model after each chunk. The lowest-scoring model is returned.
        patience: stop after this many chunks without a better score.
        chunk: the number of steps between validations and callbacks.
    """
    if steps < 0 or chunk < 1:
        raise ValueError(f"need steps >= 0 and chunk >= 1, got {steps} and {chunk}")
    if not learning_rate > 0:
        raise ValueError(f"learning_rate must be positive, got {learning_rate}")
    if not 0 <= ema < 1:
        raise ValueError(f"ema must lie in [0, 1), got {ema}")
    weights, frozen = eqx.partition(model, trainable)
    state = _start(optimizer, weights)
    rates = _Rates(*(jnp.float32(r) for r in (steps, learning_rate, weight_decay, ema)))
    key = jax.random.key(seed)

    ends, losses, scores = [], [], []
    best, best_step = model, 0
    best_score = validate(model) if validate else math.inf
    for start in range(0, steps, chunk):
        end = min(start + chunk, steps)
        span = jnp.int32(start), jnp.int32(end)
        state, mean_loss = _run_chunk(loss, optimizer, state, frozen, data, key, rates, span)
        ends.append(end)
        losses.append(float(mean_loss))
        model = eqx.combine(state.average, frozen)
        if validate:
            scores.append(validate(model))
        if not validate or scores[-1] < best_score:
            best, best_step, best_score = model, end, scores[-1] if validate else math.inf
        stalled = patience is not None and end - best_step >= patience * chunk
        if (callback and callback(end, losses[-1])) or stalled:
            break
    validation_loss = np.array(scores) if validate else None
    history = History(np.array(ends, int), np.array(losses), validation_loss, best_step, best_score)
    return best, history


@eqx.filter_jit
def _start(optimizer: optax.GradientTransformation, weights: Any) -> _State:
    # Weakly typed leaves would change type in the first step and compile a second time.
    weights = jax.tree.map(lambda w: w.astype(w.dtype), weights)
    return _State(weights, weights, optimizer.init(weights))


@eqx.filter_jit
def _run_chunk(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    state: _State,
    frozen: Any,
    data: Any,
    key: Array,
    rates: _Rates,
    span: tuple[Array, Array],
) -> tuple[_State, Array]:
    def objective(weights: Any, key: Array) -> Array:
        return loss(eqx.combine(weights, frozen), key, data)

    def step(i: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, total = carry
        value, grads = jax.value_and_grad(objective)(state.weights, jax.random.fold_in(key, i))
        finite = jnp.isfinite(optax.tree.norm(grads))
        grads = jax.tree.map(lambda g: jnp.where(finite, g, 0), grads)
        ascent, moments = optimizer.update(grads, state.moments, state.weights)

        done = i.astype(jnp.float32)
        rate = rates.learning_rate * _schedule(done, rates.steps)
        # The average forgets its start quickly, or short runs would return the initial weights.
        keep = jnp.minimum(rates.ema, done / (done + 9))

        def move(w: Array, up: Array) -> Array:
            # Sparing entries without a gradient keeps those behind `stop_gradient` as they are.
            return w - rate * (up + rates.weight_decay * w * (up != 0) if w.ndim > 1 else up)

        weights = jax.tree.map(move, state.weights, ascent)
        average = jax.tree.map(lambda a, w: w + keep * (a - w), state.average, weights)
        return _State(weights, average, moments), total + value.astype(jnp.float32)

    state, total = jax.lax.fori_loop(*span, step, (state, jnp.float32(0)))
    return state, total / (span[1] - span[0])


def _schedule(done: Array, steps: Array) -> Array:
    warmup = jnp.minimum(1, (done + 1) / (_WARMUP_SHARE * steps + 1))
    return warmup * (1 + jnp.cos(jnp.pi * done / steps)) / 2
