"""Tracing a user's function once, and compiling it for batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun, ClosedJaxpr

# Rough costs on one core. They steer choices, which must not depend on the clock.
_SECONDS_PER_ELEMENT = 3e-10
_SECONDS_PER_PRODUCT = 5e-11
_SLOW_ELEMENTWISE = {"exp", "log", "log1p", "expm1", "pow", "tanh", "sin", "cos", "logistic"}
_SLOW_ELEMENTWISE |= {"erf", "erfc", "lgamma", "cholesky", "triangular_solve", "lu", "eigh"}
_SLOW_FACTOR = 10
_ASSUMED_LOOP_TURNS = 50
_CHUNK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**26}
_LARGEST_CHUNK = {"cpu": 1024, "accelerator": 2**16}


@dataclass(frozen=True, eq=False)
class Trace:
    """A function of one pytree, recorded as a JAX program, with the arrays that it captured."""

    program: Jaxpr
    constants: list[Any]
    output_structure: Any

    def apply(self, constants: list[Any], argument: Any) -> Any:
        """Run the program; passing `constants` in keeps large data out of the compiled code."""
        outputs = jaxpr_as_fun(ClosedJaxpr(self.program, constants))(*jax.tree.leaves(argument))
        return jax.tree.unflatten(self.output_structure, outputs)

    def same_as(self, other: "Trace") -> bool:
        """Whether both record the same program on the same data."""
        return str(self.program) == str(other.program) and all(
            np.array_equal(a, b, equal_nan=True)
            for a, b in zip(self.constants, other.constants, strict=True)
        )

    @property
    def seconds(self) -> float:
        """The modelled cost of one point."""
        return sum(turns * _seconds(equation) for equation, turns in _equations(self.program))

    @property
    def chunk(self) -> int:
        """The batch size at which the largest intermediate array still fits the cache."""
        equations = [equation for equation, _ in _equations(self.program)]
        largest = max((_size(v) for equation in equations for v in equation.outvars), default=1)
        return chunk_size(largest)


def chunk_size(elements_per_point: int) -> int:
    """A power-of-two batch size that suits the device."""
    device = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    fitting = 2 ** int(math.log2(max(_CHUNK_ELEMENTS[device] // max(elements_per_point, 1), 8)))
    return min(fitting, _LARGEST_CHUNK[device])


def trace(function: Callable[[Any], Any], example: Any) -> Trace | None:
    """Record `function`, or return None if it is not a pure JAX function of its argument."""
    try:
        # A new function object each time, or JAX would answer from a cache that may be stale.
        closed, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(example)
    except Exception:
        return None
    equations = [equation for equation, _ in _equations(closed.jaxpr)]
    if any("callback" in equation.primitive.name for equation in equations):
        return None
    # JAX remembers the precision of a captured NumPy array for as long as its wrapper lives, so
    # holding on to the original would break the user's own float32 programs.
    constants = [
        jax.device_put(np.array(c)) if isinstance(c, np.ndarray) else c for c in closed.consts
    ]
    return Trace(closed.jaxpr, constants, jax.tree.structure(shapes))


def in_chunks(compiled: Callable[[Any], Any], batch: Any, chunk: int) -> Any:
    """Apply a compiled batch function to any number of rows, at a single compiled size."""
    rows = len(jax.tree.leaves(batch)[0])
    if rows % chunk:
        padded = np.minimum(np.arange(rows + -rows % chunk), rows - 1)
        batch = jax.tree.map(lambda leaf: leaf[padded], batch)
    with jax.enable_x64(True):
        pieces = [
            compiled(jax.tree.map(lambda leaf, start=start: leaf[start : start + chunk], batch))
            for start in range(0, rows, chunk)
        ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:rows], *pieces)


def _equations(program: Jaxpr, turns: int = 1) -> Iterator[tuple[Any, int]]:
    """Every innermost operation, with the number of times that it runs."""
    for equation in program.eqns:
        values = [v for p in equation.params.values() for v in (p if type(p) is tuple else [p])]
        inner = [getattr(v, "jaxpr", v) for v in values if isinstance(v, Jaxpr | ClosedJaxpr)]
        if not inner:
            yield equation, turns
        loops = _ASSUMED_LOOP_TURNS if equation.primitive.name == "while" else 1
        for body in inner:
            yield from _equations(body, turns * equation.params.get("length", loops))


def _seconds(equation: Any) -> float:
    size = max((_size(v) for v in equation.outvars), default=0)
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return size * depth * _SECONDS_PER_PRODUCT
    slow = equation.primitive.name in _SLOW_ELEMENTWISE
    return size * _SECONDS_PER_ELEMENT * (_SLOW_FACTOR if slow else 1)


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
