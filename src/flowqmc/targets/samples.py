"""Reading the user's draws as points of R^dim."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.targets.target import Target
from flowqmc.weights import normalised_weights


def read_samples(
    target: Target, samples: Any, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates (n, dim) of the draws, and their weights, which sum to 1.

    Draws are an array with one column per element, or a mapping matched by name in which other
    entries are ignored. Either may have a leading axis of chains.
    """
    if target.on_unit_cube:
        raise ValueError("samples= cannot be used with a cube transform, which we cannot invert")
    space = target.model.space
    if isinstance(samples, Mapping):
        table = _table_by_name(target, samples)
    else:
        table = _rows(samples, (len(space.bounds),), "samples")
    if not len(table):
        raise ValueError("samples is empty")
    if not np.isfinite(table).all():
        row = int(np.argmin(np.isfinite(table).all(axis=1)))
        raise ValueError(f"samples holds NaN or infinite values, first in row {row}: {table[row]}")
    u = space.unconstrain(space.split(table))
    if (outside := ~np.isfinite(u).all(axis=1)).any():
        row = int(np.argmax(outside))
        raise ValueError(
            f"{outside.sum()} draws lie outside the support, first in row {row}: {table[row]}"
        )
    weights = normalised_weights(np.ones(len(u)) if weights is None else np.ravel(weights), len(u))
    return u[weights > 0], weights[weights > 0] / len(u)


def _table_by_name(target: Target, samples: Mapping[str, Any]) -> np.ndarray:
    space = target.model.space
    if space.named:
        shapes = {name: p.shape for name, p in space.parameters.items() if p.dim}
    else:
        shapes = dict.fromkeys(target.names, ()) if target.names else {"x": (len(space.bounds),)}
    if missing := [name for name in shapes if name not in samples]:
        raise ValueError(f"samples lacks {missing}; it has {list(samples)}")
    blocks = {
        name: _rows(samples[name], shape, f"samples[{name!r}]") for name, shape in shapes.items()
    }
    lengths = {name: len(block) for name, block in blocks.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parameters in samples have different numbers of draws: {lengths}")
    if space.named:
        count = max(lengths.values())
        blocks = {
            name: blocks.get(name, np.tile(parameter.box.lower, (count, 1)))
            for name, parameter in space.parameters.items()
        }
    return np.hstack(list(blocks.values()))


def _rows(values: ArrayLike, shape: tuple[int, ...], what: str) -> np.ndarray:
    """Draws of an array of `shape`, with or without a chain axis, as flat rows."""
    array, size = np.asarray(values, dtype=float), int(np.prod(shape))
    leading = array.ndim - len(shape)
    fits = 1 <= leading <= 2 and array.shape[leading:] == shape
    if not (fits or array.size == 0 or (size == 1 and array.ndim == 1)):
        wanted = ", ".join(["draws", *map(str, shape)])
        raise ValueError(
            f"{what} must have shape ({wanted}) or (chains, {wanted}), got {array.shape}"
        )
    return array.reshape(-1, size)
