"""A progress line that shows on a terminal and stays out of logs."""

import sys
from types import TracebackType
from typing import Any


class Progress:
    """One bar for a job that goes through named phases.

    `enabled=None` shows it only when standard error is a terminal. It vanishes when the job ends.
    """

    def __init__(self, enabled: bool | None = None) -> None:
        self._enabled = (
            sys.stderr is not None and sys.stderr.isatty() if enabled is None else enabled
        )
        self._display: Any = None
        self._phase: tuple[str, Any] | None = None

    def __enter__(self) -> "Progress":
        if self._enabled:
            from rich import console, progress

            self._display = progress.Progress(
                progress.SpinnerColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.fields[detail]}", markup=False),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
            )
            self._display.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._display is not None:
            self._display.stop()

    def show(
        self, phase: str, done: float = 0, total: float | None = None, detail: str = ""
    ) -> None:
        """Report `done` units of `phase`; with a `total`, the time left is predicted too."""
        if self._display is None:
            return
        if self._phase is None or self._phase[0] != phase:
            if self._phase is not None:
                self._display.remove_task(self._phase[1])
            self._phase = phase, self._display.add_task(phase, total=total, detail=detail)
        self._display.update(self._phase[1], completed=done, total=total, detail=detail)
