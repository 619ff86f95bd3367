"""Noticing code that catches the exceptions by which JAX refuses to trace it.

Such code takes its fallback under tracing, so the trace is another function. Comparing values
cannot rule that out, because the two may differ in a small region only.

A caught exception leaves no mark, on the trace or anywhere else, and JAX raises plain TypeErrors
as well as its own classes. Only the interpreter sees them all, and Python 3.11 tells only a trace
function. That one is set for this thread alone, while the user's function is being traced.
"""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_REFUSALS = (TypeError, ValueError, IndexError, AttributeError, NotImplementedError)


@contextmanager
def refusals_seen() -> Iterator[list[str]]:
    """Collect the refusals that reach the user's code in this block, caught there or not."""
    seen: list[str] = []

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if _expects_tracers(frame):
            return None
        frame.f_trace_lines = False
        return on_event

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and _is_refusal(argument[1], argument[2]):
            seen.append(argument[0].__name__)
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield seen
    finally:
        sys.settrace(previous)


def _expects_tracers(frame: FrameType) -> bool:
    """Python's own modules, JAX and the libraries built on it catch such exceptions by design."""
    file = frame.f_code.co_filename
    if "site-packages" in file or "dist-packages" in file:
        return _is_in_jax(frame) or "jax" in frame.f_globals or "jnp" in frame.f_globals
    return file.startswith((_STANDARD_LIBRARY, "<frozen"))


def _is_refusal(error: BaseException, stack: Any) -> bool:
    if not isinstance(error, _REFUSALS):
        return False
    if any(_is_in_jax(frame) for frame, _ in traceback.walk_tb(stack)):
        return True
    cause = error.__cause__  # NumPy wraps the refusal to be stored in an array
    return cause is not None and _is_refusal(cause, cause.__traceback__)


def _is_in_jax(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("jax.")
