"""Keeping a call's progress in a file, and taking it up again.

While a map is being fitted, the file holds a journal of the expensive steps, and a resumed call
replays them. Once the map is final, a snapshot replaces them, and the journal holds only the sums.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from flowqmc.errors import CheckpointError
from flowqmc.estimation.run import Extension, Run
from flowqmc.estimation.verdict import Level
from flowqmc.fitting.method import Method
from flowqmc.integration.snapshot import Snapshot
from flowqmc.maps.transport import Transport
from flowqmc.storage import format as stored
from flowqmc.storage.atomic import check_writable, remove_partial_files
from flowqmc.storage.codec import digest
from flowqmc.storage.journal import Journal
from flowqmc.targets.density import Density
from flowqmc.targets.fingerprint import Fingerprint
from flowqmc.targets.model import Evaluation

SECONDS_BETWEEN_SAVES = 3.0
SHARE_OF_TIME_SAVING = 0.05


@dataclass(eq=False)
class Checkpoint:
    """The contents of the file. `spent` counts the evaluations of the calls that have returned."""

    caller: str
    settings: dict[str, str]
    signature: np.ndarray
    entries: dict[str, Any] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    spent: int = 0

    def witnesses(self) -> list[Fingerprint]:
        """The points of the journal at which a changed density would show."""
        found = [entry for entry in self.entries.values() if isinstance(entry, Fingerprint)]
        latest = self.snapshot.witness if self.snapshot else self.entries.get("typical points")
        tallies = [entry.tally for entry in self.entries.values() if isinstance(entry, Extension)]
        # A NaN that the user has since repaired must not come back from the file.
        faulty = [tally.worst_invalid_point for tally in tallies if tally.invalid_mass]
        if faulty and latest is not None:
            found.append(Fingerprint(faulty[-1][None], latest.cuts, np.array([-np.inf])))
        return found


class Checkpointer:
    """Connects one call to its file. With no `path`, it does nothing.

    `settings` are the arguments that a resumed call must share with the first.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        caller: str,
        density: Density,
        method: Method,
        settings: dict[str, Any],
    ) -> None:
        self._path = None if path is None else Path(path).expanduser()
        self._density, self._method, self._settings = density, method, settings
        self._state = Checkpoint(caller, {}, density.fingerprint)
        self._unsaved, self._next_save = False, 0.0

    def __enter__(self) -> Self:
        if self._path is None:
            return self
        check_writable(self._path)
        self._state.settings = {name: digest(value) for name, value in self._settings.items()}
        self._state.settings["dim"] = str(self._density.dim)
        self._state.settings["method"] = re.sub(r" at 0x\w+", "", repr(self._method))
        if self._path.exists() and self._path.stat().st_size:
            self._state = self._checked(stored.read(self._path, self._networks()).value)
        remove_partial_files(self._path)
        self._density.journal = Journal(self._state.entries, self._changed)
        return self

    def __exit__(self, *error: object) -> None:
        if self._unsaved:
            self._save()

    def resumed(
        self, f: Callable[[Any], Any] | None, given: Transport | None
    ) -> tuple[Run, list[Level]] | None:
        """The final run and its earlier errors, if the file has got that far."""
        snapshot, density = self._state.snapshot, self._density
        transport = snapshot and (given or snapshot.transport)
        if snapshot is None or transport is None:
            return None
        run = snapshot.run_on(density, f, transport, self._rechecked(snapshot.witness))
        if run is None:
            raise self._refusal("it was made with another f")
        density.budget.max_evaluations += self._state.spent
        density.budget.granted += self._state.spent
        run.journal = density.journal
        return run, snapshot.history

    def begin(self, run: Run) -> None:
        """Note that fitting is over. One that was cut short is left for a later call to finish."""
        run.journal = self._density.journal
        if (
            run.transport.report.settled
            and run.transport.report.searched
            and not self._density.budget.interrupted
        ):
            self._take_snapshot(run, [])

    def end(self, run: Run, history: list[Level]) -> None:
        """Note that the call is over, so that the next one has a budget of its own."""
        snapshot = self._state.snapshot
        if snapshot is None:
            return
        if run.replicates > len(snapshot.run_state["sums"].weight):
            # Replicates that used up the budget lie off the path of doublings that a replay takes.
            self._take_snapshot(run, history[:-1])
        self._state.spent = max(self._state.spent, self._density.budget.evaluations)
        self._unsaved = True

    def _take_snapshot(self, run: Run, history: list[Level]) -> None:
        if self._path is None or (snapshot := Snapshot.of(run, history)) is None:
            return
        if self._settings.get("transport") is not None:
            snapshot = replace(snapshot, transport=None)
        self._state.snapshot = snapshot
        self._state.entries.clear()
        self._save()

    def _checked(self, state: Any) -> Checkpoint:
        """`state`, if it is of this very problem."""
        if not isinstance(state, Checkpoint):
            raise self._refusal(f"it holds a saved {type(state).__name__}, not a checkpoint")
        if state.caller != self._state.caller:
            raise self._refusal(f"it was made by {state.caller}, not by {self._state.caller}")
        for name, value in self._state.settings.items():
            if state.settings.get(name) != value:
                raise self._refusal(f"it was made with another value of {name}=")
        if not self._density.has_fingerprint(state.signature):
            raise self._refusal("the density has changed since it was made")
        if state.snapshot is not None:
            state.snapshot.restore(self._density)
        for witness in state.witnesses():
            self._rechecked(witness)
        return state

    def _rechecked(self, witness: Fingerprint) -> Evaluation:
        again = self._density.model.evaluate(witness.points, witness.cuts)
        if difference := witness.difference(again):
            raise self._refusal(f"the density has changed since it was made: it is {difference}")
        return again

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"cannot resume from {self._path}: {reason}. Choose another file, or delete this one"
        )

    def _networks(self) -> Iterator[Any]:
        """The shapes of the user's own network, in every dimension that a flow might have."""
        build = self._method.network
        if callable(build):
            import equinox as eqx

            for dim in range(1, self._density.dim + 1):
                yield eqx.filter_eval_shape(build, dim, jax.random.key(0))

    def _changed(self) -> None:
        self._unsaved = True
        if time.monotonic() >= self._next_save:
            self._save()

    def _save(self) -> None:
        assert self._path is not None
        started = time.monotonic()
        stored.write(self._path, self._state)
        now, self._unsaved = time.monotonic(), False
        pause = (now - started) / SHARE_OF_TIME_SAVING
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, pause)
