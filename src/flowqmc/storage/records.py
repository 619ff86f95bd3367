"""Finding a dataclass or named tuple of flowqmc by its path, and filling in its fields."""

import dataclasses
import importlib
from typing import Any


def path_of(cls: type) -> str | None:
    """Where a class is within flowqmc, such as `maps.box.Box`; None for anyone else's."""
    package, _, module = cls.__module__.partition(".")
    return f"{module}.{cls.__qualname__}" if package == "flowqmc" else None


def class_at(path: str) -> Any:
    """The inverse of `path_of`. It imports, so `path` must be from our tables, not from a file."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"flowqmc.{module}"), name)


def field_names(cls: Any) -> list[str]:
    """The attributes that make up an instance."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


def instance(cls: Any, fields: dict[str, Any]) -> Any:
    """An instance made without its constructor, which for a network would draw new weights."""
    if not dataclasses.is_dataclass(cls):
        return cls(**fields)
    made: Any = object.__new__(cls)  # pyright: ignore[reportArgumentType]
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made
