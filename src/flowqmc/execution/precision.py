"""Running the user's JAX code in float64, beside their own programs in float32.

JAX converts each NumPy array that a program captures, and caches the result under the array's
identity alone, without the precision. So whichever program saw an array first decides its precision
in all others: the user's data would reach us rounded, or their next compilation would fail on ours.
The cache has no public handle. While we run the user's code, we therefore stand in front of it, and
give it a view of each array, whose identity is ours alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax._src import api, dtypes

from flowqmc.execution.overlap import SharedContext

_canonicalize = dtypes.canonicalize_value
_MODULES = [module for module in (dtypes, api) if hasattr(module, "canonicalize_value")]

# JAX tells by identity that a program uses one array many times. Each value holds its key's memory.
_converted: WeakValueDictionary[Any, Any] = WeakValueDictionary()


@contextmanager
def float64() -> Iterator[None]:
    """JAX in double precision on this thread, with captured NumPy data at full precision."""
    with jax.enable_x64(True), _separate_conversions:
        yield


def _canonicalize_view(value: Any) -> Any:
    if type(value) is not np.ndarray or not jax.enable_x64.value:
        return _canonicalize(value)
    memory = value.ctypes.data, value.shape, value.strides, value.dtype
    if (converted := _converted.get(memory)) is None:
        converted = _canonicalize(value.view())
        if np.may_share_memory(converted, value):
            _converted[memory] = converted
    return converted


@contextmanager
def _converting_views() -> Iterator[None]:
    try:
        for module in _MODULES:
            vars(module)["canonicalize_value"] = _canonicalize_view
        yield
    finally:
        for module in _MODULES:
            vars(module)["canonicalize_value"] = _canonicalize


_separate_conversions = SharedContext(_converting_views)
