"""Tracing a user's function once, and compiling it for batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from flowqmc.execution.chunks import chunk_size
from flowqmc.execution.compiling import jit
from flowqmc.execution.precision import float64
from flowqmc.targets.swallowing import refusals_seen

# Rough costs on one core. They steer choices, which must not depend on the clock.
_SECONDS_PER_ELEMENT = 3e-10
_SECONDS_PER_PRODUCT = 5e-11
_SLOW_ELEMENTWISE = {"exp", "log", "log1p", "expm1", "pow", "tanh", "sin", "cos", "logistic"}
_SLOW_ELEMENTWISE |= {"erf", "erfc", "lgamma", "cholesky", "triangular_solve", "lu", "eigh"}
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "eig", "svd", "qr", "geqrf", "schur"}
_SLOW_FACTOR = 10
_ASSUMED_LOOP_TURNS = 50


@dataclass(frozen=True, eq=False)
class Trace:
    """A function of one pytree, recorded as a JAX program, with the arrays that it captured."""

    program: Jaxpr
    constants: list[Any]
    literals: list[np.ndarray]  # copies, since a 0-d array in the program is still the user's own
    output_structure: Any
    example: Any  # the argument that it was recorded at
    programs: dict[Any, Any] = field(default_factory=dict)  # those built on this one, kept with it

    def apply(self, constants: list[Any], argument: Any) -> Any:
        """Run the program; passing `constants` in keeps large data out of the compiled code."""
        outputs = jaxpr_as_fun(ClosedJaxpr(self.program, constants))(*jax.tree.leaves(argument))
        return jax.tree.unflatten(self.output_structure, outputs)

    @cached_property
    def batched(self) -> Callable[[Any], Any]:
        """The compiled program, on `chunk` points at once."""
        compiled = jit(lambda data, rows: over_rows(partial(self.apply, data), rows, self))
        return partial(compiled, self.constants)

    def same_as(self, other: "Trace") -> bool:
        """Whether both record the same program on the same data."""
        if self.output_structure != other.output_structure:
            return False
        if str(self.program) != str(other.program):
            return False
        mine, theirs = ([*t.constants, *t.literals, *_captured(t.program)] for t in (self, other))
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(mine, theirs, strict=True))

    @property
    def reads_its_argument(self) -> bool:
        """False for a constant program, the mark of code that swallowed the tracer's exception."""
        reached = {id(variable) for variable in self.program.invars}
        for equation in self.program.eqns:
            if any(id(variable) in reached for variable in equation.invars):
                reached.update(id(variable) for variable in equation.outvars)
        return any(id(variable) in reached for variable in self.program.outvars)

    @property
    def rounds_to_float32(self) -> bool:
        """Whether the program drops to single precision or less on its way."""
        return any(_narrows(equation) for equation, _ in _equations(self.program))

    @cached_property
    def factorises(self) -> bool:
        """Whether the program calls LAPACK."""
        return any(equation.primitive.name in _LAPACK for equation, _ in _equations(self.program))

    @cached_property
    def seconds(self) -> float:
        """The modelled cost of one point."""
        return sum(turns * _seconds(equation) for equation, turns in _equations(self.program))

    @cached_property
    def width(self) -> int:
        """The size of the largest intermediate array."""
        equations = [equation for equation, _ in _equations(self.program)]
        return max((_size(v) for equation in equations for v in equation.outvars), default=1)

    @cached_property
    def chunk(self) -> int:
        """The batch size that the program is compiled for."""
        return chunk_size(self.width, self.seconds)


def over_rows(function: Callable[[Any], Any], rows: Any, recorded: Trace | None) -> Any:
    """Map over a batch a function of one point that runs the `recorded` program.

    On the CPU a batched LAPACK call blocks one of XLA's threads until the others have helped it,
    so a few at once wait for ever. Programs with such calls take their points in turn.
    """
    if recorded is not None and recorded.factorises and jax.default_backend() == "cpu":
        return jax.lax.map(function, rows)
    return jax.vmap(function)(rows)


def trace(function: Callable[[Any], Any], example: Any) -> Trace | None:
    """Record `function`, or return None if it is not a pure JAX function of its argument."""
    with float64():
        try:
            with refusals_seen() as refusals:
                # A new function each time, or JAX would answer from a cache that may be stale.
                closed, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(example)
        except Exception:
            return None
        if refusals or any("callback" in eq.primitive.name for eq, _ in _equations(closed.jaxpr)):
            return None
        closed = _with_copies(closed)
        constants = [jax.device_put(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
    literals = [np.array(value) for value in _literals(closed.jaxpr)]
    return Trace(closed.jaxpr, constants, literals, jax.tree.structure(shapes), example)


def _with_copies(value: Any) -> Any:
    """A program, or one of its parameters, on arrays that the user cannot change."""
    if type(value) is tuple:
        return tuple(map(_with_copies, value))
    if isinstance(value, ClosedJaxpr):
        constants = [c.copy() if isinstance(c, np.ndarray) else c for c in value.consts]
        return ClosedJaxpr(_with_inner_copies(value.jaxpr), constants)
    return _with_inner_copies(value) if isinstance(value, Jaxpr) else value


def _with_inner_copies(value: Jaxpr) -> Jaxpr:
    """Apart from `_with_copies`, because from JAX 0.12 on every Jaxpr is a ClosedJaxpr too."""
    return value.replace(
        eqns=[
            equation.replace(params={k: _with_copies(v) for k, v in equation.params.items()})
            if any(True for body in _bodies(equation) for _ in _captured(body))
            else equation
            for equation in value.eqns
        ]
    )


def _equations(program: Jaxpr, turns: int = 1) -> Iterator[tuple[Any, int]]:
    """Every innermost operation, with the number of times that it runs."""
    for equation in program.eqns:
        bodies = _bodies(equation)
        if not bodies:
            yield equation, turns
        loops = _ASSUMED_LOOP_TURNS if equation.primitive.name == "while" else 1
        repeats = turns * equation.params.get("length", loops)
        for body in bodies:
            yield from _equations(getattr(body, "jaxpr", body), repeats)


def _captured(program: Any) -> Iterator[Any]:
    """The constants of a program and of all the programs nested in it."""
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        for body in _bodies(equation):
            yield from _captured(body)


def _literals(program: Any) -> Iterator[Any]:
    """The numbers that are written into a program and into those nested in it."""
    program = getattr(program, "jaxpr", program)
    operands = [variable for equation in program.eqns for variable in equation.invars]
    yield from (v.val for v in [*operands, *program.outvars] if isinstance(v, Literal))
    for equation in program.eqns:
        for body in _bodies(equation):
            yield from _literals(body)


def _bodies(equation: Any) -> list[Any]:
    values = [v for p in equation.params.values() for v in (p if type(p) is tuple else [p])]
    return [value for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]


def _seconds(equation: Any) -> float:
    size = max((_size(v) for v in equation.outvars), default=0)
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return size * depth * _SECONDS_PER_PRODUCT
    slow = equation.primitive.name in _SLOW_ELEMENTWISE
    return size * _SECONDS_PER_ELEMENT * (_SLOW_FACTOR if slow else 1)


def _narrows(equation: Any) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    old, new = equation.invars[0].aval, equation.outvars[0].aval
    is_narrow = jnp.issubdtype(new.dtype, jnp.floating) and new.dtype.itemsize < 8
    return is_narrow and old.dtype == np.float64 and not old.weak_type


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
