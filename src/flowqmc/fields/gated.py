"""Networks for conditional flows: encoders of the context, and a field that they gate."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowqmc.fields.networks import Linear, fourier_features, generator

_FREQUENCIES = 4
_BOUND = 30.0
_TERMS, _REACH = 4, 1.5
_FEW_DIMENSIONS = 5  # these have hidden units to spare, and further terms only overfit
_MOST_FOLDED = 5  # folding turns 2b products into b(b - 1)/2


class GatedNetwork(eqx.Module):
    """A bounded residual field in which the context shifts and gates every block.

    The context, if there is one, is a vector of `width` features. The field starts at zero.
    """

    first: Linear
    blocks: tuple["_GatedBlock", ...]
    last: Linear

    def __init__(
        self, dim: int, width: int, blocks: int, conditional: bool, rng: np.random.Generator
    ) -> None:
        self.first = Linear(dim + 2 * _FREQUENCIES + 1, width, rng)
        self.blocks = tuple(_GatedBlock(width, conditional, rng) for _ in range(blocks))
        self.last = Linear(width, dim * (_TERMS if dim > _FEW_DIMENSIONS else 1), None)

    def __call__(self, t: Array, x: Array, context: Array | None = None) -> Array:
        h = self.first(_inputs(t, x))
        if context is not None:
            h += context
        for block in self.blocks:
            h = block(h, context)
        return _velocity(self.last(h), x)

    def folded(self, context: np.ndarray | None) -> Any:
        """The same field under one context, in a form that is faster to evaluate.

        The residual stream is linear in the inputs and the blocks' activations, so its matrices
        can be multiplied out. Three blocks then need three large products instead of six.
        """
        if len(self.blocks) > _MOST_FOLDED:
            return self
        net = jax.tree.map(np.asarray, self)
        # The stream is `offset`, plus the inputs and each activation times its entry of `stream`.
        stream, offset = [net.first.weight], net.first.bias + (0 if context is None else context)
        layers = []
        for block in net.blocks:
            shift, gate = block.modulation(context, np.tanh)
            layers.append(([m @ block.inner.weight for m in stream], block.inner(offset) + shift))
            stream.append(np.reshape(gate, (-1, 1)).astype(np.float32) * block.outer.weight)
            offset = offset + block.outer.bias
        return _FoldedNetwork([*layers, ([m @ net.last.weight for m in stream], net.last(offset))])


class _FoldedNetwork(eqx.Module):
    """Each layer has a bias, and a matrix for the inputs and for each layer before it."""

    layers: list[tuple[list[Array], Array]]

    def __call__(self, t: Array, x: Array, context: Array | None = None) -> Array:
        sources = [_inputs(t, x)]

        def combine(matrices: list[Array], bias: Array) -> Array:
            return sum((s @ m for s, m in zip(sources, matrices, strict=True)), bias)

        for layer in self.layers[:-1]:
            sources.append(jax.nn.silu(combine(*layer)))
        return _velocity(combine(*self.layers[-1]), x)


def _inputs(t: Array, x: Array) -> Array:
    return jnp.concatenate([x, fourier_features(t, _FREQUENCIES)])


def _velocity(outputs: Array, x: Array) -> Array:
    """Each coordinate's velocity is a polynomial in that coordinate, softly clipped.

    The network gives the coefficients, so it need not spend hidden units on each coordinate's
    scale, skew and tails.
    """
    velocity, *coefficients = jnp.split(outputs, len(outputs) // len(x))[::-1]
    for coefficient in coefficients:
        velocity = coefficient + velocity * _REACH * jnp.tanh(x / _REACH)
    return _BOUND * jnp.tanh(velocity / _BOUND)


class _GatedBlock(eqx.Module):
    inner: Linear
    outer: Linear
    shift: Linear | None
    gate: Linear | None

    def __init__(self, width: int, conditional: bool, rng: np.random.Generator) -> None:
        self.inner, self.outer = Linear(width, width, rng), Linear(width, width, rng)
        self.shift, self.gate = (Linear(width, width, rng) if conditional else None for _ in "ab")

    def __call__(self, h: Array, context: Array | None) -> Array:
        shift, gate = self.modulation(context)
        return h + self.outer(jax.nn.silu(self.inner(h) + shift) * gate)

    def modulation(self, context: Any, tanh: Any = jnp.tanh) -> tuple[Any, Any]:
        """What the context adds to the hidden units, and a factor on them between 0 and 2."""
        if context is None or self.shift is None or self.gate is None:
            return 0.0, 1.0
        return self.shift(context), 1 + tanh(self.gate(context) / 2)


class Encoder(eqx.Module):
    """Residual gated linear units, whose products suit ratios and variances."""

    first: Linear
    blocks: tuple[tuple[Linear, ...], ...]

    def __init__(self, inputs: int, width: int, blocks: int, rng: np.random.Generator) -> None:
        self.first = Linear(inputs, width, rng)
        self.blocks = tuple(
            tuple(Linear(width, width, rng) for _ in range(3)) for _ in range(blocks)
        )

    def __call__(self, x: Array) -> Array:
        h = self.first(x)
        for value, gate, outer in self.blocks:
            h += outer(jax.nn.silu(value(h)) * jnp.tanh(gate(h)))
        return h


class ProjectionEmbedding(eqx.Module):
    """An embedding for long data: a fixed projection, then a network that is trained.

    The projection is onto the leading principal directions of `examples`. Noise-free signals,
    where the simulator can give them, make the best examples.

    Args:
        examples: an array with one datum per row.
        components: the number of directions kept.
        width: the size of the output and of the hidden layers.
    """

    basis: Array
    encoder: Encoder

    def __init__(
        self,
        examples: ArrayLike,
        *,
        key: Array,
        components: int = 48,
        width: int = 64,
        blocks: int = 2,
    ) -> None:
        from scipy.sparse.linalg import svds

        rows = np.asarray(examples, np.float32)
        if rows.ndim < 2 or not 0 < components < min(len(rows), rows[0].size):
            raise ValueError(
                "components must be positive, and below both the number of examples and their "
                f"length; got {components} for examples of shape {rows.shape}"
            )
        rng = generator(key)
        directions: Any = svds(rows.reshape(len(rows), -1), components, rng=rng)[2]
        self.basis = jnp.asarray(np.transpose(directions), jnp.float32)
        self.encoder = Encoder(components, width, blocks, rng)

    def __call__(self, x: Array) -> Array:
        return self.encoder(x.ravel() @ jax.lax.stop_gradient(self.basis))
