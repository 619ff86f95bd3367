"""The residual velocity network of the FM-ISQMC paper, and parts that other networks share."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class ResidualNetwork(eqx.Module):
    """A velocity field of residual blocks with layer norm, Mish and Fourier features of time.

    It starts as the zero field. No coordinate of the output exceeds `bound`, which a map needs
    for its signed weights to be exact; None lifts the limit.
    """

    first: "Linear"
    blocks: tuple["_Block", ...]
    last: "Linear"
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
        rng = generator(key)
        self.first = Linear(dim + context_dim + 2 * frequencies + 1, width, rng)
        self.blocks = tuple(_Block(width, rng) for _ in range(blocks))
        self.last = Linear(width, dim, None)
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
    inner: "Linear"
    outer: "Linear"

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.inner = Linear(width, width, rng)
        self.outer = Linear(width, width, rng)

    def __call__(self, h: Array) -> Array:
        return h + self.outer(mish(self.inner(layer_norm(h))))


class Linear(eqx.Module):
    """A float32 affine layer, which starts at zero if it has no `rng`.

    NumPy draws the weights: JAX would compile a generator for each shape, and would draw other
    numbers in 64-bit mode.
    """

    weight: Array
    bias: Array

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator | None) -> None:
        shape = (inputs + 1, outputs)
        start = (
            np.zeros(shape) if rng is None else rng.uniform(-1, 1, shape) / max(inputs, 1) ** 0.5
        )
        start = start.astype(np.float32)
        self.weight, self.bias = jax.device_put((start[:-1], start[-1]))

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


def generator(key: Array) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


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
