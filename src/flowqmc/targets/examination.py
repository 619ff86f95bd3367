"""Deciding whether a user's function may be replaced by its trace."""

import threading
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from flowqmc.targets.calls import Called, UserFunction, rows_of
from flowqmc.targets.tracing import Trace

_MOST_OWNERS = 8  # each holds compiled programs and a copy of the user's data


class _Verified(NamedTuple):
    """A trace that passed. The function may refer to the owner, so it is held weakly too."""

    function: weakref.ref[Any]
    recorded: Trace
    written_in_jax: bool


# By owner and role, with the most recently used owner last.
_verified: weakref.WeakKeyDictionary[Any, dict[str, _Verified]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def examine(
    function: UserFunction, probes: Any, owner: Any, role: str
) -> tuple[UserFunction, Called]:
    """`function`, traced if that is safe, and its outputs at a batch of `probes`.

    If it still gives the trace that it last gave in this `role` for `owner`, that one is used
    again, with all that was compiled from it.
    """
    remembered = _remembered(owner)
    known = remembered.pop(role, None)
    if (
        known
        and known.function() is function.function
        and _repeats(function, probes, known.recorded)
    ):
        function = replace(function, recorded=known.recorded, written_in_jax=known.written_in_jax)
        called = function(probes)
    else:
        function, called = _examine_afresh(function, probes)
    if function.recorded is not None:
        with suppress(TypeError):  # not every callable can be referred to weakly
            reference = weakref.ref(function.function)
            remembered[role] = _Verified(reference, function.recorded, function.written_in_jax)
    return function, called


def _examine_afresh(plain: UserFunction, probes: Any) -> tuple[UserFunction, Called]:
    """Code that keeps state can give other values under tracing, so compare with plain calls."""
    if plain.written_in_jax:
        if traced := _traced_on_trust(plain, probes):
            return traced, traced(probes)
        plain = plain.untraced()
    # A plain call comes first, so that any state is built from numbers and not from tracers.
    first = rows_of(probes, slice(1))
    try:
        glance = plain(first)
    except AttributeError:  # JAX code may need what only its own arrays have, such as `.at`
        if traced := _traced_on_trust(plain, probes):
            return traced, traced(probes)
        raise
    recorded = plain.trace(probes)
    if recorded is None or not recorded.reads_its_argument:
        return plain, _counting(glance, plain(probes))
    traced = replace(plain, recorded=recorded, written_in_jax=glance.in_jax)
    # Plain calls of JAX code are slow, and one value that is a number tells enough of it.
    is_telling = all(np.isfinite(a).all() for a in jax.tree.leaves(glance.outputs))
    if glance.in_jax and is_telling and _agree(traced(first), glance, 1e-11):
        return traced, traced(probes)
    called = plain(probes)
    in_jax = glance.in_jax or called.in_jax
    # Compiled JAX code rounds differently, which ill-conditioned probes can magnify. Noise
    # that small would pass for rounding, but it changes the program from trace to trace.
    tolerance = 1e-3 if in_jax or recorded.rounds_to_float32 else 1e-7
    if _agree(traced(probes), called, tolerance) and _repeats(plain, probes, recorded):
        return replace(traced, written_in_jax=in_jax), _counting(glance, called)
    return plain, _counting(glance, called)


def _traced_on_trust(function: UserFunction, probes: Any) -> UserFunction | None:
    """JAX code with its trace, if it has one that repeats."""
    recorded = function.trace(probes)
    if recorded is None or not _repeats(function, probes, recorded):
        return None
    return replace(function, recorded=recorded, written_in_jax=True)


def _repeats(function: UserFunction, probes: Any, recorded: Trace) -> bool:
    """Whether a new trace is the same as `recorded`."""
    again = function.trace(probes)
    return again is not None and again.same_as(recorded)


def _agree(compiled: Called, plain: Called, tolerance: float) -> bool:
    """Whether the outputs are the same, wherever the plain ones are numbers."""
    actual, expected = compiled.outputs, plain.outputs
    return jax.tree.structure(actual) == jax.tree.structure(expected) and all(
        a.shape == b.shape and np.all(np.isclose(a, b, tolerance, tolerance) | np.isnan(b))
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    )


def _counting(earlier: Called, called: Called) -> Called:
    return called._replace(calls=earlier.calls + called.calls)


def _remembered(owner: Any) -> dict[str, _Verified]:
    with _lock:
        remembered = _verified[owner] = _verified.pop(owner, {})
        for older in list(_verified)[:-_MOST_OWNERS]:
            del _verified[older]
    return remembered
