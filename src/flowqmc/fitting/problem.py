"""What a call asks for, and the first cover of its density."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from flowqmc.budget import OutOfBudget
from flowqmc.errors import BudgetError, DensityError
from flowqmc.estimation.goal import Goal
from flowqmc.fitting.adaptation import Aims
from flowqmc.fitting.cover import Cover, covered, gaussians_of
from flowqmc.fitting.method import Method
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.search import Effort, ModeSearch, NoSupport, Scatter, Search
from flowqmc.fitting.tilted import Tilted
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.progress import Progress
from flowqmc.targets.density import Density, LogDensity, is_costly
from flowqmc.targets.outputs import Integrand
from flowqmc.weights import systematic_resample

Value = TypeVar("Value")
Samples = tuple[np.ndarray, np.ndarray]
"""Points of R^dim under the density's present cuts, and their weights, which sum to 1."""

_PROBES = 16


@dataclass(frozen=True, eq=False)
class Problem:
    """The arguments of one fit, and the mixture of any `earlier` one."""

    density: Density
    f: Callable[[Any], Any] | None
    goal: Goal
    method: Method
    search: Search
    rng: np.random.Generator
    progress: Progress
    earlier: Mixture | None = None

    def blank_cover(
        self, density: LogDensity, scatter: Scatter | None = None, effort: Effort | None = None
    ) -> Cover:
        """A cover of `density` for which nothing has been done yet."""
        effort = effort or Effort.of(self.search, density)
        search = ModeSearch(density, scatter or self.density.scatter, effort, self.rng)
        aims = Aims.of(self.goal, self.method, density)
        return Cover(search, Pool(density, self.rng), aims, Draws.empty(density.dim))

    def to_fit(self) -> LogDensity:
        """The density; or for a plain integral, the size of its integrand."""
        density = self.density
        if density.model.function is not None or self.f is None:
            return density
        probes = density.evaluate(density.scatter(_PROBES, self.rng) / 4)
        integrand = Integrand.examine(density.target, self.f, probes)
        return Tilted.of_plain_integral(density, integrand, self.rng)

    def integrand(self, cover: Cover) -> Integrand:
        """The outputs, examined where the mass is."""
        if isinstance(cover.density, Tilted):
            return cover.density.integrand
        evaluation = self.density.check_at_mass(_probes(cover))[0]
        return Integrand.examine(self.density.target, self.f, evaluation)

    def insist(self, work: Callable[[], Value]) -> Value:
        """Do what no estimate can be had without, even after the deadline or a first Ctrl-C."""
        try:
            return self.density.budget.insist(work, 5.0)
        except OutOfBudget as stop:
            raise BudgetError(f"{stop.reason} is too small to examine the outputs") from None


def first_cover(problem: Problem, samples: Samples | None) -> Cover:
    """Find the mass. Whatever the budget, the result has a mixture; or else this raises."""
    density, cover = problem.density, None
    with density.budget.phase():
        cover = _covered(problem, samples)
        if cover.fit is not None and not density.check_at_mass(_probes(cover))[1]:
            # Its trace was wrong, so what the fit has learned is of another function.
            cover = _covered(problem, None if samples is None else _samples_of(cover.known))
    if cover is None or not (len(cover.search.highest_starts) or len(cover.known)):
        if density.budget.interrupted:
            raise KeyboardInterrupt
        raise BudgetError(
            f"the budget ran out after {density.budget.evaluations} evaluations, before the "
            "mass was found; allow for at least 2,000"
        )
    return cover


def _covered(problem: Problem, samples: Samples | None) -> Cover:
    density, fitted = problem.density, problem.to_fit()
    try:
        return _covered_from(problem, fitted, samples)
    except NoSupport as error:
        if fitted is density or not np.isfinite(density.model.space.bounds).all():
            raise density.failure or error from None
    # An integrand that is zero wherever we look leaves only its box.
    return _covered_from(problem, density, samples)


def _covered_from(problem: Problem, fitted: LogDensity, samples: Samples | None) -> Cover:
    if problem.density.model.periodic:
        samples = _clear_of_cuts(problem, fitted, samples)
    cover = problem.blank_cover(fitted)
    if not problem.density.model.periodic:  # or else the coordinates have changed
        cover = replace(cover, earlier=problem.earlier)
    if samples is not None:
        cover = replace(cover, known=_evaluated(problem.density, fitted, *samples))
    return covered(cover)


def _evaluated(density: Density, fitted: LogDensity, u: np.ndarray, weights: np.ndarray) -> Draws:
    """As many of the given draws as are worth evaluating, less those of zero density."""
    most = (256 if is_costly(fitted) else 2**14) + 16 * fitted.dim
    if len(u) > (most := int(min(most, max(fitted.budget.evaluations_left / 8, 1)))):
        rows, counts = np.unique(systematic_resample(weights, most), return_counts=True)
        u, weights = u[rows], counts / most
    log_density = fitted.log_prob(u)
    zero = log_density == -np.inf
    if weights @ zero > 0.5 and fitted is density:
        if density.invalid_count > len(u) / 2:
            raise density.invalid_error(u[np.argmax(zero)], int(zero.sum()))
        raise DensityError(f"the density is zero at {zero.sum()} of the {len(u)} draws tried")
    return Draws(u, log_density, np.log(weights)).take(~zero)


def _clear_of_cuts(problem: Problem, fitted: LogDensity, samples: Samples | None) -> Samples | None:
    """Move the wrap of each periodic coordinate away from the mass.

    Returns `samples` as they then lie, or else the modes of the quick search that showed the way.
    """
    density = problem.density
    if samples is not None:
        return density.centre_periodic(*samples), samples[1]
    effort = Effort.of("quick", fitted)
    cover = problem.blank_cover(fitted, effort=effort._replace(rugged=4 * effort.usual))
    with density.budget.phase(0.15), suppress(NoSupport):
        cover.search.run()
    if not cover.search.peaks:
        return None
    modes = gaussians_of(cover.modes)
    centres, masses = np.array([mode.centre for mode in modes.components]), np.exp(modes.log_masses)
    return density.centre_periodic(centres, masses), masses


def _probes(cover: Cover) -> np.ndarray:
    """A few points where the mass is, as far as that is known."""
    draws = cover.pool.draws
    if not draws.effective_size:
        draws = Draws.joined([cover.known, cover.search.highest_starts])
        return draws.points[np.argsort(-draws.log_density)[:_PROBES]]
    return draws.points[systematic_resample(draws.weights, _PROBES)]


def _samples_of(draws: Draws) -> Samples:
    return draws.points, draws.weights
