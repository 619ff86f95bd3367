"""The stop rule: double the points of the final run until there is a reason not to."""

import math
import time
from typing import Literal, cast

from flowqmc.budget import OutOfBudget
from flowqmc.errors import BudgetError
from flowqmc.estimation.goal import DEFAULT_LIMIT_SECONDS, Goal
from flowqmc.estimation.run import Run
from flowqmc.estimation.verdict import Level, doubts
from flowqmc.maps.transport import Transport
from flowqmc.points import MAX_POINTS
from flowqmc.progress import Progress
from flowqmc.targets.density import Density, is_costly

StopReason = Literal[
    "tolerance",
    "n",
    "max_evaluations",
    "max_seconds",
    "interrupted",
    "precision",
    "unreliable",
    "limit",
]

_DOUBTFUL_DOUBLINGS = 5
_GRACE_SECONDS = 2.0


def first_size(density: Density, transport: Transport, goal: Goal, replicates: int) -> int:
    """The points per replicate at which errors are first looked at."""
    fewest, cost = transport.fewest_points, transport.evaluations_per_point * replicates
    left = density.budget.evaluations_left / cost
    if goal.n is not None and goal.n < fewest:
        raise ValueError(
            f"n must be at least {fewest} for a transport with {len(transport.strata)} components"
        )
    if left < fewest:
        needed = density.budget.evaluations + math.ceil(fewest * cost)
        raise BudgetError(f"max_evaluations is too small: at least {needed} are needed")
    is_dear = is_costly(density) or transport.evaluations_per_point > 1
    wanted = max(128, 2 * fewest) if is_dear else max(512, 8 * fewest)
    return 2 ** int(math.log2(max(min(wanted, (goal.n or math.inf) / 4, left / 4), fewest)))


def run_to_goal(
    run: Run, goal: Goal, progress: Progress, may_add_replicates: bool, may_refit: bool
) -> tuple[StopReason | None, list[Level]]:
    """Grow `run`, and say why it stopped and what its errors were on the way.

    If it `may_refit`, it also stops, with no reason, once it meets mass that the fit did not know.
    A run that has a pilot stays empty if there is no time for it.
    """
    budget = run.density.budget
    first = first_size(run.density, run.transport, goal, run.replicates) if not run.n else run.n
    if not run.n:
        _begin(run, first)
    if not run.n:
        return "interrupted" if budget.interrupted else "max_seconds", []
    history, doubtful, pace = [], 0, 0.0
    try:
        while True:
            history.append(Level.of(run))
            doubtful = doubtful + 1 if run.n >= first and doubts(run, goal) else 0
            if may_refit and _has_met_new_mass(run, goal):
                return None, history
            if run.n >= first and (reason := _reason_to_stop(run, goal, history, doubtful)):
                return reason, history
            budget.require(run.evaluations_for(run.points), pace * run.points)
            started, before = time.time(), run.points
            _double(run, goal, progress)
            pace = (time.time() - started) / before
    except KeyboardInterrupt:
        return "interrupted", history
    except OutOfBudget as stop:
        more = budget.evaluations_left // run.evaluations_for(run.n)
        if stop.reason == "max_evaluations" and may_add_replicates and more >= 1:
            with budget.phase():
                run.extend(run.n, run.replicates + int(more))
                history[-1] = Level.of(run)
        return cast(StopReason, stop.reason), history


def _begin(run: Run, n: int) -> None:
    """The first points. With no pilot to stand in for them, they may overrun the time."""
    budget, fewest = run.density.budget, run.transport.fewest_points
    has_deadline = budget.deadline < math.inf

    def extend() -> None:
        most = max(64, fewest) if budget.interrupted else 4 * fewest if has_deadline else n
        run.extend(min(n, most))

    if run.pilot is not None:
        with budget.phase():
            extend()
        return
    try:
        budget.insist(extend, _GRACE_SECONDS if has_deadline else math.inf)
    except OutOfBudget:
        raise BudgetError(
            "max_seconds is too small: it ran out before the first estimate was made"
        ) from None


def _has_met_new_mass(run: Run, goal: Goal) -> bool:
    """Whether one point weighs more than the error allowed, and there is budget for a new start."""
    tail, budget = run.scatter.weight_tail, run.density.budget
    is_huge = tail.reach > 30 and tail.top_share > 2 * max(goal.loosest, 1e-4)
    is_long = goal.n is None and goal.points_needed(run) > 4 * (budget.evaluations - run.points)
    needed = budget.evaluations + (goal.n or 0) * run.replicates
    has_room = budget.evaluations_left > 2 * needed and not budget.interrupted
    has_time = budget.seconds_left > time.time() - budget.started
    return (is_huge or (is_long and tail.spoils(goal.loosest))) and has_room and has_time


def _reason_to_stop(run: Run, goal: Goal, history: list[Level], doubtful: int) -> StopReason | None:
    if goal.n is not None:
        return "n" if run.n >= goal.n else None
    budget, excess = run.density.budget, goal.excess(run.estimate)
    if excess <= 1 and doubtful not in (1, 2):  # a doubt gets two doublings to clear
        return "tolerance"
    if doubtful > _DOUBTFUL_DOUBLINGS:
        errors = [level.worst for level in history[-_DOUBTFUL_DOUBLINGS - 1 :]]
        if not min(errors[-2:]) < min(errors[:2]) / 3:
            return "unreliable"
    if (
        excess * goal.tightest < 1.5 * run.estimate.precision
        and run.estimate.precision > 0.95 * goal.tightest
    ):
        return "precision"
    unlimited = budget.granted == budget.deadline == math.inf
    too_long = unlimited and 2 * run.points * run.seconds_per_point > DEFAULT_LIMIT_SECONDS
    return "limit" if too_long or run.n >= MAX_POINTS else None


def _double(run: Run, goal: Goal, progress: Progress) -> None:
    if goal.n is None:
        doublings = math.ceil(math.log2(max(goal.points_needed(run) / run.points, 2)))
        total = min(run.points * 2**doublings, run.points + run.density.budget.evaluations_left)
        error = f"error {goal.excess(run.estimate):.2g} x tolerance, "
    else:
        total, error = goal.n * run.replicates, ""

    def report(done: int) -> None:
        progress.show("Integrating", done, total, f"{error}about {total - done:,.0f} points to go")

    run.extend(2 * run.n, report=report)
