"""Objects as a JSON tree plus named arrays, and back. docs/saving.md describes the nodes."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from flowqmc.storage.checkpoint_classes import CHECKPOINT_CLASSES
from flowqmc.storage.records import class_at, field_names, instance, path_of
from flowqmc.storage.schema import PARTS

Arrays = Mapping[str, np.ndarray]

_PART_HELD_BY = {part.holder: name for name, part in PARTS.items()}


class MissingModuleError(ValueError):
    """A file holds the weights of the user's own network, whose code was not supplied."""


def encode(value: Any, *, checkpoint: bool = False) -> tuple[Any, dict[str, np.ndarray]]:
    """The JSON tree of `value`, and the arrays that it refers to.

    Only a `checkpoint` may hold classes that are outside the schema.
    """
    encoder = _Encoder(checkpoint)
    return encoder.node(value), encoder.arrays


def decode(
    tree: Any, arrays: Arrays, modules: Iterable[Any] = (), *, checkpoint: bool = False
) -> Any:
    """The inverse of `encode`. `modules` are the user's networks, whose weights get replaced."""
    return _Decoder(arrays, list(modules), checkpoint).value(tree)


def checksum(tree: Any, arrays: Arrays) -> str:
    """The SHA-256 of an encoded value."""
    state = hashlib.sha256(json.dumps(tree).encode())
    for name in sorted(arrays):
        array = arrays[name]
        state.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        state.update(array.tobytes())
    return state.hexdigest()


def digest(value: Any) -> str:
    """A name for the contents of `value`."""
    return checksum(*encode(value, checkpoint=True))


class _Encoder:
    def __init__(self, checkpoint: bool) -> None:
        self._checkpoint = checkpoint
        self.arrays: dict[str, np.ndarray] = {}
        # By identity, so that a shared array is stored once. Holding it keeps its id from reuse.
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if value is None or isinstance(value, str) or kind in (bool, int):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value)
        if kind is list:
            return [self.node(item) for item in value]
        if kind is tuple:
            return {"tuple": [self.node(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[self.node(key), self.node(item)] for key, item in value.items()]}
        path = path_of(kind)
        if path in _PART_HELD_BY:
            return self._part(_PART_HELD_BY[path], value)
        if self._checkpoint and path in CHECKPOINT_CLASSES:
            fields = {name: self.node(getattr(value, name)) for name in field_names(kind)}
            return {"class": path, "fields": fields}
        if path is None and _is_network(value):
            weights = [self._array(leaf) for leaf in jax.tree.leaves(value) if _is_weight(leaf)]
            return {"module": kind.__name__, "weights": weights}
        raise TypeError(f"a {kind.__module__}.{kind.__qualname__} cannot be saved")

    def _part(self, name: str, value: Any) -> dict[str, Any]:
        attributes = PARTS[name].attribute_of.items()
        fields = {entry: self.node(getattr(value, attribute)) for entry, attribute in attributes}
        return {"part": name, "fields": fields}

    def _array(self, value: Any) -> dict[str, Any]:
        if isinstance(value, np.generic):
            return {"scalar": self.node(value.item()), "dtype": value.dtype.name}
        if id(value) not in self._seen:
            name, array = str(len(self.arrays)), np.asarray(value)
            node: dict[str, Any] = {"jax" if isinstance(value, jax.Array) else "numpy": name}
            # The order in memory decides how products round, so it is kept.
            if array.flags.f_contiguous and not array.flags.c_contiguous:
                array, node["transposed"] = array.T, True
            self.arrays[name] = np.asarray(array, order="C")
            self._seen[id(value)] = value, node
        return self._seen[id(value)][1]


@dataclasses.dataclass(frozen=True)
class _Decoder:
    arrays: Arrays
    modules: list[Any]
    checkpoint: bool

    def value(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return [self.value(item) for item in node]
            case {"float": str(text)}:
                return float(text)
            case {"scalar": number, "dtype": str(dtype)} if np.dtype(dtype).kind in "biuf":
                return np.dtype(dtype).type(self.value(number))
            case {"numpy": name}:
                return self.arrays[name].T if node.get("transposed") else self.arrays[name]
            case {"jax": name}:
                with jax.enable_x64(True):
                    return jax.device_put(self.value(node | {"numpy": name}))
            case {"tuple": items}:
                return tuple(self.value(items))
            case {"dict": pairs}:
                return dict(self.value(pairs))
            case {"part": name, "fields": dict(fields)}:
                return self._part(name, fields)
            case {"class": path, "fields": dict(fields)} if self.checkpoint:
                return self._checkpoint_record(path, fields)
            case {"module": name, "weights": weights}:
                return self._network(name, self.value(weights))
        raise ValueError(f"it holds an unknown node, {str(node)[:60]}")

    def _part(self, name: str, fields: dict[str, Any]) -> Any:
        if name not in PARTS:
            raise ValueError(f"it names {name!r}, which is not one of the format's parts")
        part = PARTS[name]
        _check_entries(name, fields, part.attribute_of)
        values = {part.attribute_of[entry]: self.value(node) for entry, node in fields.items()}
        return instance(class_at(part.holder), values)

    def _checkpoint_record(self, path: str, fields: dict[str, Any]) -> Any:
        if path not in CHECKPOINT_CLASSES:
            raise ValueError(f"it names {path!r}, which is not one of a checkpoint's classes")
        cls = class_at(path)
        _check_entries(cls.__name__, fields, field_names(cls))
        return instance(cls, {name: self.value(node) for name, node in fields.items()})

    def _network(self, name: str, weights: list[Any]) -> Any:
        for module in self.modules:
            leaves, structure = jax.tree.flatten(module)
            shapes = [leaf.shape for leaf in leaves if _is_weight(leaf)]
            if type(module).__name__ == name and shapes == [weight.shape for weight in weights]:
                saved = iter(weights)
                return structure.unflatten(next(saved) if _is_weight(x) else x for x in leaves)
        raise MissingModuleError(
            f"the file holds the weights of your own {name}, but never its code; build one with "
            "the same arguments, and pass it as load(path, modules=[...])"
        )


def _check_entries(record: str, found: Collection[str], expected: Collection[str]) -> None:
    if unknown := [entry for entry in found if entry not in expected]:
        raise ValueError(f"its {record} has the unknown entry {unknown[0]!r}")
    if missing := [entry for entry in expected if entry not in found]:
        raise ValueError(f"its {record} lacks the entry {missing[0]!r}")


def _is_network(value: Any) -> bool:
    from equinox import Module  # slow to import, and most files hold no network

    return isinstance(value, Module) or callable(value)


def _is_weight(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
