"""Calling compiled code at one batch size, so that it is compiled once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from flowqmc.execution.precision import float64

_CHUNK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**26}
_LARGEST_CHUNK = {"cpu": 1024, "accelerator": 2**16}
_CHUNK_SECONDS = 4e-4  # some twenty times the cost of a call


def chunk_size(elements_per_point: int, seconds_per_point: float = 0.0, fewest: int = 128) -> int:
    """A power-of-two batch size that suits the device.

    Small batches are padded to it. So on the CPU it goes beyond `fewest` only as far as is needed
    to hide the cost of a call.
    """
    device = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    rows = max(_CHUNK_ELEMENTS[device] // max(elements_per_point, 1), 8)
    if device == "cpu" and seconds_per_point:
        rows = min(rows, max(_CHUNK_SECONDS / seconds_per_point, fewest))
    return min(2 ** int(math.log2(rows)), _LARGEST_CHUNK[device])


def in_chunks(compiled: Callable[[Any], Any], batch: Any, chunk: int) -> Any:
    """Apply a compiled batch function to any number of rows, at a single compiled size."""
    leaves, structure = jax.tree.flatten(batch)
    rows = len(leaves[0])
    with float64():
        pieces = [
            compiled(structure.unflatten([_filled(leaf[i : i + chunk], chunk) for leaf in leaves]))
            for i in range(0, rows, chunk)
        ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:rows], *pieces)


def _filled(array: np.ndarray, rows: int) -> np.ndarray:
    """`array`, with its last row repeated until there are `rows`."""
    return array if len(array) == rows else np.take(array, np.arange(rows), axis=0, mode="clip")
