"""Evaluating a batch of points in tasks, here or on workers, unless a journal has the values."""

import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowqmc.errors import DensityError
from flowqmc.execution import Runner
from flowqmc.storage.journal import Journal
from flowqmc.targets.calls import UserFunction
from flowqmc.targets.fingerprint import Fingerprint
from flowqmc.targets.model import Evaluation, Model
from flowqmc.targets.outputs import Integrand

if TYPE_CHECKING:
    from flowqmc.targets.density import Density

_BLOCK_ROWS = 2048
_POINTWISE_ROWS = 32
_SECONDS_WORTH_SENDING = 0.2
_CHECKED_PROBES = 4
_ROUNDING_ELSEWHERE = 1e-4  # another processor, at points that may be ill-conditioned


class _Task(NamedTuple):
    points: np.ndarray
    cuts: np.ndarray
    deadline: float = math.inf


def evaluated_pieces(
    density: "Density", model: Model, u: np.ndarray, gradient: bool
) -> Iterator[Evaluation]:
    """The evaluations of consecutive pieces of `u`. Its rows do not affect each other."""
    budget, cuts = density.budget, density.cuts
    step, work = ("gradient", _differentiate) if gradient else ("density", _evaluate)
    compiled = model.compiled_gradient if gradient else model.compiled
    function = model.user_gradient if gradient and not compiled else model.function
    # A gradient's program may round otherwise than the evaluation that a fingerprint is tested by.
    takes_fingerprints = density.journal.active and not gradient
    # The count tells two calls at the same points apart, as the test for randomness needs.
    entry = density.evaluation_journal.entry(step, u, cuts, budget.evaluations)
    recorded, failure = entry.value or (None, None)
    start, heights = 0, []
    if recorded is not None:
        start, heights = len(recorded.log_density), [recorded.log_density]
        yield copy.deepcopy(recorded)._replace(failure=failure and DensityError(failure))

    is_quick = compiled and len(u) * model.seconds < _SECONDS_WORTH_SENDING
    runner = Runner() if is_quick else density.runner
    rows = _rows_per_task(function, len(u) - start, runner)
    tasks = [_Task(u[i : i + rows], cuts, budget.deadline) for i in range(start, len(u), rows)]
    pieces = runner.map(work, model, tasks, thread_safe=compiled and len(tasks) > 1)
    for task, piece in zip(tasks, pieces, strict=True):
        heights.append(piece.log_density)
        if takes_fingerprints:
            _note_peak(density.journal, Fingerprint(task.points, cuts, piece.log_density))
        if density.evaluation_journal.active:
            failure = failure or failure_text(piece.failure)
            new = copy.deepcopy(piece._replace(failure=None))
            recorded = Evaluation.join([new] if recorded is None else [recorded, new])
            entry.write((recorded, failure))
        yield piece
    if takes_fingerprints and (typical := Fingerprint.among(u, cuts, np.concatenate(heights))):
        density.journal.entry("typical points").write(typical)


def outputs_in_tasks(
    density: "Density", integrand: Integrand, evaluation: Evaluation, rows: np.ndarray
) -> np.ndarray:
    """The outputs of f at some rows, for the search. It may cost as much as a density does."""
    deadline = density.budget.deadline
    if integrand.compiled:
        return integrand(evaluation, rows, deadline).outputs
    batch = some_rows(evaluation, rows)
    entry = density.journal.entry("outputs", batch.point, batch.derived)
    pieces = entry.value if entry.value and _still_gives(integrand, batch, entry.value) else []
    start = sum(map(len, pieces))
    size = _rows_per_task(integrand.function, len(rows) - start, density.runner)
    tasks = [
        (some_rows(batch, slice(i, i + size)), deadline) for i in range(start, len(rows), size)
    ]
    for piece in density.runner.map(_outputs, integrand, tasks):
        entry.write(pieces := [*pieces, piece])
    return np.vstack(pieces)


def some_rows(evaluation: Evaluation, rows: Any) -> Evaluation:
    """Part of a batch, with any dict still in the user's order."""

    def part(field: Any) -> Any:
        if isinstance(field, dict):
            return {key: part(value) for key, value in field.items()}
        return field[rows] if isinstance(field, np.ndarray) else field

    return Evaluation._make(map(part, evaluation._replace(failure=None)))


def is_pointwise(function: UserFunction | None) -> bool:
    """Whether it is called once per point, at a cost that may be anything."""
    return function is not None and function.recorded is None and not function.vectorized


def failure_text(failure: Exception | None) -> str | None:
    """An exception from the user's code, in a form that can be saved."""
    if failure is None:
        return None
    return ". ".join([f"{type(failure).__name__}: {failure}", *getattr(failure, "__notes__", ())])


def check_workers(density: "Density") -> None:
    """Raise unless a worker gives the values that this process does."""
    model, task = density.model, _Task(density.probes[:_CHECKED_PROBES], density.cuts)
    # The fingerprint may come from plain calls, which round otherwise than compiled ones.
    own = _evaluate(model, task).log_density if model.compiled else density.fingerprint
    (again,) = density.runner.map(_evaluate, model, [task])
    fingerprint = Fingerprint(task.points, task.cuts, own[:_CHECKED_PROBES])
    if difference := fingerprint.difference(again, _ROUNDING_ELSEWHERE):
        raise DensityError(
            f"the log density differs on a worker: it is {difference}. Either it is random, or it "
            "reads a variable of an imported module that was changed in this process only; pass "
            "such data through a closure or functools.partial"
        )


def _still_gives(integrand: Integrand, batch: Evaluation, pieces: list[np.ndarray]) -> bool:
    """Whether recorded outputs are those of this f, judging by the largest."""
    recorded = np.vstack(pieces)
    largest = np.argmax(np.abs(recorded).max(axis=1), keepdims=True)
    again, before = integrand(batch, largest).outputs, recorded[largest]
    return again.shape == before.shape and np.allclose(again, before, 1e-9, 0, equal_nan=True)


def _note_peak(journal: Journal, batch: Fingerprint) -> None:
    """Keep the highest point so far. Early in a search, it may be the only one near the mass."""
    entry, top = journal.entry("highest point"), [np.argmax(batch.log_density)]
    if entry.value is None or batch.log_density[top] > entry.value.log_density:
        entry.write(Fingerprint(batch.points[top], batch.cuts, batch.log_density[top]))


def _rows_per_task(function: UserFunction | None, rows: int, runner: Runner) -> int:
    share = max(math.ceil(rows / runner.workers), 1)
    if function is None or function.recorded is not None:
        return _BLOCK_ROWS
    if function.vectorized:
        return min(share, _BLOCK_ROWS)
    # Equal tasks, and as many for one worker as for another, so that all finish together.
    return math.ceil(share / math.ceil(share / _POINTWISE_ROWS))


def _evaluate(model: Model, task: _Task) -> Evaluation:
    return model.evaluate(*task)


def _differentiate(model: Model, task: _Task) -> Evaluation:
    return model.differentiate(*task)


def _outputs(integrand: Integrand, task: tuple[Evaluation, float]) -> np.ndarray:
    batch, deadline = task
    return integrand(batch, np.arange(len(batch.log_density)), deadline).outputs
