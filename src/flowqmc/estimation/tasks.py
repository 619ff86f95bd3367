"""The unit of work: one index range of one stratum, for some replicates. It can run anywhere."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowqmc.budget import Interrupted, OutOfBudget
from flowqmc.errors import DensityError
from flowqmc.estimation.locals import completed
from flowqmc.estimation.sums import Sums, Tally
from flowqmc.maps.transport import RUNAWAY, Mapped, Transport
from flowqmc.points import cube_points
from flowqmc.targets.calls import describe, rows_of
from flowqmc.targets.model import Evaluation, Model
from flowqmc.targets.outputs import Integrand

_FAR_OUT = 1e-6  # a point whose core weight is below this was reached by widening alone


@dataclass(frozen=True, eq=False)
class Reference:
    """What a first look at the outputs showed. Sums are taken about `centre`, to keep precision."""

    centre: np.ndarray
    units: np.ndarray
    stepped: np.ndarray  # outputs that take one value over a whole region
    stepped_density: bool
    exact: np.ndarray | np.bool_ = np.False_  # outputs that are known to be constant
    varies: np.ndarray | np.bool_ = np.False_  # outputs that are known not to be, if only far out


@dataclass(frozen=True, eq=False)
class Job:
    """What all the tasks of one run share."""

    model: Model
    integrand: Integrand
    transport: Transport
    reference: Reference
    stream: tuple[int, ...]


class Task(NamedTuple):
    """Points `start` to `stop` of a stratum, in each of `replicates`.

    Those with an index below `keep` are returned too.
    """

    stratum: int
    replicates: range
    start: int
    stop: int
    keep: int
    deadline: float


class Kept(NamedTuple):
    """Points of positive weight, both in R^dim and as reported, with the replicate of each."""

    coordinates: np.ndarray
    reported: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray
    replicate: np.ndarray


class Outcome(NamedTuple):
    """What a task sends back."""

    sums: Sums
    tally: Tally
    kept: Kept | None


def run_task(job: Job, task: Task) -> Outcome:
    """Map, weigh and sum the points of one task."""
    transport, replicates = job.transport, len(task.replicates)
    seeds = [(*job.stream, task.stratum, replicate) for replicate in task.replicates]
    indices = range(task.start // transport.copies, task.stop // transport.copies)
    cube = cube_points(transport.point_set, transport.dim, indices.start, indices.stop, seeds)
    cube, log_stretch = _bent(cube, seeds) if transport.dim == 1 else (cube, 0.0)
    mapped = transport.push(task.stratum, cube.reshape(-1, transport.dim))
    mapped = mapped._replace(log_factor=mapped.log_factor + log_stretch)
    mapped, gradients = completed(job.model, transport, mapped, indices, seeds, task.deadline)
    evaluation = job.model.evaluate(mapped.points, transport.cuts, task.deadline)
    evaluation = evaluation._replace(calls=evaluation.calls + gradients)
    owners = np.repeat(np.arange(replicates), task.stop - task.start)
    with np.errstate(all="ignore"):
        log_weights = mapped.log_weights(evaluation.log_density)
        log_scale = float(log_weights.max())
        weights = np.nan_to_num(np.exp(log_weights - log_scale)) * mapped.sign
        far = ~(mapped.distance < RUNAWAY)
        overflow_mass = float(np.nansum(mapped.core_weights[far])) if far.any() else 0.0
        sums = Sums.empty(replicates, job.integrand.layout.size, log_scale)
        for rows in job.integrand.row_blocks(weights != 0):
            try:
                outputs, dropped = finite_outputs(
                    job.integrand, evaluation, mapped, rows, task.deadline
                )
                overflow_mass += dropped
            except (OutOfBudget, Interrupted) as stop:
                stop.calls = evaluation.calls  # those of the density, not of f
                raise
            scale = job.reference.centre, job.reference.units
            block = Sums.of(log_scale, weights[rows], outputs, owners[rows], replicates, *scale)
            sums = sums.merged(block)
    kept = None
    is_early = np.tile(np.arange(task.start, task.stop), replicates) < task.keep
    if len(rows := np.flatnonzero((weights > 0) & is_early)):
        reported = job.integrand.points(evaluation, rows)
        replicate = owners[rows] + task.replicates.start
        kept = Kept(
            mapped.points[rows],
            reported,
            evaluation.log_density[rows],
            log_weights[rows],
            replicate,
        )
    return Outcome(
        sums, replace(_tally(mapped, evaluation, log_weights), overflow_mass=overflow_mass), kept
    )


def finite_outputs(
    integrand: Integrand,
    evaluation: Evaluation,
    mapped: Mapped,
    rows: np.ndarray,
    deadline: float = math.inf,
) -> tuple[np.ndarray, float]:
    """The outputs at `rows`, and the core weight of the points at which some were not finite.

    Such an output counts as 0 far out, and is an error where the mass is.
    """
    called = integrand(evaluation, rows, deadline)
    finite = np.isfinite(called.outputs)
    if finite.all():
        return called.outputs, 0.0
    faulty = ~finite.all(axis=1) & (mapped.core_weights[rows] > _FAR_OUT)
    if (
        integrand.log_volume is None
    ):  # a component for the integrand may lie far out for the density
        faulty &= evaluation.log_density[rows] > evaluation.log_density.max() - 300
    if faulty.any():
        row = int(np.argmax(faulty))
        column = int(np.argmin(finite[row]))
        raise called.failure or DensityError(
            f"output {integrand.layout.label(column)} is not finite at {faulty.sum()} of "
            f"{len(rows)} points where the mass is: it is {called.outputs[row, column]} at "
            f"{describe(rows_of(evaluation.point, rows[row]))}"
        )
    return np.where(finite, called.outputs, 0.0), float(
        mapped.core_weights[rows] @ ~finite.all(axis=1)
    )


def _bent(cube: np.ndarray, seeds: list[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """Each replicate's points under its own smooth map of the unit interval, and its log slope.

    Evenly spaced points would all put the same number on each side of a step, so the replicates
    could agree exactly and still be wrong.
    """
    bends = 0.4 * cube_points("random", 1, 0, 1, [(*seed, 1) for seed in seeds]) - 0.2
    bent = np.minimum(cube + bends * cube * (1 - cube), np.nextafter(1, 0))
    return bent, np.log1p(bends * (1 - 2 * cube)).ravel()


def _tally(mapped: Mapped, evaluation: Evaluation, log_weights: np.ndarray) -> Tally:
    top = int(np.argmax(log_weights))
    tally = Tally(
        calls=evaluation.calls,
        folded=int(np.sum(mapped.sign < 0)),
        heaviest_log_weight=float(log_weights[top]),
        heaviest_point=mapped.points[top].copy(),
    )
    if not (zero := evaluation.log_density == -np.inf).any():
        return tally
    core = np.nan_to_num(mapped.core_weights)
    invalid = core * evaluation.faulty
    worst = int(np.argmax(invalid))
    return replace(
        tally,
        invalid=int(evaluation.invalid.sum()),
        zero_mass=float(core @ zero),
        invalid_mass=float(invalid.sum()),
        worst_invalid_mass=float(invalid[worst]),
        worst_invalid_point=mapped.points[worst].copy(),
    )
