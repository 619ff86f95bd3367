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
        self.last = Linear(width, dim, None)

    def __call__(self, t: Array, x: Array, context: Array | None = None) -> Array:
        h = self.first(jnp.concatenate([x, fourier_features(t, _FREQUENCIES)]))
        if context is not None:
            h += context
        for block in self.blocks:
            h = block(h, context)
        return _BOUND * jnp.tanh(self.last(h) / _BOUND)


class _GatedBlock(eqx.Module):
    inner: Linear
    outer: Linear
    shift: Linear | None
    gate: Linear | None

    def __init__(self, width: int, conditional: bool, rng: np.random.Generator) -> None:
        self.inner, self.outer = Linear(width, width, rng), Linear(width, width, rng)
        self.shift, self.gate = (Linear(width, width, rng) if conditional else None for _ in "ab")

    def __call__(self, h: Array, context: Array | None) -> Array:
        if context is None or self.shift is None or self.gate is None:
            return h + self.outer(jax.nn.silu(self.inner(h)))
        hidden = jax.nn.silu(self.inner(h) + self.shift(context))
        return h + self.outer(hidden * 2 * jax.nn.sigmoid(self.gate(context)))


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
