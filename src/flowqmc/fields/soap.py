"""SOAP: Adam in the eigenbasis of each weight matrix's gradient covariance.

From Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024). A step costs more
than Adam's, but a network that must resolve narrow features needs far fewer of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

_MOMENTUM = 0.95
_MEMORY = 0.99
_REFRESH_EVERY = 40
_LARGEST_ROTATED = 512


class _Side(NamedTuple):
    """The gradient's covariance along one axis of a matrix, and its approximate eigenvectors."""

    covariance: Array
    basis: Array


class _Moments(NamedTuple):
    first: Array
    second: Array  # in the rotated basis
    sides: dict[int, _Side]  # by axis


def _init(params: Any) -> Any:
    def start(stack: Array) -> _Moments:
        sides = {}
        for axis in (-2, -1) if stack.ndim > 2 else ():
            if 1 < (n := stack.shape[axis]) <= _LARGEST_ROTATED:
                identity = jnp.broadcast_to(
                    jnp.eye(n, dtype=stack.dtype), (*stack.shape[:-2], n, n)
                )
                sides[axis] = _Side(jnp.zeros_like(identity), identity)
        return _Moments(jnp.zeros_like(stack), jnp.zeros_like(stack), sides)

    return jnp.int32(0), {shape: start(stack) for shape, stack in _stack(params).items()}


def _update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
    count, directions, moments = state[0] + 1, {}, {}
    for shape, grads in _stack(updates).items():
        stack, moments[shape] = _adam_step(grads, state[1][shape], count)
        directions[shape] = iter(stack)
    due = (count % _REFRESH_EVERY == 0) | ((count < _REFRESH_EVERY) & (count % 8 == 2))
    moments = jax.lax.cond(
        due, lambda old: {shape: _refresh(m) for shape, m in old.items()}, lambda old: old, moments
    )
    return jax.tree.map(lambda grad: next(directions[grad.shape]), updates), (count, moments)


def _stack(tree: Any) -> dict[tuple[int, ...], Array]:
    """The leaves stacked by shape, so that layers of one shape share their compiled code."""
    leaves = jax.tree.leaves(tree)
    shapes = {leaf.shape for leaf in leaves}
    return {s: jnp.stack([leaf for leaf in leaves if leaf.shape == s]) for s in sorted(shapes)}


def _adam_step(grad: Array, moments: _Moments, count: Array) -> tuple[Array, _Moments]:
    first = _MOMENTUM * moments.first + (1 - _MOMENTUM) * grad
    second = _MEMORY * moments.second + (1 - _MEMORY) * _rotate(grad, moments.sides) ** 2
    size = jnp.sqrt(second / (1 - _MEMORY**count)) + 1e-8
    # The clip covers the steps just after a refresh, when `second` describes the old basis.
    scaled = jnp.clip(_rotate(first, moments.sides) / (1 - _MOMENTUM**count) / size, -1, 1)
    sides = {}
    for axis, side in moments.sides.items():
        product = grad @ grad.mT if axis == -2 else grad.mT @ grad
        sides[axis] = side._replace(covariance=_MEMORY * side.covariance + product)
    return _rotate(scaled, moments.sides, back=True), _Moments(first, second, sides)


def _rotate(matrix: Array, sides: dict[int, _Side], back: bool = False) -> Array:
    for axis, side in sides.items():
        basis = side.basis.mT if back else side.basis
        matrix = basis.mT @ matrix if axis == -2 else matrix @ basis
    return matrix


def _refresh(moments: _Moments) -> _Moments:
    """One step of orthogonal iteration on each basis, largest eigenvalue first."""
    second, sides = moments.second, {}
    for axis, (covariance, basis) in moments.sides.items():
        image = covariance @ basis
        order = jnp.argsort(-jnp.sum(basis * image, axis=-2), axis=-1)
        second = jnp.take_along_axis(second, jnp.expand_dims(order, -3 - axis), axis)
        basis = _orthonormal(jnp.take_along_axis(image, order[..., None, :], -1))
        sides[axis] = _Side(covariance, basis)
    return _Moments(moments.first, second, sides)


def _orthonormal(matrices: Array) -> Array:
    """One matrix at a time: batched LAPACK calls that run together can deadlock XLA's threads."""
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    return jax.lax.map(lambda matrix: jnp.linalg.qr(matrix)[0], flat).reshape(matrices.shape)


SOAP = optax.chain(optax.clip_by_global_norm(10.0), optax.GradientTransformation(_init, _update))
