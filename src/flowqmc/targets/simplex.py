"""The map from R^k onto a simplex."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions.transforms import StickBreakingTransform


class StickBreaking(StickBreakingTransform):
    """NumPyro's map, computed in logs.

    Its own rounds the end of the stick to about 1e-16, below which a sparse Dirichlet has mass.
    """

    def __call__(self, x: Any) -> Any:
        return jnp.maximum(jnp.exp(_log_pieces(x)), jnp.finfo(x.dtype).tiny)

    def _inverse(self, y: Any) -> Any:
        rests = jnp.cumsum(y[..., :0:-1], axis=-1)[..., ::-1].clip(jnp.finfo(y.dtype).tiny)
        return jnp.log(y[..., :-1] / rests) + _log_counts(rests)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return _log_pieces(x).sum(axis=-1)


def _log_pieces(x: jax.Array) -> jax.Array:
    x, none = x - _log_counts(x), jnp.zeros((*x.shape[:-1], 1), x.dtype)
    rests = jnp.concatenate([none, jnp.cumsum(jax.nn.log_sigmoid(-x), axis=-1)], axis=-1)
    return rests + jnp.concatenate([jax.nn.log_sigmoid(x), none], axis=-1)


def _log_counts(x: jax.Array) -> jax.Array:
    """The shift that sends the origin to equal pieces."""
    return jnp.log(jnp.arange(x.shape[-1], 0, -1))
