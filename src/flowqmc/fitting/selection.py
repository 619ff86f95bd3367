"""The one rule by which a map replaces another: less predicted work to reach the goal.

Work comes from a model and not from the clock, so that a seed fixes every choice.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowqmc.estimation.goal import DEFAULT_REPLICATES, Goal, usual_rate
from flowqmc.estimation.missed import MissedMass
from flowqmc.estimation.run import Run
from flowqmc.estimation.tasks import Reference
from flowqmc.estimation.verdict import FEWEST_EFFECTIVE_POINTS
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.search import ModeSearch
from flowqmc.maps.transport import Transport
from flowqmc.targets.density import Density, is_costly
from flowqmc.targets.outputs import Integrand

PILOT_REPLICATES = 8

_PILOT_SIZES = 64, 8192
_ALLOWED_BIAS = 0.5  # as a share of the tolerance
_CLEAR_GAIN = 0.85


class Candidate(NamedTuple):
    """A map, by a pilot run of it and the forecast for the final run.

    Attributes:
        handicap: a factor on the pilot's errors, for what it is too short to show.
        points: the size of the final run.
        excess: its error over the tolerance.
        bias: the error from missed mass over the other errors, before the run is lengthened for it.
        work: its seconds; or, if its size is fixed or limited, what they would have to be.
    """

    pilot: Run
    handicap: float
    points: float
    excess: float
    bias: float
    work: float

    @property
    def transport(self) -> Transport:
        return self.pilot.transport

    def beats(self, other: "Candidate") -> bool:
        """The rule. Pilots are noisy, so a small gain does not count."""
        return self.work < _CLEAR_GAIN * other.work


@dataclass(frozen=True, eq=False)
class Judge:
    """Makes candidates of maps, for one density, its outputs and a goal."""

    density: Density
    integrand: Integrand
    reference: Reference
    goal: Goal
    rng: np.random.Generator
    search: ModeSearch

    def run(self, transport: Transport, stream: tuple[int, ...], replicates: int) -> Run:
        """An empty run of `transport` on the outputs."""
        transport = replace(transport, cuts=self.density.cuts)
        return Run(self.density, self.integrand, transport, self.reference, stream, replicates)

    def tried(self, transport: Transport, pool: Pool, n: int, handicap: float = 1) -> Candidate:
        """The candidate, by a pilot of about `n` points a replicate and by the `pool`."""
        pilot = self.run(transport, (int(self.rng.integers(2**62)),), PILOT_REPLICATES)
        pilot.extend(max(n, 2 * transport.fewest_points))
        return self.forecast(pilot, pool, handicap)

    def forecast(self, pilot: Run, pool: Pool, handicap: float = 1) -> Candidate:
        """The candidate, by a pilot that has been run and by the `pool` as it is now."""
        goal, pilot = self.goal, copy.copy(pilot)
        pilot.missed = self.missed(pilot.transport, pool)
        most, rate = goal.most_points(pilot), usual_rate(pilot.transport.dim)
        if not pilot.kept:
            return Candidate(pilot, handicap, most, math.inf, math.inf, math.inf)
        needed = goal.points_needed(pilot, handicap * _steady_excess(pilot, goal))
        points = most if goal.n else float(np.clip(needed, min(pilot.points, most), most))
        scatter, bias = (needed / points) ** rate, goal.excess(pilot.bias(points))
        ratio = bias / max(scatter, 1e-7 / goal.tightest if goal.n else 1)
        while bias > _ALLOWED_BIAS and points < most:
            points = min(1.4 * points, most)
            scatter, bias = (needed / points) ** rate, goal.excess(pilot.bias(points))
        excess = math.hypot(scatter, bias)
        if points < most:
            work = points * pilot.seconds_per_point
        else:  # only the error can differ
            work = excess ** (1 / rate) * points * self.density.seconds * 1e6
        return Candidate(pilot, handicap, points, excess, ratio, work)

    def missed(self, transport: Transport, pool: Pool) -> MissedMass:
        """Where `transport` has rare, large weights, by the `pool` and the search."""
        if not pool.draws.effective_size:
            return MissedMass.none(self.integrand)
        tops = pool.unmet(self.search.tops)
        return MissedMass.of(transport, pool.draws, tops, self.density, self.integrand)

    def pilot_size(self, best: Candidate | None) -> int:
        """Near the final size, as the best widening grows with it, yet a small part of the cost."""
        if best is None:
            points = min(4096 if self._is_quick else 512, self.density.budget.granted / 16)
            return 2 ** int(math.log2(max(points / PILOT_REPLICATES, 4)))
        share = 1 / 2 if self.goal.n and self._is_quick else 1 / 48
        points = min(share * best.points, 1 / best.pilot.seconds_per_point)
        return 2 ** int(math.log2(np.clip(points / PILOT_REPLICATES, *_PILOT_SIZES)))

    def pays(self, best: Candidate, evaluations: float, seconds: float = 0.1) -> bool:
        """Whether so many evaluations and other `seconds` are well spent on a rival to `best`."""
        if evaluations > self.density.budget.evaluations_left / 2:
            return False
        if self.goal.n is not None:  # the aim is then accuracy per point
            return self._is_quick or best.points > 4 * evaluations
        is_long = best.points * best.pilot.seconds_per_point > 2.5 * seconds
        return best.points > 4 * evaluations and (is_long or best.excess > 1.2)

    def growth(self, best: Candidate | None) -> float:
        """How many times the size of a pilot the final run will be."""
        if best is None:
            return 1.0
        return float(np.clip(best.points / DEFAULT_REPLICATES / self.pilot_size(best), 1, 64))

    @property
    def _is_quick(self) -> bool:
        return not is_costly(self.density) and self.integrand.seconds < 1e-3


def is_sound(run: Run, goal: Goal) -> bool:
    """Whether a run's errors are a fair guide to those of a longer one."""
    enough = run.scatter.effective_size > min(FEWEST_EFFECTIVE_POINTS, run.points / 10)
    return enough and not run.scatter.weight_tail.spoils(goal.loosest)


def _steady_excess(pilot: Run, goal: Goal) -> float:
    """A pilot's error in units of the tolerance, steadier than that of its worst output alone.

    Heavy tails make a short run look better than it is, so they are charged for.
    """
    estimate = pilot.scatter
    excesses = goal.excesses(estimate)
    tails = estimate.weight_tail, estimate.output_tail
    heavy = sum(tail.exceeds(limit) for tail in tails for limit in (0.15, 0.5))
    return float(np.sqrt(excesses.max() * np.sqrt(np.mean(excesses**2)))) * 1.25**heavy
