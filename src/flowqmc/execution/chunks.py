"""Calling compiled code at one batch size, so that it is compiled once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_CHUNK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**26}
_LARGEST_CHUNK = {"cpu": 1024, "accelerator": 2**16}


def chunk_size(elements_per_point: int) -> int:
    """A power-of-two batch size that suits the device."""
    device = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    fitting = 2 ** int(math.log2(max(_CHUNK_ELEMENTS[device] // max(elements_per_point, 1), 8)))
    return min(fitting, _LARGEST_CHUNK[device])


def in_chunks(compiled: Callable[[Any], Any], batch: Any, chunk: int) -> Any:
    """Apply a compiled batch function to any number of rows, at a single compiled size."""
    rows = len(jax.tree.leaves(batch)[0])
    if rows % chunk:
        padded = np.minimum(np.arange(rows + -rows % chunk), rows - 1)
        batch = jax.tree.map(lambda leaf: leaf[padded], batch)
    with jax.enable_x64(True):
        pieces = [
            compiled(jax.tree.map(lambda leaf, start=start: leaf[start : start + chunk], batch))
            for start in range(0, rows, chunk)
        ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:rows], *pieces)
