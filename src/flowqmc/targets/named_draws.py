"""Finding a model's variables, by name, among the columns or entries of the user's draws."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowqmc.storage.table import is_bookkeeping

Shapes = Mapping[str, tuple[int, ...]]

_SAMPLE_DIMENSIONS = ("chain", "draw", "sample")
_MOST_NAMES_SHOWN = 12


def labels_of(samples: Any) -> list[Any] | None:
    """The names in a table, a mapping or a structured array; None for a plain array."""
    if isinstance(samples, Mapping):
        return list(samples)
    names = getattr(getattr(samples, "dtype", None), "names", None)
    names = getattr(samples, "columns", names)
    return None if names is None else list(names)


def posterior_of(samples: Any) -> Any:
    """The variables of an ArviZ container or an xarray dataset, as a dict of arrays with the
    draws in front. Anything else is returned as it is."""
    if hasattr(samples, "groups") and isinstance(samples, Mapping):
        if "posterior" in samples:
            samples = samples["posterior"]
        elif not getattr(samples, "data_vars", None):
            raise ValueError(f"samples has no posterior group; it has {list(samples)}")
    variables = getattr(samples, "data_vars", None)
    if variables is None:
        return samples
    return {
        name: array.transpose(*(d for d in _SAMPLE_DIMENSIONS if d in array.dims), ...).values
        for name, array in variables.items()
    }


def find_variables(samples: Any, labels: list[Any], shapes: Shapes) -> dict[str, np.ndarray]:
    """The draws (n, *shape) of each variable, from an entry of its name or a column per element.

    Elements may be written theta[0, 1] or theta.1.2, and counted from 0 or from 1.
    """
    found = {name: _find(samples, labels, name, shape) for name, shape in shapes.items()}
    if missing := [name for name, draws in found.items() if draws is None]:
        raise ValueError(f"samples lacks {missing}; it has {shown(labels)}")
    draws = {name: array for name, array in found.items() if array is not None}
    lengths = {name: len(array) for name, array in draws.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parameters in samples have different numbers of draws: {lengths}")
    return draws


def find_unnamed(samples: Any, labels: list[Any], size: int) -> np.ndarray:
    """The draws (n, size) of a target without names: `x`, or else all that there is, in order."""
    if (draws := _find(samples, labels, "x", (size,), strict=False)) is not None:
        return draws
    labels = [label for label in labels if not is_bookkeeping(str(label))]
    if len(labels) == 1 and not hasattr(samples, "columns"):
        return as_draws(samples[labels[0]], (size,), f"samples[{labels[0]!r}]")
    if len(labels) == size and hasattr(samples, "columns"):
        return _stacked(samples, labels)
    raise ValueError(
        f"samples lacks ['x'] of {size} coordinates; it has {shown(labels)}. Give the Target "
        "names= to match them by"
    )


def as_draws(values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """Draws of an array of `shape`, with or without a chain axis, as (n, *shape)."""
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be an array of numbers: {error}") from None
    leading = array.ndim - len(shape)
    fits = 1 <= leading <= 2 and array.shape[leading:] == shape
    if not (fits or array.size == 0 or (math.prod(shape) == 1 and array.ndim == 1)):
        wanted = ", ".join(["draws", *map(str, shape)])
        raise ValueError(
            f"{what} must have shape ({wanted}) or (chains, {wanted}), got {array.shape}"
        )
    return array.reshape(-1, *shape)


def shown(labels: list[Any]) -> str:
    """A list of names, short enough for a message."""
    more = len(labels) - _MOST_NAMES_SHOWN
    return f"{labels[:_MOST_NAMES_SHOWN]}" + (f" and {more} more" if more > 0 else "")


def _find(
    samples: Any, labels: list[Any], name: str, shape: tuple[int, ...], strict: bool = True
) -> np.ndarray | None:
    """Letter case counts only if some label has that of `name`."""
    for flags in re.NOFLAG, re.IGNORECASE:
        pattern = re.compile(rf"{re.escape(name)}(\[[\d, ]+\]|(?:\.\d+)+)?", flags)
        matches = [(pattern.fullmatch(str(label).strip()), label) for label in labels]
        indexed = [(_index(match[1]), label) for match, label in matches if match]
        columns = dict(indexed)
        if len(columns) < len(indexed):
            raise ValueError(f"samples has {name!r} twice: {[label for _, label in indexed]}")
        if () in columns:
            if not strict and hasattr(samples, "columns") and math.prod(shape) > 1:
                return None  # a column x beside a column y is one coordinate, not the point
            return as_draws(samples[columns[()]], shape, f"samples[{name!r}]")
        if columns:
            return _from_elements(samples, columns, name, shape)
    return None


def _from_elements(
    samples: Any, columns: dict[tuple[int, ...], Any], name: str, shape: tuple[int, ...]
) -> np.ndarray:
    for first in 0, 1:
        indices = [tuple(i + first for i in index) for index in np.ndindex(shape or (1,))]
        if set(indices) == set(columns):
            return _stacked(samples, [columns[index] for index in indices]).reshape(-1, *shape)
    raise ValueError(
        f"{name!r} has shape {shape}, which does not match the columns "
        f"{shown(list(columns.values()))} of samples"
    )


def _stacked(samples: Any, labels: list[Any]) -> np.ndarray:
    return np.column_stack([as_draws(samples[key], (), f"samples[{key!r}]") for key in labels])


def _index(suffix: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", suffix or "")))
