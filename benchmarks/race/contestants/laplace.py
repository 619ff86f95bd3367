"""A Laplace fit, refined by weighted moments, then Student-t importance sampling on Sobol' points.

This is the reference sampler with a lighter fit and a smaller first sample, on both cores.
"""

import jax
import numpy as np

from benchmarks.problems import posteriordb
from benchmarks.reference_sampler import BATCH, doublings

CORES = 2
FEWEST_MARKS = 4  # to fit a rate to


def means(entry):
    jax.config.update("jax_enable_x64", True)
    posterior = posteriordb.load(entry.problem, entry.data)
    rng = np.random.default_rng([entry.seed, 1])  # never the stream of the stored reference
    marks = []
    # Batched LAPACK calls from two threads can deadlock XLA, which spreads them over cores itself.
    threads = 1 if entry.problem == "gp_regression" else CORES
    for points, summary in doublings(posterior, rng, BATCH, 8, 8, threads):
        claimed = np.max(summary["mean_stderr"] / summary["sd"])
        marks.append(entry.mark(summary["mean"], claimed=claimed, work=points))
        waited = entry.seconds - marks[0]["seconds"]
        if claimed <= entry.tol or (waited > entry.patience and len(marks) >= FEWEST_MARKS):
            break
    return marks
