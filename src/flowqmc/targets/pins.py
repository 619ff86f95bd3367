"""Keeping our float64 programs and the user's float32 ones from spoiling each other.

For as long as any program holds a NumPy array that it captured, JAX gives that array the same
precision in every other program: the array is pinned. One that the user pinned would reach us
rounded, and one that we pinned would make the user's next compilation fail. Programs live on in
JAX's caches, so only emptying those removes a pin. That costs the user compilations, and so is
done only when there is reason to.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

Value = TypeVar("Value")

_pinned = threading.Event()  # one for the process, as JAX's caches are


def note() -> None:
    """Record that a program of the user's may now hold its data in float64."""
    _pinned.set()


def remove_all() -> None:
    """Drop every program that JAX has cached, and those that only a traceback still holds."""
    jax.clear_caches()
    gc.collect()


@contextmanager
def released() -> Iterator[None]:
    """A block that leaves none of our pins behind."""
    try:
        yield
    finally:
        if _pinned.is_set():
            _pinned.clear()
            remove_all()


def watch(constants: Iterable[Any]) -> list[weakref.ref[np.ndarray]]:
    """References to those `constants` that wrap a user's array; each lives as long as its pin."""
    unshared = _owners_of_base(np.empty(1).view())
    arrays = (c for c in constants if isinstance(c, np.ndarray) and c.base is not None)
    return [weakref.ref(array) for array in arrays if _owners_of_base(array) > unshared]


def stages_programs(call: Callable[[], Value]) -> tuple[Value, bool]:
    """The value of `call()`, and whether JAX made any program meanwhile."""
    events: list[str] = []

    def listener(event: str, duration_secs: float, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        return call(), bool(events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def _owners_of_base(view: np.ndarray) -> int:
    return sys.getrefcount(view.base)
