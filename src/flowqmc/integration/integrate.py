"""The entry points: `integrate`, `probability` and `fit_transport`."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.budget import Budget
from flowqmc.checks import check_count
from flowqmc.errors import DensityError, UnreliableResultWarning
from flowqmc.estimation.goal import DEFAULT_REPLICATES, Goal
from flowqmc.estimation.run import Run
from flowqmc.estimation.stopping import StopReason, run_to_goal
from flowqmc.estimation.verdict import Level, diagnose, has_collapsed
from flowqmc.execution import Workers, one_blas_thread, running_on
from flowqmc.fitting.method import Method
from flowqmc.fitting.multilevel.fit import checked_any, fit_any
from flowqmc.fitting.problem import Problem, Samples
from flowqmc.fitting.rare import Exceedance
from flowqmc.fitting.search import Search
from flowqmc.fitting.shares import mode_shares
from flowqmc.integration.arguments import budget_of, check_problem, draws_of_flow, known_draws
from flowqmc.integration.checkpoint import Checkpointer
from flowqmc.integration.result import Result
from flowqmc.maps.transport import Transport
from flowqmc.progress import Progress
from flowqmc.targets.batches import check_workers
from flowqmc.targets.density import Density
from flowqmc.targets.target import Target
from flowqmc.weights import log_sum_exp

_MOST_REPLICATES = 4096
_FULL_EFFORT_N = 8192
_MOST_FITS = 3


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
    search: Search = "normal",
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
        search: how hard to look for modes: "quick", "normal", "thorough", or a number of
            evaluations.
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
    check_problem(target, method, search, seed)
    if transport is not None and not frozen:
        samples = draws_of_flow(target, transport, samples, seed)
    known, given = known_draws(target, samples, weights), transport if frozen else None
    method, seed = method or Method(), int(seed)
    settings = {"seed": seed, "replicates": int(count), "samples": known, "transport": given}
    settings["search"] = _as_text(search)

    with (
        _density(target, budget_of(max_evaluations, max_seconds), executor) as density,
        Checkpointer(checkpoint, "integrate", density, method, settings) as checkpointer,
        Progress(progress) as display,
    ):
        problem = Problem(density, f, goal, method, search, _generator(seed, 0), display)

        def new_run(last: Run | None) -> tuple[Run, list[Level]]:
            run = _new_run(problem, given, known, last, seed, count)
            checkpointer.begin(run)
            return run, []

        run, history = checkpointer.resumed(f, given) or new_run(None)
        may_add = replicates is None and n is None
        while True:
            report = run.transport.report
            may_refit = not frozen and report.settled and run.job.stream[-1] + 1 < _MOST_FITS
            stop_reason, levels = run_to_goal(run, goal, display, may_add, may_refit)
            if stop_reason is not None:
                break
            try:
                run, history = new_run(run)
            except KeyboardInterrupt:
                stop_reason = "interrupted"
                break
        checkpointer.end(run, history + levels)
    if not run.n and run.pilot is not None:
        run, levels = run.pilot, [Level.of(run.pilot)]
    result = _result(run, stop_reason, history + levels, goal, seed)
    if not result.reliable:
        level = 2 + isinstance(f, Exceedance)
        warnings.warn(" ".join(result.diagnostics.reasons), UnreliableResultWarning, level)
    return result


def probability(
    target: Target,
    g: Callable[[Any], Any],
    above: float = 0.0,
    rtol: float = 1e-2,
    seed: int = 0,
    **options: Any,
) -> Result:
    """Estimate P(g(x) > above) for a continuous `g`, as the `mean` of a result.

    The values of `g` lead the way to the failure regions, however small and far they are.

    Args:
        g: maps one point to a number.
        rtol: the standard error wanted, as a share of the probability.
        options: as for `integrate`.
    """
    if not callable(g):
        raise TypeError(f"g must be a function of one point, got {type(g).__name__}")
    if not (isinstance(above, Real) and np.isfinite(float(above))):
        raise ValueError(f"above must be a finite number, got {above!r}")
    return integrate(target, Exceedance(g, float(above)), seed=seed, rtol=rtol, **options)


def fit_transport(
    target: Target,
    samples: Any = None,
    seed: int = 0,
    *,
    weights: ArrayLike | None = None,
    method: Method | None = None,
    search: Search = "normal",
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
    check_problem(target, method, search, seed)
    known, goal = known_draws(target, samples, weights), Goal.of(None, None, _FULL_EFFORT_N)
    method, settings = (
        method or Method(),
        {"seed": int(seed), "samples": known, "search": _as_text(search)},
    )
    with (
        _density(target, budget_of(max_evaluations, max_seconds), executor) as density,
        Checkpointer(checkpoint, "fit_transport", density, method, settings),
        Progress(progress) as display,
    ):
        problem = Problem(density, None, goal, method, search, _generator(seed, 0), display)
        return fit_any(problem, known, 0.97, (int(seed), 0), DEFAULT_REPLICATES).transport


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


def _as_text(search: Search) -> str:
    return search if isinstance(search, str) else str(int(search))


def _generator(seed: int, fits: int) -> np.random.Generator:
    return np.random.default_rng([int(seed), fits, 2])


def _new_run(
    problem: Problem,
    given: Transport | None,
    known: Samples | None,
    last: Run | None,
    seed: int,
    replicates: int,
) -> Run:
    """An empty run of the `given` map or a fitted one, which learns of what the `last` run met."""
    density, fits = problem.density, 0 if last is None else last.job.stream[-1] + 1
    if given is not None:
        if given.target_dim != density.dim or len(given.cuts) != len(density.cuts):
            raise ValueError(
                f"the transport has {given.target_dim} dimensions ({len(given.cuts)} periodic), "
                f"but the target has {density.dim} ({len(density.cuts)} periodic)"
            )
        return checked_any(problem, given, (seed, 0), replicates)
    if last is not None:
        problem = replace(problem, rng=_generator(seed, fits), earlier=last.transport.mixture)
        modes = last.transport.report.modes
        centres = [] if modes is None else [gaussian.centre for gaussian in modes.components]
        centres = last.transport.embedded(np.reshape(centres[:64], (-1, last.transport.dim)))
        points = np.vstack(
            [
                last.tally.heaviest_point,
                centres,
                last.draws.resampled(192, problem.rng).points,
            ]
        )
        known = points, np.append(0.25, np.full(len(points) - 1, 0.75 / (len(points) - 1)))
    with density.budget.reserving((problem.goal.n or 0) * replicates):
        return fit_any(problem, known, 0.75, (seed, fits), replicates)


def _result(
    run: Run, stop_reason: StopReason, history: list[Level], goal: Goal, seed: int
) -> Result:
    if not run.kept:
        raise run.density.failure or DensityError(
            f"the density is zero at all {run.points} points of the map"
        )
    sample, integrand, modes = run.sample, run.job.integrand, run.transport.report.modes
    shares = np.empty(0) if modes is None else np.exp(modes.log_masses)
    if modes is not None and integrand.log_volume is None:
        draws = replace(run.draws, points=run.transport.own_coordinates(sample.coordinates))
        shares = mode_shares(modes, run.transport.mixture, draws)
    estimate = run.estimate.without_error_bars() if has_collapsed(run) else run.estimate
    return Result(
        estimate=estimate if run.density.target.evidence.is_known else estimate.without_evidence(),
        layout=integrand.layout,
        diagnostics=diagnose(run, history, goal),
        stop_reason=stop_reason,
        n_evaluations=run.density.budget.evaluations,
        transport=run.transport,
        seed=seed,
        flat_points=sample.reported,
        point_layout=integrand.point_layout,
        log_weights=sample.log_weights - log_sum_exp(sample.log_weights),
        point_replicates=sample.replicate,
        mode_shares=shares,
    )
