"""Calling a user's function on batches: compiled if it has a trace, and else plainly."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from flowqmc.budget import Interrupted, OutOfBudget
from flowqmc.errors import DensityError
from flowqmc.execution import SentOnce
from flowqmc.execution.chunks import in_chunks
from flowqmc.execution.precision import float64
from flowqmc.targets.tracing import Trace, trace

_PLAIN_SECONDS = 3e-4
_VECTORIZED_SECONDS = 1e-4
_DEADLINE_CHECKS = 8


class Called(NamedTuple):
    """Stacked outputs, NaN in the rows that `raised`, and None if all of them did."""

    outputs: Any
    calls: int
    failure: Exception | None = None
    in_jax: bool = False
    raised: np.ndarray | bool = False


@dataclass(frozen=True, eq=False)
class UserFunction(SentOnce):
    """A function of one point, or of a batch if `vectorized`, that returns a pytree of arrays.

    One that is known to be `written_in_jax` is spared plain calls, which compile every operation.
    """

    function: Callable[[Any], Any]
    vectorized: bool = False
    recorded: Trace | None = field(default=None, repr=False)
    written_in_jax: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A trace cannot be pickled, so a worker makes its own."""
        example = self.recorded and self.recorded.example
        return self._traced_again, (self.function, self.vectorized, example, self.written_in_jax)

    @classmethod
    def _traced_again(
        cls, function: Callable[[Any], Any], vectorized: bool, example: Any, in_jax: bool
    ) -> "UserFunction":
        at_one_point = cls(function, vectorized)._at_one_point
        recorded = None if example is None else trace(at_one_point, example)
        return cls(function, vectorized, recorded, in_jax)

    @property
    def seconds(self) -> float:
        """The modelled cost of one point. Code that we cannot see into is taken to be costly."""
        if self.recorded is not None:
            return self.recorded.seconds
        return _VECTORIZED_SECONDS if self.vectorized else _PLAIN_SECONDS

    def trace(self, batch: Any) -> Trace | None:
        """A new trace, for points like those of `batch`; None if the function has none."""
        return trace(self._at_one_point, rows_of(batch, 0))

    def untraced(self) -> "UserFunction":
        """The same function, to be called plainly."""
        return UserFunction(self.function, self.vectorized)

    def __call__(self, batch: Any, deadline: float = math.inf) -> Called:
        if self.recorded is None:
            return self.call_plainly(batch, deadline)
        return Called(in_chunks(self.recorded.batched, batch, self.recorded.chunk), _length(batch))

    def call_plainly(self, batch: Any, deadline: float = math.inf) -> Called:
        """Call the function itself, on copies of the points, without tracing."""
        count = _length(batch)
        pieces: Iterable[int | slice] = range(count)
        if self.vectorized:
            # Short of a deadline, a vectorized function gets the whole batch at once.
            step = count if deadline == math.inf else -(-count // _DEADLINE_CHECKS)
            pieces = (slice(start, min(start + step, count)) for start in range(0, count, step))
        calls = _PlainCalls(self.function, batch, deadline)
        try:
            with float64(), np.errstate(all="ignore"):
                for rows in pieces:
                    calls.make(rows)
        except KeyboardInterrupt:
            raise Interrupted(calls.made) from None
        return calls.outcome

    def _at_one_point(self, point: Any) -> Any:
        if not self.vectorized:
            return _in_order(self.function(point))
        batch = jax.tree.map(lambda leaf: leaf[None], point)
        return rows_of(_in_order(self.function(batch)), 0)


@dataclass(frozen=True, eq=False)
class NativeFunction(UserFunction):
    """An adapter's `function(batch, deadline) -> Called`, around code that is already compiled.

    Attributes:
        cost: the modelled seconds of one point.
        density_only: a quicker function that gives no outputs but the log density.
    """

    function: Callable[..., Any]
    vectorized: bool = True
    cost: float = _VECTORIZED_SECONDS
    density_only: "NativeFunction | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), cost=self.cost, density_only=self.density_only), (self.function,)

    @property
    def seconds(self) -> float:
        return self.cost

    def trace(self, batch: Any) -> None:
        return None

    def untraced(self) -> UserFunction:
        return self

    def call_plainly(self, batch: Any, deadline: float = math.inf) -> Called:
        return self.function(batch, deadline)


class _PlainCalls:
    """Calls at the rows of a batch. Outputs are copied at once, in case a buffer is reused."""

    def __init__(self, function: Callable[[Any], Any], batch: Any, deadline: float) -> None:
        self.made = 0
        self._function, self._batch, self._deadline = function, batch, deadline
        self._inputs, self._input_structure = jax.tree.flatten(batch)
        self._raised = np.zeros(_length(batch), bool)
        self._failure: Exception | None = None
        self._in_jax = False
        self._arrays: list[np.ndarray] = []
        self._structure: Any = None
        self._columns: dict[Any, np.ndarray] = {}  # the arrays by key, if outputs are a flat dict

    @property
    def outcome(self) -> Called:
        outputs = None if self._structure is None else self._structure.unflatten(self._arrays)
        return Called(outputs, self.made, self._failure, self._in_jax, self._raised)

    def make(self, rows: int | slice) -> None:
        """One call. If a batch raises, its points are tried alone, and are counted just once."""
        if time.time() > self._deadline:
            raise OutOfBudget("max_seconds", self.made)
        first, size = (rows, 1) if isinstance(rows, int) else (rows.start, rows.stop - rows.start)
        argument = self._input_structure.unflatten([leaf[rows].copy() for leaf in self._inputs])
        self.made += size
        try:
            outputs = self._function(argument)
        except Exception as error:
            failure = error
        else:
            if not self._store_floats(rows, outputs):
                self._store(rows, outputs)
            return
        if size > 1:
            self.made -= size
            for row in range(first, first + size):
                self.make(slice(row, row + 1))
        else:
            failure.add_note(f"Raised at the point {describe(rows_of(self._batch, first))}")
            self._raised[first], self._failure = True, self._failure or failure
        if not _is_numerical(failure):
            raise failure

    def _store_floats(self, rows: int | slice, outputs: Any) -> bool:
        """The usual outputs, without `_store`'s checks, which cost more than many a function."""
        columns = self._columns
        if not (columns and type(outputs) is dict and outputs.keys() == columns.keys()):
            return False
        for key, value in outputs.items():
            if isinstance(value, float):
                fits = type(rows) is int and columns[key].ndim == 1
            else:
                is_real = type(value) is np.ndarray and value.dtype.kind == "f"
                fits = is_real and value.shape == columns[key][rows].shape
            if not fits:
                return False
            columns[key][rows] = value
        return True

    def _store(self, rows: int | slice, outputs: Any) -> None:
        leaves, structure = jax.tree.flatten(_in_order(outputs))
        values = [_as_numbers(leaf) for leaf in leaves]
        is_batch = isinstance(rows, slice)
        if is_batch and rows.stop - rows.start == 1:  # SciPy squeezes a batch of one
            values = [np.atleast_1d(value) for value in values]
        if self._structure is None:
            self._in_jax = any(isinstance(leaf, jax.Array) for leaf in leaves)
            self._structure, count = structure, len(self._raised)
            self._arrays = [np.full((count, *value.shape[is_batch:]), np.nan) for value in values]
            stacked = structure.unflatten(self._arrays)
            if isinstance(stacked, dict) and all(type(a) is np.ndarray for a in stacked.values()):
                self._columns = stacked
        if structure != self._structure:
            raise DensityError("outputs must have the same keys and shapes at every point")
        for array, value in zip(self._arrays, values, strict=True):
            if value.shape != array[rows].shape:
                raise DensityError(
                    f"expected an output of shape {array[rows].shape}, got {value.shape}: outputs "
                    "must keep their shapes, with one row per point if vectorized"
                )
            array[rows] = value


def _is_numerical(error: Exception) -> bool:
    """Whether this is how numerical code fails far from the mass.

    Such a point counts as NaN, and the exception is raised later if the point turns out to matter.
    """
    is_mistake = isinstance(error, NotImplementedError | RecursionError)
    return isinstance(error, ArithmeticError | ValueError | RuntimeError) and not is_mistake


def _in_order(outputs: Any) -> Any:
    """Outputs whose keys keep the user's order; JAX would sort those of a plain dict."""
    if not isinstance(outputs, Mapping):
        return outputs
    return OrderedDict((key, _in_order(value)) for key, value in outputs.items())


def _as_numbers(output: Any) -> np.ndarray:
    array = np.asarray(output)
    if array.dtype.kind == "c":
        raise TypeError("complex outputs are not supported; return their two parts apart")
    if array.dtype.kind in "SU":
        raise TypeError(f"outputs must be numbers, got {output!r}")
    return array


def rows_of(batch: Any, rows: Any) -> Any:
    """The same rows of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def describe(point: Any) -> str:
    """A point as a message shows it."""
    if isinstance(point, dict):
        return ", ".join(f"{name}={describe(value)}" for name, value in point.items())
    return np.array2string(np.asarray(point), precision=8, threshold=20, separator=", ")


def _length(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])
