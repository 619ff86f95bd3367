"""What is averaged: the user's integrand, or by default the point itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from flowqmc.errors import DensityError
from flowqmc.targets.calls import Called, UserFunction, rows_of
from flowqmc.targets.examination import examine
from flowqmc.targets.model import Evaluation
from flowqmc.targets.target import Target

MAX_OUTPUTS = 2_000_000

_BLOCK_ELEMENTS = 2**19
_SECONDS_PER_OUTPUT = 1e-8


@dataclass(frozen=True)
class Layout:
    """How a flat vector splits into one array (`keys` is None) or a dict of arrays.

    `names` labels the elements of a single array.
    """

    keys: tuple[Any, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    names: tuple[str, ...] | None = None
    stem: str = "x"

    @classmethod
    def of(cls, batch: Any, names: Sequence[str] | None = None, stem: str = "x") -> "Layout":
        """The layout of one row of `batch`."""
        shapes = tuple(array.shape[1:] for array in _arrays(batch))
        if isinstance(batch, Mapping):
            return cls(tuple(batch), shapes)
        fits = names is not None and len(names) == math.prod(shapes[0])
        return cls(None, shapes, tuple(names) if names and fits else None, stem)

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(math.prod(shape) for shape in self.shapes)

    def flatten(self, batch: Any) -> np.ndarray:
        """A batch as a matrix (n, size)."""
        blocks = [array.reshape(len(array), -1) for array in _arrays(batch)]
        return np.asarray(blocks[0], float) if len(blocks) == 1 else np.hstack(blocks, dtype=float)

    def unflatten(self, flat: np.ndarray) -> Any:
        """Split the last axis of `flat`, keeping any others in front."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        blocks = zip(np.split(flat, ends[:-1], axis=-1), self.shapes, strict=True)
        arrays = [block.reshape((*flat.shape[:-1], *shape))[()] for block, shape in blocks]
        return arrays[0] if self.keys is None else dict(zip(self.keys, arrays, strict=True))

    def label(self, position: int) -> str:
        """The name of one element of the flat vector, such as `beta[2]`."""
        if self.names is not None:
            return self.names[position]
        for key, shape in zip(self.keys or [self.stem], self.shapes, strict=True):
            if position < math.prod(shape):
                index = ", ".join(map(str, np.unravel_index(position, shape))) if shape else ""
                return f"{key}[{index}]" if shape else str(key)
            position -= math.prod(shape)
        raise IndexError("no such element")


def reported_point(evaluation: Evaluation, names: Sequence[str] | None) -> Any:
    """The points as results report them: with derived quantities, one dict of everything."""
    point, derived = evaluation.point, evaluation.derived
    if not derived:
        return point
    if not isinstance(point, Mapping):
        point = dict(zip(names, point.T, strict=True)) if names else {"x": point}
    if clash := point.keys() & derived.keys():
        raise DensityError(f"derived quantities {sorted(clash)} have the names of parameters")
    return {**point, **derived}


@dataclass(frozen=True, eq=False)
class Integrand:
    """The outputs of `function`, or the reported point if that is None, as flat rows.

    `log_volume` is set for a plain integral, whose density is constant and needs no estimate.
    `fixed` marks the outputs that are fixed parameters.
    """

    function: UserFunction | None
    layout: Layout
    point_layout: Layout
    names: tuple[str, ...] | None
    fixed: np.ndarray
    log_volume: float | None = None

    @classmethod
    def examine(
        cls, target: Target, f: Callable[[Any], Any] | None, probes: Evaluation
    ) -> "Integrand":
        """Learn the shapes of the outputs, and whether they can be compiled, at usable `probes`."""
        point_layout = Layout.of(reported_point(probes, target.names), target.names)
        widths = np.diff(target.model.space.bounds).ravel()
        if f is None:
            fixed = np.isin(np.arange(point_layout.size), np.flatnonzero(widths == 0))
            return cls(None, point_layout, point_layout, target.names, fixed)
        plain_integral = target.model.function is None
        function = UserFunction(f, target.vectorized and plain_integral)
        function, called = examine(function, _argument(probes), target, "integrand")
        if called.outputs is None:
            raise called.failure or DensityError("f gave no value")
        layout = Layout.of(called.outputs, stem="f")
        if not layout.size:
            raise DensityError("f returns no numbers")
        if layout.size > MAX_OUTPUTS:
            raise DensityError(
                f"f returns {layout.size:,} numbers, and the limit is {MAX_OUTPUTS:,}; integrate "
                "them in parts, passing the first result's transport= to the later calls"
            )
        log_volume = float(np.log(widths[widths > 0]).sum()) if plain_integral else None
        fixed = np.zeros(layout.size, bool)
        return cls(function, layout, point_layout, target.names, fixed, log_volume)

    @property
    def compiled(self) -> bool:
        """Whether evaluation runs none of the user's Python code."""
        return self.function is None or self.function.recorded is not None

    @property
    def seconds(self) -> float:
        """The modelled cost of one point."""
        own = _SECONDS_PER_OUTPUT * self.layout.size
        return own + (self.function.seconds if self.function else 0.0)

    def row_blocks(self, wanted: np.ndarray) -> list[np.ndarray]:
        """The indices of the `wanted` rows, in blocks whose outputs take bounded memory."""
        # A power of two, like the chunks of a compiled f, which would otherwise be padded.
        step = 2 ** int(math.log2(max(_BLOCK_ELEMENTS // self.layout.size, 8)))
        rows = np.flatnonzero(wanted)
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def points(self, evaluation: Evaluation, rows: Any) -> np.ndarray:
        """Some rows of the reported points, flattened."""
        point = reported_point(evaluation, self.names)
        if isinstance(point, Mapping):
            return self.point_layout.flatten({key: rows_of(point[key], rows) for key in point})
        return self.point_layout.flatten(point[rows])

    def __call__(self, evaluation: Evaluation, rows: Any, deadline: float = math.inf) -> Called:
        """The outputs (len(rows), size) at some rows of an evaluation; NaN where f failed."""
        if self.function is None:
            return Called(self.points(evaluation, rows), 0)
        called = self.function(rows_of(_argument(evaluation), rows), deadline)
        if called.outputs is None:
            return called._replace(outputs=np.full((len(rows), self.layout.size), np.nan))
        return called._replace(outputs=self.layout.flatten(called.outputs))


def _argument(evaluation: Evaluation) -> Any:
    point = evaluation.point
    return {**point, **evaluation.derived} if isinstance(point, Mapping) else point


def _arrays(batch: Any) -> list[np.ndarray]:
    values = batch.values() if isinstance(batch, Mapping) else [batch]
    return [_as_array(value) for value in values]


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and len({np.shape(leaf) for leaf in jax.tree.leaves(value)}) == 1:
        return np.stack([_as_array(element) for element in value], axis=1)
    raise DensityError(
        f"outputs must be a number, an array or a flat dict of those, got {type(value).__name__}"
    )
