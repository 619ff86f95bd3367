"""The residual velocity network of the FM-ISQMC paper, and parts that other networks share."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class ResidualNetwork(eqx.Module):
    """A velocity field of residual blocks with layer norm, Mish and Fourier features of time.

    It starts as the zero field. No coordinate of the output exceeds `bound`, which a map needs
    for its signed weights to be exact; None lifts the limit.
    """

    first: eqx.nn.Linear
    blocks: tuple["_Block", ...]
    last: eqx.nn.Linear
    frequencies: int = eqx.field(static=True)
    bound: float | None = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        *,
        key: Array,
        width: int = 128,
        blocks: int = 4,
        context_dim: int = 0,
        frequencies: int = 4,
        bound: float | None = 20.0,
    ) -> None:
        if min(dim, width) < 1 or min(blocks, context_dim, frequencies) < 0:
            raise ValueError(
                "dim and width must be positive, and blocks, context_dim and frequencies not "
                f"negative; got {dim}, {width}, {blocks}, {context_dim} and {frequencies}"
            )
        first_key, *block_keys = jax.random.split(key, blocks + 1)
        self.first = linear(dim + context_dim + 2 * frequencies + 1, width, first_key)
        self.blocks = tuple(_Block(width, block_key) for block_key in block_keys)
        self.last = zero_linear(width, dim)
        self.frequencies = frequencies
        self.bound = bound

    def __call__(self, t: Array | float, x: Array, context: Array | None = None) -> Array:
        inputs = [x, fourier_features(jnp.asarray(t, x.dtype), self.frequencies)]
        h = self.first(jnp.concatenate(inputs if context is None else [*inputs, context]))
        for block in self.blocks:
            h = block(h)
        velocity = self.last(mish(h))
        return velocity if self.bound is None else self.bound * jnp.tanh(velocity / self.bound)


class _Block(eqx.Module):
    inner: eqx.nn.Linear
    outer: eqx.nn.Linear

    def __init__(self, width: int, key: Array) -> None:
        inner_key, outer_key = jax.random.split(key)
        self.inner = linear(width, width, inner_key)
        self.outer = linear(width, width, outer_key)

    def __call__(self, h: Array) -> Array:
        return h + self.outer(mish(self.inner(layer_norm(h))))


def linear(inputs: int, outputs: int, key: Array) -> eqx.nn.Linear:
    """A float32 linear layer, with the same weights whatever JAX's precision mode."""
    with jax.enable_x64(False):
        return eqx.nn.Linear(inputs, outputs, key=key)


def zero_linear(inputs: int, outputs: int) -> eqx.nn.Linear:
    """A linear layer that starts at zero."""
    return jax.tree.map(jnp.zeros_like, linear(inputs, outputs, jax.random.key(0)))


def fourier_features(t: Array, frequencies: int) -> Array:
    """2t - 1, then the sines and cosines of πt, 2πt, 3πt and so on."""
    angles = jnp.pi * t * jnp.arange(1, frequencies + 1, dtype=t.dtype)
    return jnp.concatenate([2 * t[None] - 1, jnp.sin(angles), jnp.cos(angles)])


def layer_norm(h: Array) -> Array:
    """Layer norm without gain or offset, which the linear layer after it supplies."""
    centred = h - h.mean()
    return centred * jax.lax.rsqrt(jnp.mean(centred**2) + 1e-5)


def mish(x: Array) -> Array:
    """x tanh(softplus x), with one exponential in place of three transcendental functions."""
    e = jnp.exp(jnp.minimum(x, 15))
    n = e * (e + 2)
    return x * n / (n + 2)
