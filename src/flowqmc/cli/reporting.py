"""How commands end: exit codes, and errors and warnings as short messages."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import typer

from flowqmc.cli.model_file import MODULE_NAME
from flowqmc.errors import UnreliableResultWarning

_INPUT_FAULTS = (ValueError, TypeError, OSError, ImportError)


class ExitCode(IntEnum):
    """The parser itself uses 2, for bad usage."""

    ERROR = 1
    UNRELIABLE = 3
    INTERRUPTED = 130


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, with one line for a fault in the input and a traceback for one in the model."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnreliableResultWarning)  # the result says so itself
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            try:
                return command(**options)
            except (typer.Exit, typer.BadParameter, BrokenPipeError):
                raise
            except KeyboardInterrupt:
                raise typer.Exit(ExitCode.INTERRUPTED) from None
            except Exception as error:
                _show(error)
                raise typer.Exit(ExitCode.ERROR) from None

    return run


def say(message: str) -> None:
    """Tell the user something, apart from the command's output."""
    print(message, file=sys.stderr)


def _show(error: Exception) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") != MODULE_NAME:
        frames = frames.tb_next
    if frames or isinstance(error, SyntaxError):
        traceback.print_exception(type(error), error, frames)
    elif isinstance(error, _INPUT_FAULTS):
        say("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
    else:
        traceback.print_exception(error)
