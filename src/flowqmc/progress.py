"""A progress line that shows on a terminal and stays out of logs."""

import sys
from types import TracebackType
from typing import Any


class Progress:
    """One bar for a job that goes through named phases.

    `enabled=None` shows it only when standard error is a terminal. It vanishes when the job ends.
    If it is asked for in a log, each phase writes one line instead.
    """

    def __init__(self, enabled: bool | None = None) -> None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._enabled = on_terminal if enabled is None else enabled
        self._display: Any = None
        self._phase: str | None = None
        self._task: Any = None

    def __enter__(self) -> "Progress":
        if self._enabled:
            self._display = _live_display()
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
        is_new, self._phase = phase != self._phase, phase
        if self._display is None:
            if self._enabled and is_new:
                print(f"{phase}: {detail}" if detail else phase, file=sys.stderr, flush=True)
            return
        if is_new:
            if self._task is not None:
                self._display.remove_task(self._task)
            self._task = self._display.add_task(phase, total=total, detail=detail)
        self._display.update(self._task, completed=done, total=total, detail=detail)


def _live_display() -> Any:
    """A running bar, or None where the screen cannot be redrawn."""
    from rich import console, progress

    screen = console.Console(stderr=True)
    if not (screen.is_interactive or screen.is_jupyter):
        return None
    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeRemainingColumn(),
        console=screen,
        transient=True,
        # Otherwise what the user's code prints would leave a redirected standard output.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )
    display.start()
    return display
