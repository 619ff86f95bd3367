"""A flow on the few directions in which a whitened density is not Gaussian."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from flowqmc.execution.chunks import chunk_size, in_chunks
from flowqmc.execution.compiling import fast_options
from flowqmc.fields.discrete import DiscreteMap

_BLOCKS_PER_CALL = 4


class LatentFlow(eqx.Module):
    """z = offset + matrix (steps(y[:active]), y[active:]).

    The `matrix` starts as a rotation that brings the non-Gaussian directions to the front, where
    point sets are at their best.
    """

    steps: DiscreteMap
    matrix: jax.Array
    offset: jax.Array
    active: int = eqx.field(static=True)

    def __call__(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The images of a batch, and the determinants (steps, n) of the ODE steps alone."""
        moved, determinants = self.steps.forward_with_determinants(y[:, : self.active])
        return self.offset + y.at[:, : self.active].set(moved) @ self.matrix.T, determinants

    def forward(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Images, log |Jacobian| and its sign, in float64.

        The sign leaves out that of the fixed matrix, so it is negative only in a fold.
        """
        z, determinant = in_chunks(
            partial(_compiled_forward(), self), y, _BLOCKS_PER_CALL * self._block
        )
        with np.errstate(divide="ignore"):
            log_size = np.log(np.abs(determinant))
        return (
            z,
            log_size + np.linalg.slogdet(np.asarray(self.matrix, float))[1],
            np.sign(determinant),
        )

    def inverse(self, z: np.ndarray) -> np.ndarray:
        """The preimages of `z`, for diagnostics."""
        y = np.linalg.solve(np.asarray(self.matrix, float), (z - np.asarray(self.offset)).T).T
        moved = y[:, : self.active]
        moved[:] = in_chunks(partial(_inverse, self.steps), moved, self._block)
        return y

    @property
    def seconds(self) -> float:
        """The modelled cost of one point."""
        return (len(self.steps.times) - 1) * (1e-7 + 4e-9 * self.active**2)

    @property
    def _block(self) -> int:
        """The batch whose hidden units and Jacobians stay in the cache."""
        return chunk_size(16 * self.active**2)


def _forward(flow: LatentFlow, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Several blocks in one call, because a call of its own would cost as much as a block."""
    with jax.default_matmul_precision("highest"):
        z, determinants = jax.lax.map(flow, y.reshape(_BLOCKS_PER_CALL, -1, y.shape[1]))
    return z.reshape(y.shape), determinants.prod(axis=1).ravel()


@cache
def _compiled_forward() -> Callable[..., tuple[jax.Array, jax.Array]]:
    options: dict[str, Any] = {"compiler_options": fast_options()}  # Equinox hands it to JAX
    return eqx.filter_jit(_forward, **options)


@eqx.filter_jit
def _inverse(steps: DiscreteMap, x: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return steps.inverse(jnp.asarray(x))
