"""Reading the user's draws as points of R^dim."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.storage.table import Table
from flowqmc.targets.calls import describe, rows_of
from flowqmc.targets.named_draws import (
    as_draws,
    find_unnamed,
    find_variables,
    labels_of,
    posterior_of,
)
from flowqmc.targets.target import Target
from flowqmc.weights import normalised_weights


def read_samples(
    target: Target, samples: Any, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates (n, dim) of the draws, and their weights, which sum to 1."""
    if target.on_unit_cube:
        raise ValueError("samples= cannot be used with a cube transform, which we cannot invert")
    draws = variables_in(target, samples)
    table = np.hstack([array.reshape(len(array), -1) for array in draws.values()])
    _require_finite(table, "hold NaN or infinite values", draws)
    u = target.model.space.unconstrain(
        target.variables.to_space(draws) if target.variables else draws
    )
    _require_finite(u, "lie outside the support", draws)
    weights = normalised_weights(np.ones(len(u)) if weights is None else np.ravel(weights), len(u))
    return u[weights > 0], weights[weights > 0] / len(u)


def variables_in(target: Target, samples: Any) -> dict[str, np.ndarray]:
    """The draws (n, *shape) of each free variable of the target.

    `samples` is an array with one column per element; or a mapping, a table or an ArviZ container,
    in which other entries are ignored. Arrays may have a leading axis of chains.
    """
    space, samples = target.model.space, posterior_of(samples)
    shapes = {name: parameter.shape for name, parameter in space.parameters.items()}
    shapes = target.variables.shapes if target.variables else shapes
    free = {name: shape for name, shape in shapes.items() if space.parameters[name].dim}
    if isinstance(samples, Table) and not samples.has_header:
        samples = np.column_stack(list(samples.values()))
    labels = labels_of(samples)
    if labels is None:
        draws = _by_position(samples, shapes)
    elif space.named:
        draws = find_variables(samples, labels, free)
    elif target.names and not _is_whole_point(samples, labels, len(target.names)):
        columns = find_variables(samples, labels, dict.fromkeys(target.names, ()))
        draws = {"x": np.column_stack(list(columns.values()))}
    else:
        draws = {"x": find_unnamed(samples, labels, len(space.bounds))}
    if not all(map(len, draws.values())):
        raise ValueError("samples is empty")
    return {name: draws[name] for name in free}


def _is_whole_point(samples: Any, labels: list[Any], size: int) -> bool:
    return labels == ["x"] and np.shape(samples["x"])[1:] == (size,)


def _by_position(samples: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    table = as_draws(samples, (sum(sizes),), "samples")
    blocks = np.split(table, np.cumsum(sizes)[:-1], axis=1)
    return {
        name: block.reshape(len(table), *shape)
        for (name, shape), block in zip(shapes.items(), blocks, strict=True)
    }


def _require_finite(table: np.ndarray, fault: str, draws: dict[str, np.ndarray]) -> None:
    if (faulty := ~np.isfinite(table).all(axis=1)).any():
        row = int(np.argmax(faulty))
        raise ValueError(
            f"{faulty.sum()} draws {fault}, first in row {row}: {describe(rows_of(draws, row))}"
        )
