"""Signed determinants of many small matrices.

They are laid out as (dim, dim, n). With the batch last, elimination runs across SIMD lanes,
several times faster than one LAPACK call per matrix. The Jacobian of an ODE step is the identity
plus a small term, so it needs no pivoting.
"""

import jax
import jax.numpy as jnp

# Past this size the unrolled elimination takes longer to compile than LAPACK takes to run.
_LARGEST_UNROLLED = 12


def step_determinants(jacobians: jax.Array) -> jax.Array:
    """The determinants (n,) of the Jacobians (dim, dim, n) of one ODE step."""
    if len(jacobians) > _LARGEST_UNROLLED:
        # On the CPU, batched LAPACK calls from several threads can deadlock.
        together = None if jax.default_backend() == "cpu" else jacobians.shape[-1]
        matrices = jnp.moveaxis(jacobians, -1, 0)
        sign, log_size = jax.lax.map(jnp.linalg.slogdet, matrices, batch_size=together)
        return sign * jnp.exp(log_size)
    return _eliminate(jacobians)


@jax.custom_jvp
def _eliminate(matrices: jax.Array) -> jax.Array:
    determinants = matrices[0, 0]
    while len(matrices) > 1:
        matrices = matrices[1:, 1:] - matrices[1:, :1] / matrices[:1, :1] * matrices[:1, 1:]
        determinants *= matrices[0, 0]
    return determinants


@_eliminate.defjvp
def _jacobis_formula(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Three times faster, to run and to compile, than differentiating the elimination."""
    (matrices,), (change,) = primals, tangents

    def gauss_jordan(k: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        a, determinants = state
        is_k = (jnp.arange(len(a)) == k)[:, None]
        row = jnp.where(is_k, 1, a[k]) / a[k, k]
        others = jnp.where(is_k, 0, a) - a[:, k][:, None] * row
        return jnp.where(is_k[:, None], row, others), determinants * a[k, k]

    start = matrices, jnp.ones_like(matrices[0, 0])
    inverses, determinants = jax.lax.fori_loop(0, len(matrices), gauss_jordan, start)
    return determinants, (determinants * inverses.swapaxes(0, 1) * change).sum(axis=(0, 1))
