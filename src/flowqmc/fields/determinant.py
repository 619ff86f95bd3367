"""Signed determinants of many small matrices."""

import jax
import jax.numpy as jnp

# Past this size the unrolled elimination takes longer to compile than LAPACK takes to run.
_LARGEST_UNROLLED = 12


def step_determinants(jacobians: jax.Array) -> jax.Array:
    """Determinants of the Jacobians of one ODE step, laid out as (dim, dim, n).

    Keeping the batch last lets the elimination run across SIMD lanes, several times faster than
    one LAPACK call per matrix. Such a Jacobian is the identity plus a small term, so it needs no
    pivoting.
    """
    if len(jacobians) > _LARGEST_UNROLLED:
        sign, log_size = jnp.linalg.slogdet(jnp.moveaxis(jacobians, -1, 0))
        return sign * jnp.exp(log_size)
    determinants = jacobians[0, 0]
    while len(jacobians) > 1:
        multipliers = jacobians[1:, :1] / jacobians[:1, :1]
        jacobians = jacobians[1:, 1:] - multipliers * jacobians[:1, 1:]
        determinants *= jacobians[0, 0]
    return determinants
