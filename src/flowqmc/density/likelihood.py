"""Maximum-likelihood training of a continuous flow, the method that flow matching replaces."""

from functools import partial
from typing import Any

import jax
from jax import Array

from flowqmc.fields.continuous import step_to_noise

_STEPS = 5
_LARGEST_EXACT = 4


def likelihood_loss(field: Any, key: Array, x: Array, context: Any) -> Array:
    """Minus the log density of each row, per coordinate and up to a constant.

    Beyond a few dimensions the divergence comes from one Hutchinson probe.
    """
    n, dim = x.shape
    probes = None if dim <= _LARGEST_EXACT else jax.random.rademacher(key, (n, 1, dim), x.dtype)
    z, log_volume = jax.vmap(partial(step_to_noise, field, steps=_STEPS))(x, context, probes)
    return ((z**2).sum(axis=1) / 2 - log_volume) / dim
