"""Whether a step up the ladder pays.

Costs come from a model and not from the clock, so that a seed fixes every choice.
"""

import math
from dataclasses import dataclass

import numpy as np

from flowqmc.estimation.run import Run
from flowqmc.integration.flow_plan import flow_seconds
from flowqmc.integration.goal import DEFAULT_REPLICATES, Goal
from flowqmc.integration.method import Method
from flowqmc.integration.pilots import pilot_error
from flowqmc.integration.verdict import FEWEST_EFFECTIVE_POINTS
from flowqmc.maps.mixture import Mixture
from flowqmc.targets.density import Density, is_costly

PILOT_REPLICATES = 8

_PILOT_SIZES = 64, 8192
_PILOTS_PAY_FROM = 24  # times the points of one pilot
_POLISHING_SIZES = 2**13, 2**16
_POLISHING_PAYS_FROM = 0.6  # seconds
_MOST_GRADIENT_NUMBERS = 2**23
_FEWEST_EVALUATIONS_FOR_A_FLOW = 20_000
_GOOD_ENOUGH = 1e-6  # at a fixed n, no flow is tried once errors are below this share of an sd


@dataclass(frozen=True)
class Costs:
    """Judges the best `run` so far against the goal and the budget."""

    goal: Goal
    density: Density

    def pilot_size(self, run: Run) -> int:
        """Near the final size, as the best widening grows with it, yet a small part of the cost."""
        if self.goal.n is None:
            points = self.goal.points_needed(run) / (2 * _PILOTS_PAY_FROM)
        else:
            points = self.goal.n * (0.5 if is_costly(self.density) else PILOT_REPLICATES)
        affordable = self.density.budget.granted / (2 * _PILOTS_PAY_FROM)
        points = min(points, affordable, 1 / run.seconds_per_point)
        return 2 ** int(math.log2(np.clip(points / PILOT_REPLICATES, *_PILOT_SIZES)))

    def growth(self, run: Run) -> float:
        """How many times the size of a pilot the final run will be."""
        final_n = self._final_points(run) / DEFAULT_REPLICATES
        return float(np.clip(final_n / self.pilot_size(run), 1, 64))

    def pilots_pay(self, run: Run) -> bool:
        """Whether comparing a handful of variants is likely to save more than it costs."""
        points = PILOT_REPLICATES * max(self.pilot_size(run), 8 * run.transport.fewest_points)
        if self.goal.n is not None:
            is_quick = not is_costly(self.density) and run.job.integrand.seconds < 1e-3
            return is_quick or self.goal.n >= 2 * points
        is_long = self._final_points(run) > _PILOTS_PAY_FROM * points
        return is_long and self._seconds_needed(run) > 0.2

    def polishing_size(self, run: Run) -> int:
        """How many more draws a closer fit is worth; 0 if the run will be short anyway."""
        final = self._final_points(run)
        size = min(final / 12, self.density.budget.evaluations_left / 4, _POLISHING_SIZES[1])
        if size < _POLISHING_SIZES[0] or final * run.seconds_per_point < _POLISHING_PAYS_FROM:
            return 0
        return 2 ** int(math.log2(size))

    def aligning_pays(self, run: Run, evaluations: int) -> bool:
        """Whether to spend so many `evaluations`, and more pilots, on turning the charts."""
        numbers = evaluations * run.job.integrand.layout.size
        final = self._final_points(run)
        return numbers < _MOST_GRADIENT_NUMBERS and final > 8 * evaluations and self.pilots_pay(run)

    def flow_pays(self, run: Run, mixture: Mixture, method: Method) -> bool:
        """Whether flows in the charts of `mixture` are likely to repay their fit."""
        budget, seconds = self.density.budget, flow_seconds(self.density, mixture, method)
        if seconds > budget.seconds_left or budget.granted < _FEWEST_EVALUATIONS_FOR_A_FLOW:
            return False
        if self.goal.n is not None:
            error = self.goal.excess(run.estimate) * self.goal.tightest
            return self.goal.n >= 1024 and error > _GOOD_ENOUGH
        out_of_reach = self.goal.points_needed(run) > budget.granted or not self.is_sound(run)
        return out_of_reach or self._seconds_needed(run) > 2.5 * seconds

    def beats(self, rival: Run, run: Run) -> bool:
        """Whether `rival` reaches the goal sooner; in fewer points, if those are limited."""
        if self.is_sound(rival) != self.is_sound(run):
            return self.is_sound(rival)
        new, old = (self.goal.points_needed(r, pilot_error(r, self.goal)) for r in (rival, run))
        if self.goal.n is not None or old > self.density.budget.granted:
            return new < old
        return new * rival.seconds_per_point < old * run.seconds_per_point

    def is_sound(self, run: Run) -> bool:
        """Whether the run's errors are a fair guide to those of a longer one."""
        estimate = run.estimate
        enough = estimate.effective_size > FEWEST_EFFECTIVE_POINTS
        return enough and not estimate.weight_tail.spoils(self.goal.loosest)

    def _final_points(self, run: Run) -> float:
        if self.goal.n is not None:
            return self.goal.n * DEFAULT_REPLICATES
        return min(self.goal.points_needed(run), self.density.budget.granted)

    def _seconds_needed(self, run: Run) -> float:
        return self.goal.points_needed(run) * run.seconds_per_point
