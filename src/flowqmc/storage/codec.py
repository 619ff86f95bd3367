"""Objects as a JSON tree plus named arrays, and back. docs/saving.md describes the nodes."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from flowqmc.storage.classes import is_listed, listed_class

Arrays = Mapping[str, np.ndarray]


class MissingModuleError(ValueError):
    """A file holds the weights of the user's own network, whose code was not supplied."""


def encode(value: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """The JSON tree of `value`, and the arrays that it refers to."""
    encoder = _Encoder()
    return encoder.node(value), encoder.arrays


def decode(tree: Any, arrays: Arrays, modules: Iterable[Any] = ()) -> Any:
    """The inverse of `encode`. `modules` are the user's networks, whose weights get replaced."""
    return _Decoder(arrays, list(modules)).value(tree)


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
    return checksum(*encode(value))


class _Encoder:
    def __init__(self) -> None:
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
        if is_listed(kind):
            fields = {name: self.node(getattr(value, name)) for name in _field_names(kind)}
            return {"class": kind.__name__, "fields": fields}
        if _is_foreign_network(value):
            weights = [self._array(leaf) for leaf in jax.tree.leaves(value) if _is_weight(leaf)]
            return {"module": kind.__name__, "weights": weights}
        raise TypeError(f"a {kind.__module__}.{kind.__qualname__} cannot be saved")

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
            case {"class": name, "fields": dict(fields)}:
                return _instance(listed_class(name), {k: self.value(v) for k, v in fields.items()})
            case {"module": name, "weights": weights}:
                return self._network(name, self.value(weights))
        raise ValueError(f"it holds an unknown node, {str(node)[:60]}")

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


def _instance(cls: Any, values: dict[str, Any]) -> Any:
    """An instance made without its constructor. A field added since then takes its default."""
    if unknown := values.keys() - set(_field_names(cls)):
        raise ValueError(f"a {cls.__name__} has no fields {sorted(unknown)}")
    if issubclass(cls, tuple):
        return cls(**values)  # pyright: ignore[reportCallIssue]
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        value = values.get(field.name, field.default)
        if value is dataclasses.MISSING:
            if field.default_factory is dataclasses.MISSING:
                raise ValueError(f"its {cls.__name__} lacks the field {field.name!r}")
            value = field.default_factory()
        object.__setattr__(instance, field.name, value)
    return instance


def _field_names(cls: Any) -> Iterable[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return cls._fields


def _is_foreign_network(value: Any) -> bool:
    from equinox import Module  # slow to import, and most files hold no network

    is_ours = type(value).__module__.partition(".")[0] == "flowqmc"
    return not is_ours and (isinstance(value, Module) or callable(value))


def _is_weight(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
