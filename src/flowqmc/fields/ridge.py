"""The small bounded network that integration uses by default."""

import equinox as eqx
import jax
import jax.numpy as jnp

_TIME_FEATURES = 4


class RidgeNetwork(eqx.Module):
    """A sum of tanh ridges whose slopes, offsets and heights vary with time.

    The field and all its derivatives are bounded, and it starts at zero. With a single hidden
    layer, the Jacobians of a whole batch are one matrix product; depth comes from the ODE steps.
    """

    inward: jax.Array
    outward: jax.Array
    slopes: jax.Array
    offsets: jax.Array
    heights: jax.Array
    drift: jax.Array

    def __init__(self, dim: int, *, key: jax.Array, width: int = 64) -> None:
        inward_key, offset_key = jax.random.split(key)
        constant = jnp.zeros((_TIME_FEATURES, width), jnp.float32).at[0].set(1.0)
        self.inward = jax.random.normal(inward_key, (width, dim), jnp.float32) * dim**-0.5
        self.outward = jnp.zeros((dim, width), jnp.float32)
        self.slopes = constant
        self.offsets = constant * jax.random.normal(offset_key, (width,), jnp.float32)
        self.heights = constant
        self.drift = jnp.zeros((_TIME_FEATURES, dim), jnp.float32)

    def __call__(self, t: jax.Array, x: jax.Array, context: jax.Array | None = None) -> jax.Array:
        slope, offset, height, drift = self._at(t)
        return self.outward @ (height * jnp.tanh(slope * (self.inward @ x) + offset)) + drift

    def with_jacobians(self, t: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Velocities (n, dim) and their Jacobians (dim, dim, n) at a batch of points."""
        slope, offset, height, drift = self._at(t)
        inward, outward = slope[:, None] * self.inward, self.outward * height
        hidden = jnp.tanh(inward @ x.T + offset[:, None])
        couplings = outward[:, None, :] * inward.T
        return (outward @ hidden).T + drift, couplings @ (1 - hidden**2)

    def _at(self, t: jax.Array) -> tuple[jax.Array, ...]:
        features = jnp.cos(jnp.pi * t * jnp.arange(_TIME_FEATURES, dtype=self.slopes.dtype))
        return tuple(features @ p for p in (self.slopes, self.offsets, self.heights, self.drift))
