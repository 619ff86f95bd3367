"""Calling a user's function on batches: compiled where that gives the same values, else plainly."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from flowqmc.budget import OutOfBudget
from flowqmc.errors import DensityError
from flowqmc.targets.tracing import Trace, in_chunks, trace

# How numerical code fails far from the mass. Such a point counts as NaN, and the exception is
# raised later if the point turns out to matter.
NUMERICAL_FAILURES = (ArithmeticError, ValueError, RuntimeError)

_PLAIN_SECONDS = 3e-4
_VECTORIZED_SECONDS = 1e-4
_DEADLINE_CHECKS = 8


class Called(NamedTuple):
    """Stacked outputs, NaN where the function raised, and None if it always did."""

    outputs: Any
    calls: int
    failure: Exception | None = None
    in_jax: bool = False


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A function of one point, or of a batch if `vectorized`, that returns a pytree of arrays."""

    function: Callable[[Any], Any]
    vectorized: bool = False
    recorded: Trace | None = field(default=None, repr=False)
    written_in_jax: bool = False

    @property
    def seconds(self) -> float:
        """The modelled cost of one point. Code that we cannot see into is taken to be costly."""
        if self.recorded is not None:
            return self.recorded.seconds
        return _VECTORIZED_SECONDS if self.vectorized else _PLAIN_SECONDS

    def examined(self, probes: Any) -> tuple["UserFunction", Called]:
        """This function, traced if that is safe, and its outputs at a batch of `probes`.

        Code that catches its own exceptions or keeps state can give other values under tracing,
        so a trace must reproduce the plain calls.
        """
        with jax.enable_x64(True):
            recorded = trace(self._at_one_point, rows_of(probes, 0), self.recorded)
        if recorded is not None and recorded is self.recorded:
            return self, self(probes)
        plain = UserFunction(self.function, self.vectorized)
        if recorded is None or not recorded.reads_its_argument:
            return plain, plain(probes)
        first = rows_of(probes, slice(1))
        called = plain(first)
        traced = UserFunction(self.function, self.vectorized, recorded, called.in_jax)
        # Plain calls of JAX code are slow, and one value that is a number tells enough of it.
        if called.in_jax and all(np.isfinite(a).all() for a in jax.tree.leaves(called.outputs)):
            if traced.reproduces(called.outputs, first):
                return traced, traced(probes)
        called = plain(probes)
        agrees = called.outputs is not None and traced.reproduces(called.outputs, probes)
        return traced if agrees else plain, called

    def reproduces(self, expected: Any, batch: Any) -> bool:
        """Whether the outputs at `batch` are `expected`, wherever those are numbers."""
        actual = self(batch).outputs
        if jax.tree.structure(actual) != jax.tree.structure(expected):
            return False
        # Compiled JAX code rounds differently, which ill-conditioned probes can magnify.
        tolerance = 1e-3 if self.written_in_jax else 1e-7
        return all(
            a.shape == b.shape and np.all(np.isclose(a, b, tolerance, tolerance) | np.isnan(b))
            for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        )

    def __call__(self, batch: Any, deadline: float = math.inf) -> Called:
        if self.recorded is None:
            return self.call_plainly(batch, deadline)
        return Called(in_chunks(self._compiled, batch, self.recorded.chunk), _length(batch))

    def call_plainly(self, batch: Any, deadline: float = math.inf) -> Called:
        """Call the function itself, on copies of the points, without tracing."""
        count = _length(batch)
        leaves, structure = jax.tree.flatten(batch)
        # Short of a deadline, a vectorized function gets the whole batch at once.
        step = count if deadline == math.inf else -(-count // _DEADLINE_CHECKS)
        pending: list[Any] = list(range(count))
        if self.vectorized:
            pending = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        pending.reverse()
        stack, calls, failure = _Stack(count), 0, None
        with jax.enable_x64(True), np.errstate(all="ignore"):
            while pending:
                if time.time() > deadline:
                    raise OutOfBudget("max_seconds", calls)
                rows = pending.pop()
                size = rows.stop - rows.start if self.vectorized else 1
                calls += size
                try:
                    outputs = self.function(structure.unflatten([a[rows].copy() for a in leaves]))
                except Exception as error:
                    if size > 1 and isinstance(error, NUMERICAL_FAILURES):
                        pending += [slice(i, i + 1) for i in range(rows.start, rows.stop)]
                        continue
                    first = rows.start if self.vectorized else rows
                    error.add_note(f"Raised at the point {describe(rows_of(batch, first))}")
                    if not isinstance(error, NUMERICAL_FAILURES):
                        raise
                    failure = failure or error
                else:
                    stack.put(rows, outputs)
        return Called(stack.outputs, calls, failure, stack.in_jax)

    def _at_one_point(self, point: Any) -> Any:
        if not self.vectorized:
            return self.function(point)
        return rows_of(self.function(jax.tree.map(lambda leaf: leaf[None], point)), 0)

    @cached_property
    def _compiled(self) -> Callable[[Any], Any]:
        assert self.recorded is not None
        return jax.tree_util.Partial(
            jax.jit(jax.vmap(self.recorded.apply, (None, 0))), self.recorded.constants
        )


class _Stack:
    """Rows of outputs gathered into arrays, copied at once in case the function reuses a buffer."""

    def __init__(self, count: int) -> None:
        self.in_jax = False
        self._count = count
        self._arrays: list[np.ndarray] = []
        self._structure: Any = None

    def put(self, rows: int | slice, outputs: Any) -> None:
        leaves, structure = jax.tree.flatten(outputs)
        if self._structure is None:
            if any(np.iscomplexobj(leaf) for leaf in leaves):
                raise TypeError("complex outputs are not supported; return their two parts apart")
            self.in_jax = any(isinstance(leaf, jax.Array) for leaf in leaves)
            self._structure = structure
            skip = isinstance(rows, slice)
            self._arrays = [np.full((self._count, *np.shape(a)[skip:]), np.nan) for a in leaves]
        for array, leaf in zip(self._arrays, leaves, strict=False):
            if structure != self._structure or np.shape(leaf) != array[rows].shape:
                raise DensityError(
                    f"expected an output of shape {array[rows].shape}, got {np.shape(leaf)}: "
                    "outputs must keep their shapes and keys, with one row per point if vectorized"
                )
            array[rows] = leaf

    @property
    def outputs(self) -> Any:
        return None if self._structure is None else self._structure.unflatten(self._arrays)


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
