"""Running compiled code over any number of rows without compiling for each number."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from flowqmc.execution import Runner

_SMALL_BATCH = 16
_CPU_BATCH = 256  # keeps a network's activations in the cache
_ACCELERATOR_BATCH = 8192


def in_batches(function: Callable[[Any], Any], rows: Any, *, double: bool = False) -> Any:
    """Apply `function` to padded batches of `rows`, on all cores, and join the results in NumPy.

    `rows` and the result are arrays, or trees of arrays, with one leading axis. The function runs
    in float32, or with `double` in float64, whatever the caller's mode.
    """
    n = len(jax.tree.leaves(rows)[0])
    large = _CPU_BATCH if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
    size = _SMALL_BATCH if n <= 2 * _SMALL_BATCH else large

    def run(rows: Any, start: int) -> Any:
        def padded(array: np.ndarray) -> np.ndarray:
            batch = np.zeros((size, *array.shape[1:]), np.float64 if double else np.float32)
            batch[: n - start] = array[start : start + size]
            return batch

        with jax.enable_x64(double):
            return jax.tree.map(np.asarray, function(jax.tree.map(padded, rows)))

    # The first batch goes alone, so that two threads never compile the same code.
    results = [run(rows, 0)]
    if n > size:
        results += Runner().map(run, rows, range(size, n, size), thread_safe=True)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:n], *results)
