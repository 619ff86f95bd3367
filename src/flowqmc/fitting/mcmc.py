"""NumPyro's NUTS, for densities too curved for importance sampling to find its own way in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flowqmc.maps.draws import Draws
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import Density

_WARM_UP = 600
_MOST_DRAWS = 20_000
_BLOCK = 50
_TREE_DEPTH = 8
_MODELLED_SECONDS = 15.0
_MOST_GRADIENTS = 3e6


def nuts_draws(density: Density, start: np.ndarray, frame: Triangular, seed: int) -> Draws | None:
    """One chain from `start`, as long as a modelled time and the budget allow.

    The draws only train a map, so they need not have converged for the estimate to be right.
    """
    from numpyro.infer.hmc import hmc

    model, budget = density.model, density.budget

    def potential(y: jax.Array) -> jax.Array:
        return -model.log_density(jnp.matmul(frame.frame, y) + start, density.cuts, model.constants)

    begin, step = hmc(potential, algo="NUTS")

    @jax.jit
    def block(state: Any) -> tuple[Any, Any]:
        def advance(state: Any, _: None) -> tuple[Any, Any]:
            state = step(state)
            return state, (state.z, -state.potential_energy, state.num_steps)

        return jax.lax.scan(advance, state, length=_BLOCK)

    blocks = []
    last = budget.evaluations + min(_MODELLED_SECONDS / (3 * density.seconds), _MOST_GRADIENTS)
    with jax.enable_x64(True), budget.phase(0.5):
        state = begin(
            jnp.zeros(density.dim),
            _WARM_UP,
            dense_mass=density.dim <= 20,
            target_accept_prob=0.9,
            max_tree_depth=_TREE_DEPTH,
            rng_key=jax.random.key(seed),
        )
        while budget.evaluations < last and len(blocks) * _BLOCK < _WARM_UP + _MOST_DRAWS:
            budget.require(_BLOCK * 2**_TREE_DEPTH)
            state, (y, log_density, gradients) = block(state)
            budget.evaluations += int(np.sum(np.asarray(gradients)))
            blocks.append((np.asarray(y), np.asarray(log_density)))
    if len(blocks) * _BLOCK < 2 * _WARM_UP:
        return None
    y, log_density = (np.concatenate(column)[_WARM_UP:] for column in zip(*blocks, strict=True))
    return Draws(start + y @ frame.frame.T, log_density, np.full(len(y), -np.log(len(y))))
