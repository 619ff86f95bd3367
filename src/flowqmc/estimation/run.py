"""Replicates of one frozen map, which grow by doubling and reuse the points already done."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowqmc.budget import Interrupted, OutOfBudget
from flowqmc.estimation.estimate import Estimate, estimate
from flowqmc.estimation.invalid import lost_mass
from flowqmc.estimation.locals import seconds_per_point
from flowqmc.estimation.missed import MissedMass
from flowqmc.estimation.sums import Sums, Tally
from flowqmc.estimation.tails import Tail
from flowqmc.estimation.tasks import Job, Kept, Reference, Task, run_task
from flowqmc.execution.chunks import chunk_size
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Transport
from flowqmc.targets.batches import is_pointwise
from flowqmc.targets.density import Density
from flowqmc.targets.outputs import Integrand

_KEPT_POINTS = 2**17
_KEPT_NUMBERS = 2**23
_FEWEST_KEPT_POINTS, _MOST_KEPT_NUMBERS = 2**13, 2**25  # for points of thousands of numbers
_SECONDS_PER_TASK = 0.2
_TASK_NUMBERS = 2**24
_POINTWISE_TASKS = 128  # code of unknown cost is cut finer, for many workers and for checkpoints
_TELLING_MASS = 1e-4  # zeros or overflows on more of the map's mass are not just far out


class Extension(NamedTuple):
    """How far a call of `Run.extend` has got. `plan` identifies its list of tasks."""

    plan: tuple[int, int]
    tasks_left: int
    sums: Sums
    tally: Tally
    kept: list[Kept]


class Run:
    """`replicates` randomizations of a transport's point set, with `n` points each so far."""

    def __init__(
        self,
        density: Density,
        integrand: Integrand,
        transport: Transport,
        reference: Reference,
        stream: tuple[int, ...],
        replicates: int,
    ) -> None:
        self.density = density
        self.journal = density.evaluation_journal if integrand.compiled else density.journal
        self.job = Job(density.model, integrand, transport, reference, stream)
        self.n = 0
        self.sums = Sums.empty(replicates, integrand.layout.size)
        self.tally = Tally()
        self.kept: list[Kept] = []
        self.lost_mass = 0.0  # where the density is not a number
        self.missed = MissedMass.none(integrand)
        self.pilot: Run | None = None  # of the same map, to stand in if there is no time for this
        self._width = transport.target_dim + integrand.point_layout.size
        fewest = min(_FEWEST_KEPT_POINTS, _MOST_KEPT_NUMBERS // self._width)
        kept = int(np.clip(_KEPT_NUMBERS // self._width, fewest, _KEPT_POINTS))
        self._kept_n = max(2 ** int(math.log2(max(kept // replicates, 1))), transport.fewest_points)

    @property
    def transport(self) -> Transport:
        return self.job.transport

    @property
    def replicates(self) -> int:
        return len(self.sums.weight)

    @property
    def points(self) -> int:
        """The number of points in all replicates."""
        return self.n * self.replicates

    @property
    def seconds_per_point(self) -> float:
        """The modelled cost of one weighted point."""
        return seconds_per_point(self.density.model, self.transport) + self.job.integrand.seconds

    def evaluations_for(self, points: int) -> int:
        """How many evaluations so many more points are expected to take."""
        return math.ceil(points * self.transport.evaluations_per_point)

    @cached_property
    def scatter(self) -> Estimate:
        """The estimates from all the points so far, with the errors that those points show."""
        reference = self.job.reference
        if self.tally.zero_mass > _TELLING_MASS * self.points:
            reference = replace(reference, stepped_density=True)
        # Mass at a bound lies where no point can tell how much it is.
        at_bounds = min(2 * self.transport.report.mass_at_bounds, _TELLING_MASS)
        precision = max(self.density.resolution, self.lost_mass, at_bounds)
        found = estimate(self.sums, self.n, reference, precision, self.job.integrand.log_volume)
        if self.tally.overflow_mass > _TELLING_MASS * self.points:  # the tail is beyond measuring
            return replace(found, output_tail=Tail(math.inf, math.inf, math.inf))
        return found

    @property
    def estimate(self) -> Estimate:
        """The same, with errors that also allow for the mass that the points may have missed."""
        return self.scatter.with_errors_of(self.bias(self.points))

    def bias(self, points: float) -> Estimate:
        """The errors that a run of so many `points` would have from missed mass alone."""
        return self.missed.errors(self.scatter, points, self.job.integrand.log_volume is not None)

    @property
    def sample(self) -> Kept:
        """The weighted points that were kept: the first ones of every replicate."""
        return Kept(*map(np.concatenate, zip(*self.kept, strict=True)))

    @property
    def draws(self) -> Draws:
        """The kept points as draws of the density on R^dim."""
        sample = self.sample
        draws = Draws(sample.coordinates, sample.log_density, sample.log_weights)
        log_mass = self.sums.log_scale + math.log(max(self.sums.weight.mean(), 1e-300) / self.n)
        return replace(draws, log_weights=draws.log_weights + log_mass - draws.log_mass)

    def extend(
        self, n: int, replicates: int | None = None, report: Callable[[int], None] = lambda _: None
    ) -> None:
        """Grow to `n` points per replicate, or to more replicates; all of it, or else nothing.

        `report` is told how many points are done, as tasks finish.
        """
        density, replicates = self.density, replicates or self.replicates
        density.budget.require(self.evaluations_for(n * replicates - self.points))
        keep = self._kept_n * (self.n == 0 or n <= self._kept_n)
        tasks = list(self._tasks(range(self.replicates), self.n, n, keep))
        tasks += self._tasks(range(self.replicates, replicates), 0, n, keep)
        inputs = self.transport, self.job.reference, self.job.stream, n, replicates
        entry, plan = self.journal.entry("sums", *inputs), (self.points, len(tasks))
        _, left, sums, tally, kept = self._taken_up(entry.value, plan)
        tasks = tasks[len(tasks) - left :]
        done = n * replicates - sum(len(t.replicates) * (t.stop - t.start) for t in tasks)
        thread_safe = density.model.compiled and self.job.integrand.compiled and len(tasks) > 1
        outcomes = density.runner.map(run_task, self.job, tasks, thread_safe=thread_safe)
        try:
            for task, outcome in zip(tasks, outcomes, strict=True):
                density.budget.evaluations += outcome.tally.calls
                density.invalid_count += outcome.tally.invalid
                sums, tally = (
                    sums.merged(outcome.sums, task.replicates.start),
                    tally + outcome.tally,
                )
                kept = [*kept, outcome.kept] if outcome.kept else kept
                entry.write(Extension(plan, left := left - 1, sums, tally, kept))
                report(done := done + len(task.replicates) * (task.stop - task.start))
                if task is not tasks[-1]:
                    density.budget.require()
        except (OutOfBudget, Interrupted) as stop:
            density.budget.evaluations += stop.calls
            raise
        self.n, self.sums, self.tally, self.kept = n, sums, tally, kept
        vars(self).pop("scatter", None)
        if tally.invalid_mass and self.kept:
            self.lost_mass = lost_mass(density, tally, self.points, self.draws, self.lost_mass)

    def _taken_up(self, recorded: Extension | None, plan: tuple[int, int]) -> Extension:
        """Where an extension starts: from the journal's record of it, if that is of use."""
        if recorded is None or (recorded.tasks_left and recorded.plan != plan):
            return Extension(plan, plan[1], self.sums, self.tally, self.kept)
        self.density.budget.evaluations += recorded.tally.calls - self.tally.calls
        self.density.invalid_count += recorded.tally.invalid - self.tally.invalid
        return recorded

    def _tasks(self, replicates: range, start: int, stop: int, keep: int) -> Iterator[Task]:
        """The work in pieces. Their size depends on the problem alone, and so does the rounding."""
        most = 16 * chunk_size(self.transport.target_dim)
        most = min(most, _SECONDS_PER_TASK / self.seconds_per_point, _TASK_NUMBERS / self._width)
        if is_pointwise(self.job.model.function) or is_pointwise(self.job.integrand.function):
            most = min(most, len(replicates) * (stop - start) / _POINTWISE_TASKS)
        size, deadline = 2 ** int(math.log2(max(most, 16))), self.density.budget.deadline
        for index, stratum in enumerate(self.transport.strata if stop > start else ()):
            first, last = start >> stratum.depth, stop >> stratum.depth
            together = max(size // (last - first), 1)
            for replicate in replicates[::together]:
                group = range(replicate, min(replicate + together, replicates.stop))
                for begin in range(first, last, size):
                    end = min(begin + size, last)
                    yield Task(index, group, begin, end, keep >> stratum.depth, deadline)
