"""Giving one component a flow: find the directions, match the flow, then tune its steps."""

from collections.abc import Callable
from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from flowqmc.execution.compiling import jit
from flowqmc.fields.descent import Callback, descend
from flowqmc.fields.discrete import DiscreteMap
from flowqmc.fields.networks import ResidualNetwork
from flowqmc.fields.ridge import RidgeNetwork
from flowqmc.fields.training import train_field
from flowqmc.fitting.flow_plan import SCORE_POINTS, TUNING_BATCH
from flowqmc.fitting.flow_targets import Part
from flowqmc.fitting.method import Method
from flowqmc.maps.draws import Draws
from flowqmc.maps.latent_flow import LatentFlow
from flowqmc.maps.triangular import standard_log_prob
from flowqmc.weights import systematic_resample

ALWAYS_DENSE = 3  # up to this dimension, no subspace is looked for

_MOST_ACTIVE = 12
_TRAINING_ROWS = 2**15
_SPEED_LIMIT = 30.0
_SMALLEST_DETERMINANT = 0.1


class _Bounded(eqx.Module):
    """A field with its speed limited. Only a bounded field is sure to give a map of degree one."""

    field: Any

    def __call__(self, t: jax.Array, x: jax.Array, context: jax.Array | None = None) -> jax.Array:
        return _SPEED_LIMIT * jnp.tanh(self.field(t, x, context) / _SPEED_LIMIT)


def matched_flow(
    draws: Draws, part: Callable[[], Part], method: Method, seed: int, callback: Callback
) -> LatentFlow:
    """A flow from the base to `draws`, in the component's coordinates, by flow matching."""
    dim = draws.points.shape[1]
    rotation, active = np.eye(dim), dim
    if method.subspace and dim > ALWAYS_DENSE:
        rotation, active = _non_gaussian_directions(draws, part())
    rows = systematic_resample(draws.weights, _TRAINING_ROWS)
    field, _ = train_field(
        _new_field(method, active, seed),
        draws.points[rows] @ rotation[:, :active],
        seed=seed,
        path=method.path,
        time_power=method.time_power,
        # Tuning aims at a normal base, which widening then turns into any other.
        base="normal" if method.tuning_steps else method.base or "normal",
        steps=method.training_steps,
        learning_rate=2e-2 if method.network == "ridge" else 2e-3,
        callback=callback,
    )
    steps = DiscreteMap.uniform(field, method.steps, method.stepper)
    return LatentFlow(
        steps, jnp.asarray(rotation, jnp.float32), jnp.zeros(dim, jnp.float32), active
    )


def tuned_flow(
    flow: LatentFlow, part: Part, steps: int, seed: int, callback: Callback
) -> LatentFlow:
    """Make the weights of the discrete map itself as even as possible."""
    rate = 2e-3
    if isinstance(flow.steps.field, RidgeNetwork):
        flow, rate = eqx.tree_at(lambda f: f.steps, flow, flow.steps.untie()), 1e-2
    with jax.enable_x64(True):
        return descend(
            flow, _tuning_loss, part, seed=seed, steps=steps, learning_rate=rate, callback=callback
        )[0]


def _tuning_loss(flow: LatentFlow, key: jax.Array, part: Part) -> jax.Array:
    """A loss with the gradient of E[w - 1 - log w], for weights w whose mean is known to be 1.

    Under the base itself that is the reverse KL divergence, with a control variate that leaves no
    noise once the flow is perfect. Unlike the variance of log w, it cannot gain by collapsing. The
    points are spread wider than the base, because the error of an integral comes from the tails.
    They are independent: on quasi-random points the network would learn the blind spots.
    """
    dim = len(flow.offset)
    spread = np.where(np.arange(dim) < flow.active, 1 + min(1.25 / flow.active**0.5, 0.6), 1)
    y = jax.random.normal(key, (TUNING_BATCH, dim), jnp.float32) * spread.astype(np.float32)
    z, determinants = flow(y)
    # The density is linearised, so that one point with a NaN gradient does not spoil the batch.
    fixed = jax.lax.stop_gradient(z)
    log_density, pull_back = jax.vjp(part, fixed)
    scores = pull_back(jnp.ones_like(log_density))[0]
    usable = jnp.isfinite(log_density) & jnp.isfinite(scores).all(axis=1)
    scores = jnp.where(usable[:, None], scores, 0)
    scores *= jnp.minimum(1, 100 / jnp.linalg.norm(scores, axis=1, keepdims=True))

    # Below the smallest determinant the log continues as a line, so that folds are pushed out.
    kept = jnp.maximum(determinants, _SMALLEST_DETERMINANT)
    folding = (kept - determinants).sum(axis=0) / _SMALLEST_DETERMINANT
    log_jacobian = jnp.log(kept).sum(axis=0) - folding + jnp.linalg.slogdet(flow.matrix)[1]
    log_weights = jnp.where(usable, log_density + log_jacobian - standard_log_prob(y), 0)
    log_weights = jax.lax.stop_gradient(log_weights).astype(jnp.float32)
    # The mass that the part was divided by is an estimate, and if it is poor it is too low.
    unspread = jax.nn.log_softmax(standard_log_prob(y) - standard_log_prob(y / spread))
    log_mean = jax.nn.logsumexp(jnp.where(usable, unspread + log_weights, -jnp.inf))
    log_weights -= jnp.maximum(log_mean, -0.02).astype(jnp.float32)
    pull = usable * jnp.expm1(jnp.minimum(log_weights, 1.4))
    return jnp.mean(pull * ((scores * (z - fixed)).sum(axis=1) + log_jacobian) + folding)


def _non_gaussian_directions(draws: Draws, part: Part) -> tuple[np.ndarray, int]:
    """The eigenvectors of E[(∇log π + z)(∇log π + z)ᵀ], largest first, and how many matter."""
    z = draws.points[systematic_resample(draws.weights, SCORE_POINTS)]
    with jax.enable_x64(True):
        residuals = np.nan_to_num(np.asarray(_scores(part, z)) + z, posinf=0, neginf=0)
    values, vectors = np.linalg.eigh(residuals.T @ residuals)
    active = np.clip(np.sum(values > 0.01 * values[-1]), 2, _MOST_ACTIVE)
    return vectors[:, ::-1], int(active)


@eqx.filter_jit
def _scores(part: Part, z: Any) -> jax.Array:
    return jax.grad(lambda z: part(z).sum())(z)


def _new_field(method: Method, dim: int, seed: int) -> Any:
    with jax.enable_x64(False):
        if method.network == "ridge":
            return _new_ridges(dim)(seed)
        key = jax.random.key(seed)
        if method.network == "residual":
            return _Bounded(ResidualNetwork(dim, key=key, width=64, blocks=2))
        return _Bounded(method.network(dim, key))


@cache
def _new_ridges(dim: int) -> Callable[[int], RidgeNetwork]:
    """One quickly compiled program, in place of one for each operation."""
    width = 32 if dim <= ALWAYS_DENSE else 64
    return jit(
        lambda seed: RidgeNetwork(dim, key=jax.random.key(seed), width=width), rarely_run=True
    )
