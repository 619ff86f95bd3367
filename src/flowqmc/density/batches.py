"""Running compiled code over any number of rows without compiling for each number."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from flowqmc.execution import Runner
from flowqmc.execution.compiling import fast_options

_CPU_BATCH = 256  # keeps a network's activations in the cache
_ACCELERATOR_BATCH = 8192
_BATCHES_PER_SHARE = 8
_LONG_ROW = 1024


def batch_size(passes: int = 1) -> int:
    """The rows in a batch on this device, if each takes this many `passes` through a network."""
    size = _CPU_BATCH if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
    return size if passes == 1 else max(min(size // 4, 4 * size // passes), 1)


def has_long_rows(rows: Any) -> bool:
    """Whether these rows are so long that padding a batch of them costs more than compiling."""
    return any(math.prod(leaf.shape[1:]) > _LONG_ROW for leaf in jax.tree.leaves(rows))


class Batched:
    """`function(model, *options, batch)`, compiled for one size of batch and fed from NumPy.

    Rows and results are arrays, or trees of arrays, with one leading axis. Options are traced. The
    function runs in float32, whatever the caller's mode.
    """

    def __init__(self, function: Callable[..., Any], model: Any, size: int) -> None:
        # Taking the model apart costs more than running a small batch, so it is done once.
        leaves, structure = jax.tree.flatten(model)
        arrays, others = eqx.partition(leaves, eqx.is_array)
        with jax.enable_x64(False):
            arrays = jax.device_put(arrays)
        self._call = partial(_compiled_call(), function, structure, tuple(others), arrays)
        self._size = size

    @property
    def share(self) -> int:
        """The number of rows that is worth handing to a thread."""
        return _BATCHES_PER_SHARE * self._size

    def __call__(self, rows: Any, *options: Any) -> Any:
        """The results for all `rows`, from this thread."""
        with jax.enable_x64(False):
            results = [
                self._call(*options, jax.tree.map(self._padded, batch))
                for batch in _split(rows, self._size)
            ]
        return _joined(results, _count(rows))

    def _padded(self, array: np.ndarray) -> np.ndarray:
        batch = np.zeros((self._size, *array.shape[1:]), np.float32)
        batch[: len(array)] = array
        return batch


def on_all_cores(function: Callable[[Any], Any], rows: Any, share: int) -> Any:
    """Apply a thread-safe function of NumPy rows to a `share` of them at a time."""
    shares = _split(rows, share)
    if len(shares) == 1:
        return function(rows)
    results = Runner().map(lambda run, share: run(share), function, shares, thread_safe=True)
    return _joined(list(results), _count(rows))


def in_batches(function: Callable[..., Any], model: Any, rows: Any, passes: int = 1) -> Any:
    """`function(model, row)` for each of the `rows`, compiled and on all cores."""
    size = batch_size(passes)
    if has_long_rows(rows):
        size = 1 if _count(rows) == 1 else math.ceil(size / 8)
    batched = Batched(_for_each, (function, model), size)
    return on_all_cores(batched, rows, batched.share)


def _for_each(bound: tuple[Callable[..., Any], Any], batch: Any) -> Any:
    return jax.vmap(partial(*bound))(batch)


@cache
def _compiled_call() -> Any:
    return jax.jit(_call, static_argnums=(0, 1, 2), compiler_options=fast_options())


def _call(function: Any, structure: Any, others: tuple, arrays: list, *arguments: Any) -> Any:
    with jax.default_matmul_precision("highest"):  # a GPU's default keeps three digits
        return function(structure.unflatten(eqx.combine(arrays, list(others))), *arguments)


def _count(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def _split(rows: Any, size: int) -> list[Any]:
    """At least one part, so that no rows still give results of the right shapes."""
    leaves, structure = jax.tree.flatten(rows)
    starts = range(0, len(leaves[0]) or 1, size)
    return [structure.unflatten(leaf[i : i + size] for leaf in leaves) for i in starts]


def _joined(parts: list[Any], n: int) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:n], *parts)
