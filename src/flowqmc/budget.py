"""Limits on density evaluations and on time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Value = TypeVar("Value")


class OutOfBudget(Exception):
    """The work asked for does not fit. `reason` names the limit; `calls` were made in vain."""

    def __init__(self, reason: str, calls: int = 0) -> None:
        super().__init__(reason, calls)
        self.reason = reason
        self.calls = calls


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in a batch, of which `calls` had been made."""

    def __init__(self, calls: int = 0) -> None:
        super().__init__(calls)
        self.calls = calls


class Budget:
    """Counts the evaluations of one call, and refuses work beyond its limits."""

    def __init__(
        self, max_evaluations: int | None = None, max_seconds: float | None = None
    ) -> None:
        self.evaluations = 0
        self.interrupted = False
        self._in_overtime = False
        self.max_evaluations = math.inf if max_evaluations is None else max_evaluations
        self.granted = self.max_evaluations  # whatever share of it the current phase has
        self.started = time.time()
        self.deadline = math.inf if max_seconds is None else self.started + max_seconds

    @property
    def evaluations_left(self) -> float:
        """How many more evaluations are allowed; infinite without a limit."""
        return self.max_evaluations - self.evaluations

    @property
    def seconds_left(self) -> float:
        """The time to the deadline; infinite without one."""
        return self.deadline - time.time()

    def require(self, evaluations: int = 0, seconds: float = 0.0) -> None:
        """Raise `OutOfBudget` unless that much is left."""
        if self.interrupted and not self._in_overtime:
            raise OutOfBudget("interrupted")
        if evaluations > self.evaluations_left:
            raise OutOfBudget("max_evaluations")
        if seconds > self.seconds_left:
            raise OutOfBudget("max_seconds")

    @contextmanager
    def share(self, share: float) -> Iterator[None]:
        """Run a block on a `share` of what is left."""
        limits = self.max_evaluations, self.deadline
        self.max_evaluations = self.evaluations + share * self.evaluations_left
        self.deadline = time.time() + share * self.seconds_left
        try:
            yield
        finally:
            self.max_evaluations, self.deadline = limits

    @contextmanager
    def phase(self, share: float = 1.0) -> Iterator[None]:
        """The same, where running out, or Ctrl-C, ends just the block."""
        try:
            with self.share(share):
                yield
        except OutOfBudget:
            pass
        except KeyboardInterrupt:
            self.interrupted = True

    @contextmanager
    def reserving(self, evaluations: int) -> Iterator[None]:
        """Keep some evaluations back from a block."""
        self.max_evaluations -= evaluations
        try:
            yield
        finally:
            self.max_evaluations += evaluations

    def insist(self, work: Callable[[], Value], seconds: float) -> Value:
        """Do in `overtime` what no estimate can be had without; only a second Ctrl-C stops it."""
        while True:
            try:
                with self.overtime(seconds):
                    return work()
            except KeyboardInterrupt:
                if self.interrupted:
                    raise
                self.interrupted = True

    @contextmanager
    def overtime(self, seconds: float) -> Iterator[None]:
        """Give a block that must finish at least `seconds`, even after the deadline or Ctrl-C."""
        before = self.deadline, self._in_overtime
        self.deadline, self._in_overtime = max(self.deadline, time.time() + seconds), True
        try:
            yield
        finally:
            self.deadline, self._in_overtime = before
