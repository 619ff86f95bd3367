"""The two entry points: `integrate` and `fit_transport`."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.budget import Budget, OutOfBudget
from flowqmc.checks import check_count
from flowqmc.errors import BudgetError, DensityError, UnreliableResultWarning
from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.execution import Workers, one_blas_thread, running_on
from flowqmc.integration.arguments import budget_of, check_problem, draws_of_flow, known_draws
from flowqmc.integration.checkpoint import Checkpointer
from flowqmc.integration.goal import DEFAULT_REPLICATES, Goal
from flowqmc.integration.ladder import FINAL_STREAM, Ladder
from flowqmc.integration.method import Method
from flowqmc.integration.result import Result
from flowqmc.integration.scouting import Samples, Scout
from flowqmc.integration.stopping import StopReason, first_size, run_to_goal
from flowqmc.integration.verdict import Level, diagnose, tolerable_loss
from flowqmc.maps.transport import Survey, Transport
from flowqmc.progress import Progress
from flowqmc.targets.batches import check_workers
from flowqmc.targets.density import Density
from flowqmc.targets.target import Target
from flowqmc.weights import log_sum_exp

Value = TypeVar("Value")

_MOST_REPLICATES = 4096
_FULL_EFFORT_N = 8192
_SET_UP_SECONDS = 5.0


def integrate(
    target: Target,
    f: Callable[[Any], Any] | None = None,
    tol: float | None = None,
    seed: int = 0,
    *,
    rtol: float | None = None,
    n: int | None = None,
    replicates: int | None = None,
    samples: Any = None,
    weights: ArrayLike | None = None,
    transport: Any = None,
    method: Method | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    executor: Workers = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Result:
    """Estimate the expectation of `f` under `target`, and the target's evidence.

    Args:
        f: maps one point to a number, an array or a dict of those. By default, the point itself
            with any derived quantities.
        tol: the standard error wanted of every output, as a share of its standard deviation, and
            of the log evidence. It is 1e-3 unless `rtol` is given.
        seed: fixes the result, unless `max_seconds` cuts the run short.
        rtol: the standard error wanted as a share of each estimate's own size. If both tolerances
            are given, an output may meet either.
        n: a fixed number of points per replicate, a power of two, in place of a tolerance.
        replicates: the number of independent randomizations; 16 by default.
        samples: draws from the target, to start from. They need not be exact. An array, or a dict,
            DataFrame or ArviZ container that is matched by name.
        weights: the weights of `samples`.
        transport: a fitted `Transport`, used as it is; or a `Flow` to start from.
        method: expert choices for the fit.
        max_evaluations: a limit on the evaluations of the density in this call, fitting included.
        max_seconds: a limit on the time of this call.
        executor: a `concurrent.futures.Executor`, a Dask client, or a number of local worker
            processes. The result does not depend on it.
        checkpoint: a file that is saved every few seconds. If it exists, its run is continued,
            under this call's tolerance and budgets.
        progress: whether to show progress; by default, only on a terminal.

    Ctrl-C ends the run and returns the estimate so far. A result that fails a check comes with an
    `UnreliableResultWarning`.
    """
    goal = Goal.of(tol, rtol, n)
    if f is not None and not callable(f):
        raise TypeError(f"f must be a function of one point, got {type(f).__name__}")
    if replicates is not None:
        check_count("replicates", replicates, 2, _MOST_REPLICATES)
    count = replicates or DEFAULT_REPLICATES
    if n is not None and max_evaluations is not None and n * count > max_evaluations:
        raise ValueError(
            f"{count} replicates of n={n} points exceed max_evaluations={max_evaluations}"
        )
    frozen = isinstance(transport, Transport)
    if frozen and not (samples is None and method is None):
        raise ValueError("a Transport is used as it is, so samples= and method= cannot go with it")
    check_problem(target, method, seed)
    if transport is not None and not frozen:
        samples = draws_of_flow(target, transport, samples, seed)
    known, given = known_draws(target, samples, weights), transport if frozen else None
    method, seed = method or Method(), int(seed)
    settings = {"seed": seed, "replicates": int(count), "samples": known, "transport": given}

    with (
        _density(target, budget_of(max_evaluations, max_seconds), executor) as density,
        Checkpointer(checkpoint, "integrate", density, method, settings) as checkpointer,
        Progress(progress) as display,
    ):
        if resumed := checkpointer.resumed(f, given):
            run, survey, history = resumed
        else:
            scout, history = Scout(density, f, method, goal, seed), []
            if frozen:
                run, survey = _frozen_run(scout, transport, seed, count)
            else:
                run, survey = _fitted_run(scout, known, goal, seed, count, display)
            checkpointer.begin(run, survey)
        run.allow_for(tolerable_loss(survey, goal))
        stop_reason, levels = run_to_goal(run, goal, display, replicates is None and n is None)
        checkpointer.end(run, survey, history + levels)
    result = _result(run, survey, stop_reason, history + levels, goal, seed)
    if not result.reliable:
        warnings.warn(" ".join(result.diagnostics.reasons), UnreliableResultWarning, stacklevel=2)
    return result


def fit_transport(
    target: Target,
    samples: Any = None,
    seed: int = 0,
    *,
    weights: ArrayLike | None = None,
    method: Method | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    executor: Workers = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Transport:
    """Fit the most accurate map that we can, to pass to `integrate` any number of times.

    This is the fitting half of `integrate`, with the same arguments, but it does not stop at the
    first map that is good enough for a tolerance.
    """
    check_problem(target, method, seed)
    known, goal = known_draws(target, samples, weights), Goal.of(None, None, _FULL_EFFORT_N)
    method, settings = method or Method(), {"seed": int(seed), "samples": known}
    with (
        _density(target, budget_of(max_evaluations, max_seconds), executor) as density,
        Checkpointer(checkpoint, "fit_transport", density, method, settings),
        Progress(progress) as display,
    ):
        scout = Scout(density, None, method, goal, seed)
        ladder = _climbed(scout, known, goal, seed, DEFAULT_REPLICATES, 0.95, display)
        return _set_up(density.budget, ladder.surveyed)


@contextmanager
def _density(target: Target, budget: Budget, executor: Workers) -> Iterator[Density]:
    # Widened tails overflow by design, and each such value is dealt with where it is used.
    with running_on(executor) as runner, np.errstate(all="ignore"):
        density = Density(target, budget, runner)
        if executor is not None:
            check_workers(density)
        # A plain function of the user's may have a use for BLAS's threads.
        with one_blas_thread() if density.model.compiled else nullcontext():
            yield density


def _set_up(budget: Budget, work: Callable[[], Value]) -> Value:
    """Do what no estimate can be had without, even just after the deadline or a first Ctrl-C."""
    try:
        return budget.insist(work, _SET_UP_SECONDS)
    except OutOfBudget as stop:
        raise BudgetError(f"{stop.reason} is too small to examine the outputs; raise it") from None


def _climbed(
    scout: Scout,
    known: Samples | None,
    goal: Goal,
    seed: int,
    replicates: int,
    share: float,
    display: Progress,
) -> Ladder:
    """Explore, then climb, each on `share` of what is left of the budget."""
    display.show("Finding the mass")
    budget = scout.density.budget
    scout.explore(known, share)
    ladder = _set_up(budget, lambda: Ladder(scout, goal, seed, replicates, display))
    first_n = first_size(scout.density, ladder.run.transport, goal, replicates)
    with budget.phase(share):
        ladder.climb(first_n)
    return ladder


def _fitted_run(
    scout: Scout, known: Samples | None, goal: Goal, seed: int, replicates: int, display: Progress
) -> tuple[Run, Survey]:
    with scout.density.budget.reserving((goal.n or 0) * replicates):
        ladder = _climbed(scout, known, goal, seed, replicates, 0.5, display)
    budget = scout.density.budget
    transport = _set_up(budget, ladder.surveyed)
    # These points count if nothing was chosen by them, or if there can be no others.
    if not ladder.compared or (ladder.run.n and (budget.interrupted or budget.seconds_left <= 0)):
        return ladder.run, transport.survey
    return ladder.new_run(transport, (seed, FINAL_STREAM), replicates), transport.survey


def _frozen_run(
    scout: Scout, transport: Transport, seed: int, replicates: int
) -> tuple[Run, Survey]:
    density, survey = scout.density, transport.survey
    if transport.dim != density.dim or len(transport.cuts) != len(density.cuts):
        raise ValueError(
            f"the transport has {transport.dim} dimensions ({len(transport.cuts)} periodic), but "
            f"the target has {density.dim} ({len(density.cuts)} periodic)"
        )
    density.cuts = transport.cuts
    integrand = _set_up(density.budget, lambda: scout.integrand(transport))
    reference = _set_up(density.budget, lambda: look_at_outputs(density, integrand, transport))
    # The mass of a plain integral moves with f, which the signature does not see.
    if integrand.log_volume is not None or not density.has_fingerprint(survey.signature):
        scout.survey(0.5)
        found = scout.exploration
        uncovered = found.uncovered_mass(transport)
        survey = Survey(density.fingerprint, uncovered, searched=found.search.thorough)
    return Run(density, integrand, transport, reference, (seed, FINAL_STREAM), replicates), survey


def _result(
    run: Run, survey: Survey, stop_reason: StopReason, history: list[Level], goal: Goal, seed: int
) -> Result:
    if not run.kept:
        raise run.density.failure or DensityError(
            f"the density is zero at all {run.points} points of the map"
        )
    sample, integrand = run.sample, run.job.integrand
    return Result(
        estimate=run.estimate,
        layout=integrand.layout,
        diagnostics=diagnose(run, survey, history, goal),
        stop_reason=stop_reason,
        n_evaluations=run.density.budget.evaluations,
        transport=replace(run.transport, survey=survey),
        seed=seed,
        flat_points=sample.reported,
        point_layout=integrand.point_layout,
        log_weights=sample.log_weights - log_sum_exp(sample.log_weights),
        point_replicates=sample.replicate,
    )
