"""NumPyro's NUTS with a dense mass matrix: two chains on two cores, in float64.

The chains start at the best of several optimiser runs, in coordinates whitened by BFGS's inverse
Hessian. That avoids false modes and shortens warm-up. One compiled block of steps serves both
warm-up and sampling, and no time is charged for the diagnostics.
"""

import math
import os

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import NUTS

from benchmarks.problems import posteriordb
from benchmarks.reference_sampler import highest_mode, unconstrained

CHAINS = 2
BLOCK = 1000  # steps of each chain; the first block is the warm-up
STARTS = 8
MEASURED_TOL = 1e-3  # it always runs this far, and the rest is extrapolated
# Compiling each loop into a single kernel gives two to three times as many draws a second.
XLA_FLAGS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"


def means(entry):
    os.environ["XLA_FLAGS"] = XLA_FLAGS
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    advance, state = _warmed_up(posteriordb.load(entry.problem, entry.data), entry.seed)
    blocks, times, uncharged, wanted = [], [], 0.0, 2
    deadline = entry.seconds + entry.patience
    while True:
        while len(blocks) < wanted or entry.seconds < deadline:
            state, outputs = advance(state)
            blocks.append(np.asarray(outputs))
            times.append(entry.seconds - uncharged)
        draws = np.concatenate(blocks, axis=1)
        ess_per_block = effective_sample_size(draws).min() / len(blocks)
        wanted = math.ceil(MEASURED_TOL**-2 / ess_per_block)
        uncharged = entry.seconds - times[-1]
        if len(blocks) >= wanted:
            break
    mixed = bool(split_gelman_rubin(draws).max() < 1.01)
    counts = 4 ** np.arange(int(math.log(len(blocks), 4)) + 1)
    for count in np.unique([*counts, wanted, len(blocks)]).tolist():
        yield entry.mark(
            draws[:, : count * BLOCK].mean(axis=(0, 1)),
            seconds=times[count - 1],
            claimed=(ess_per_block * count) ** -0.5,
            work=count,
            rate=0.5,
            reliable=mixed,
        )


def _warmed_up(posterior, seed):
    """A function that takes every chain through one block, and their state after warm-up."""
    dim, evaluate = unconstrained(posterior)
    mode, _ = highest_mode(evaluate, dim, np.random.default_rng(seed), STARTS)
    factor = np.linalg.cholesky(mode.hess_inv)

    def whitened(z):
        return evaluate(mode.x + z @ factor.T)

    kernel = NUTS(potential_fn=lambda z: -whitened(z)[0], dense_mass=True)

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, state.z

    @jax.pmap
    def advance(state):
        state, positions = jax.lax.scan(step, state, length=BLOCK)
        return state, jax.vmap(whitened)(positions)[1]

    keys = jax.random.split(jax.random.PRNGKey(seed), CHAINS)
    state = jax.pmap(lambda key: kernel.init(key, BLOCK, jax.numpy.zeros(dim)))(keys)
    return advance, jax.block_until_ready(advance(state)[0])
