"""The results of expensive steps, filed under their inputs.

A run is deterministic, so it can be resumed by starting it again and answering each step that is
already done from the journal. A step whose inputs have changed is simply not found.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from flowqmc.budget import Budget
from flowqmc.storage.codec import digest

Value = TypeVar("Value")


class Entry(NamedTuple):
    """What is known of one step, or None; and the function that records more."""

    value: Any
    write: Callable[[Any], None]


class Journal:
    """Keeps `entries` and calls `changed` after each write. Without entries, it keeps nothing."""

    def __init__(
        self, entries: dict[str, Any] | None = None, changed: Callable[[], None] = lambda: None
    ) -> None:
        self._entries, self._changed = entries, changed

    @property
    def active(self) -> bool:
        """Whether anything is kept."""
        return self._entries is not None

    def entry(self, step: str, *inputs: Any) -> Entry:
        """The entry of `step` on `inputs`, which must be all that its outcome depends on."""
        entries = self._entries
        if entries is None:
            return Entry(None, lambda value: None)
        key = f"{step} {digest(inputs)}" if inputs else step

        def write(value: Any) -> None:
            entries[key] = value
            self._changed()

        return Entry(entries.get(key), write)

    def recall(
        self, step: str, inputs: tuple[Any, ...], budget: Budget, compute: Callable[[], Value]
    ) -> Value:
        """`compute()`, or else its recorded value, charged to `budget` as it was the first time."""
        if not self.active:
            return compute()
        entry, before = self.entry(step, *inputs), budget.evaluations
        if entry.value is None:
            value = compute()
            entry.write((copy.deepcopy(value), budget.evaluations - before))
            return value
        value, evaluations = entry.value
        budget.evaluations += evaluations
        return copy.deepcopy(value)
