"""NumPyro's NUTS with a dense mass matrix: two chains on two cores, in float64.

The chains start at the best of several optimiser runs, with BFGS's inverse Hessian as the first
mass matrix. That avoids false modes and shortens warm-up. One compiled block of steps serves both
warm-up and sampling, and no time is charged for computing the effective sample size.
"""

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS

from benchmarks.problems import posteriordb
from benchmarks.reference_sampler import highest_mode, unconstrained

CHAINS = 2
BLOCK = 1000  # steps of each chain; the first block is the warm-up
STARTS = 8


def means(entry):
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    advance, state = _warmed_up(posteriordb.load(entry.problem, entry.data), entry.seed)
    blocks, times, deadline = [], [], entry.seconds + entry.patience
    while len(blocks) < 2 or entry.seconds < deadline:
        state, outputs = advance(state)
        blocks.append(np.asarray(outputs))
        times.append(entry.seconds)

    draws = np.concatenate(blocks, axis=1)
    ess_per_block = effective_sample_size(draws).min() / len(blocks)
    for count in np.unique(np.geomspace(1, len(blocks), 6).round().astype(int)).tolist():
        yield entry.mark(
            draws[:, : count * BLOCK].mean(axis=(0, 1)),
            seconds=times[count - 1],
            claimed=(ess_per_block * count) ** -0.5,
            work=count,
            rate=0.5,
        )


def _warmed_up(posterior, seed):
    """A function that takes every chain through one block, and their state after warm-up."""
    dim, evaluate = unconstrained(posterior)
    mode, _ = highest_mode(evaluate, dim, np.random.default_rng(seed), STARTS)
    kernel = NUTS(
        potential_fn=lambda y: -evaluate(y)[0],
        dense_mass=True,
        inverse_mass_matrix=mode.hess_inv,
        regularize_mass_matrix=False,  # shrinking to the identity would swamp a narrow posterior
    )

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, state.z

    @jax.pmap
    def advance(state):
        state, positions = jax.lax.scan(step, state, length=BLOCK)
        return state, jax.vmap(evaluate)(positions)[1]

    keys = jax.random.split(jax.random.PRNGKey(seed), CHAINS)
    state = jax.pmap(lambda key: kernel.init(key, BLOCK, jax.numpy.asarray(mode.x)))(keys)
    return advance, jax.block_until_ready(advance(state)[0])
