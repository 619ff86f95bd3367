"""Objects packed for workers, which unpack each one once and then know it by a token.

Parcels are pickles. They pass only between the processes of one run, and are never saved.
"""

import hashlib
import io
import pickle
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

_MOST_UNPACKED = 16

# The state of a worker process.
delivered: dict[str, bytes] = {}
_unpacked: dict[str, Any] = {}
_lock = threading.Lock()


class SentOnce:
    """Marks a class that may hold the user's data: each instance gets a parcel to itself."""


class Parcel(NamedTuple):
    """A pickle, under the hash of its contents."""

    token: str
    data: bytes


class NotDelivered(Exception):
    """This worker has no copy of a parcel."""


class Packer:
    """Packs objects, and remembers those that it has packed."""

    def __init__(self) -> None:
        # Holding each object keeps its id from being reused.
        self._packed: dict[int, tuple[Any, list[Parcel]]] = {}

    def pack(self, value: Any) -> list[Parcel]:
        """The parcels that `value` refers to, followed by its own."""
        if id(value) not in self._packed:
            file = io.BytesIO()
            pickler = _Pickler(file, self, value)
            pickler.dump(value)
            own = Parcel(_token(file.getbuffer()), file.getvalue())
            self._packed[id(value)] = value, [*pickler.parcels, own]
        return self._packed[id(value)][1]


def unpack(tokens: Sequence[str], enclosed: Mapping[str, bytes], folder: Path | None) -> Any:
    """On a worker: the object of the last token, which may refer to those before it."""
    with _lock:
        for token in tokens:
            if token not in _unpacked:
                data = enclosed.get(token) or delivered.get(token) or _read(folder, token)
                _unpacked[token] = _Unpickler(io.BytesIO(data)).load()
            _unpacked[token] = _unpacked.pop(token)  # the most recently used come last
        for token in list(_unpacked)[:-_MOST_UNPACKED]:
            del _unpacked[token]
        return _unpacked[tokens[-1]]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer, root: Any) -> None:
        super().__init__(file)
        self.parcels: list[Parcel] = []
        self._packer, self._root = packer, root

    def persistent_id(self, obj: Any) -> str | None:
        if obj is self._root or not isinstance(obj, SentOnce):
            return None
        self.parcels += self._packer.pack(obj)
        return self.parcels[-1].token

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.Array) and obj.dtype in (np.float64, np.int64, np.complex128):
            return _wide_array, (np.asarray(obj),)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return _unpacked[pid]


def _wide_array(array: np.ndarray) -> jax.Array:
    """JAX's own unpickling would round the array to 32 bits."""
    with jax.enable_x64(True):
        return jax.device_put(array)


def _read(folder: Path | None, token: str) -> bytes:
    """A parcel from the driver's folder, if this machine has it. The hash vouches for it."""
    try:
        data = (folder / token).read_bytes() if folder else b""
    except OSError:
        data = b""
    if _token(data) != token:
        raise NotDelivered(token)
    return data


def _token(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
