"""The ladder's first rung: exploring a target, with all that is particular to targets."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from flowqmc.errors import BudgetError, DensityError
from flowqmc.estimation.run import Run
from flowqmc.fitting import mixture_fit
from flowqmc.fitting.adaptation import Aims
from flowqmc.fitting.explore import Exploration
from flowqmc.fitting.mcmc import nuts_draws
from flowqmc.fitting.peaks import MAX_PEAKS, NoSupport, PeakSearch
from flowqmc.integration.goal import Goal
from flowqmc.integration.method import Method
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Transport
from flowqmc.points import cube_points
from flowqmc.targets.density import Density, Focused, LogDensity, is_costly
from flowqmc.targets.outputs import Integrand
from flowqmc.weights import from_logs, systematic_resample, weighted_quantile

Samples = tuple[np.ndarray, np.ndarray]
"""The user's draws in R^dim, and their weights."""

_MOST_DRAWS = {True: 256, False: 2**15}  # by whether the density is costly
_MOST_FOCUSED_OUTPUTS = 4
_PROBES = 16


class Scout:
    """Finds a mixture that covers a target, or for a plain integral the size of its integrand."""

    def __init__(
        self,
        density: Density,
        f: Callable[[Any], Any] | None,
        method: Method,
        goal: Goal,
        seed: int,
    ) -> None:
        self.density, self.f, self.method = density, f, method
        self.rng = np.random.default_rng([seed, 2])
        self.focused = False
        self.aims = _aims(goal, method, density)
        self._integrand: Integrand | None = None
        self.exploration = Exploration(density, self.aims, self.rng)

    def explore(self, samples: Samples | None, share: float) -> None:
        """Find the mass, on at most `share` of the budget."""
        density = self.density
        with density.budget.phase(share):
            for _ in range(2):  # a second time if the density's trace turns out to be wrong
                explored = self._to_explore()
                known = self._evaluated(samples, explored)
                self.exploration = Exploration(
                    explored, self.aims, self.rng, self._clear_of_cuts(known, explored)
                )
                self._run_exploration()
                if self._confirm():
                    break
            self._sample_if_stuck()
        if not (self.exploration.attempts or self.exploration.search.scattered):
            if density.budget.interrupted:
                raise KeyboardInterrupt
            raise BudgetError(
                f"the budget ran out after {density.budget.evaluations} evaluations, before the "
                "mass was found; allow for at least 2,000"
            )

    def survey(self, share: float) -> None:
        """Search for peaks and weigh them, as a check on a map that was fitted elsewhere."""
        self.exploration = Exploration(self._to_explore(), self.aims, self.rng)
        with self.density.budget.phase(share):
            self._run(self.exploration.search.run)
            self.exploration.witnesses.append(self.exploration.weigh_peaks())

    @property
    def mixture(self) -> Mixture:
        return self.exploration.best.mixture

    @property
    def misfit(self) -> float:
        return self.exploration.best.misfit

    @property
    def settled(self) -> bool:
        """Whether adaptation came to rest. For a plain integral it need not: |f| has zeros."""
        return self.exploration.best.settled or self.exploration.density is not self.density

    @property
    def draws(self) -> Draws | None:
        """Weighted draws of what was explored."""
        if not any(attempt.rounds for attempt in self.exploration.attempts):
            return None
        draws = self.exploration.best.draws
        return draws if draws.effective_size else None

    def adapt_further(self, more: Draws) -> Draws:
        """A few more rounds, which also learn from `more` draws of the density."""
        best = self.exploration.best
        if self.exploration.density is self.density:
            best.rounds.append(more)
        for _ in range(1 if is_costly(self.density) else 3):
            best.step()
        return best.draws

    def with_known(self, own: Draws) -> Draws:
        """Our weighted draws together with the user's, unless those are of another distribution."""
        known = self.exploration.known
        if known is None:
            return own
        known = replace(known, log_weights=known.log_weights + own.log_mass - known.log_mass)
        if own.effective_size < 0.02 * len(own):
            return Draws.pooled([own, known])
        samples = own.thinned(8192), known.thinned(8192)
        statistics = [np.column_stack([d.log_density, d.points]) for d in samples]
        means = [d.weights @ values for d, values in zip(samples, statistics, strict=True)]
        spread = np.sqrt(samples[0].weights @ (statistics[0] - means[0]) ** 2)
        noise = math.sqrt(sum(1 / d.effective_size for d in samples))
        return (
            Draws.pooled([own, known])
            if np.all(np.abs(means[0] - means[1]) < 5 * noise * spread)
            else own
        )

    def integrand(self, transport: Transport) -> Integrand:
        """The outputs, examined at points of `transport` where the density is positive."""
        if self._integrand is not None:
            return self._integrand
        if self.draws is not None:
            points = self.draws.points[systematic_resample(self.draws.weights, _PROBES)]
        else:
            cube = cube_points("random", transport.dim, 0, 4 * _PROBES, [(0,)])[0]
            points = transport.push(
                int(np.argmax(transport.mixture.log_masses)), 0.1 + 0.8 * cube
            ).points
            log_density = self.density.log_prob(points)
            if log_density.max() == -np.inf:
                raise self.density.failure or DensityError(
                    "the density is zero where the transport puts its points"
                )
            points = points[
                np.argsort(-log_density)[: min(_PROBES, np.isfinite(log_density).sum())]
            ]
        return Integrand.examine(self.density.target, self.f, self.density.check_at_mass(points)[0])

    def focus(
        self, integrand: Integrand, centre: np.ndarray, rare: np.ndarray, run: Run
    ) -> tuple[Mixture, Draws] | None:
        """The density's charts plus charts for the `rare` outputs, and draws of all of them."""
        transport, own = run.transport, run.draws
        parts = [(transport.mixture, own.times(-own.log_mass))]

        def scatter(n: int, rng: np.random.Generator) -> np.ndarray:
            noise = rng.normal(size=(n, transport.dim)) * np.resize([1.5, 2.5, 4.0], (n, 1))
            owners = rng.integers(len(transport.charts), size=n)
            with np.errstate(all="ignore"):
                return np.vstack(
                    [
                        c.forward(noise[owners == k])[0]
                        for k, c in enumerate(transport.mixture.components)
                    ]
                )

        columns = np.flatnonzero(rare)
        groups = columns[:, None] if len(columns) <= _MOST_FOCUSED_OUTPUTS else [columns]
        for group in groups:
            weights = np.zeros(len(rare))
            weights[group] = 1 / run.job.reference.units[group]
            aims = replace(
                self.aims, misfit=0.3, ample_share=0.1, most_charts=32, negligible_mass=1
            )
            exploration = Exploration(
                Focused(self.density, integrand, centre, weights), aims, self.rng, patient=False
            )
            try:
                with self.density.budget.phase(1 / len(groups)):
                    exploration.run(scatter)
            except NoSupport:
                continue
            if (
                exploration.attempts
                and exploration.best.rounds
                and (draws := exploration.best.draws).effective_size
                and not _has_collapsed(draws, own)
            ):
                parts.append((exploration.best.mixture, draws.times(-draws.log_mass)))
        if len(parts) == 1:
            return None
        self.focused = True
        mixtures, samples = zip(*parts, strict=True)
        components = [component for mixture in mixtures for component in mixture.components]
        mixture = Mixture.of(
            components, np.concatenate([mixture.log_masses for mixture in mixtures])
        )
        return mixture, Draws.joined(samples)

    def _to_explore(self) -> LogDensity:
        density = self.density
        if density.model.function is not None or self.f is None:
            return density
        probes = density.evaluate(density.scatter(_PROBES, self.rng) / 4)
        self._integrand = integrand = Integrand.examine(density.target, self.f, probes)
        return Focused.on_plain_integral(density, integrand, self.rng)

    def _run_exploration(self) -> None:
        """An integrand that is zero wherever we look leaves only its box, if that is finite."""
        try:
            self._run(self.exploration.run)
        except NoSupport:
            is_finite = np.isfinite(self.density.model.space.bounds).all()
            if self.exploration.density is self.density or not is_finite:
                raise
            self.exploration = Exploration(self.density, self.aims, self.rng)
            self._run(self.exploration.run)

    def _run(self, search: Callable[..., None]) -> None:
        try:
            search(self.density.scatter)
        except NoSupport as error:
            raise self.density.failure or error from None

    def _evaluated(self, samples: Samples | None, explored: LogDensity) -> Draws | None:
        if samples is None:
            return None
        points, weights = samples
        most = _MOST_DRAWS[is_costly(explored)] + 16 * explored.dim
        most = int(min(most, max(explored.budget.evaluations_left / 8, 1)))
        if len(points) > most:
            rows, counts = np.unique(systematic_resample(weights, most), return_counts=True)
            points, weights = points[rows], counts / most
        points = self.density.turn(points, -self.density.cuts)
        log_density = explored.log_prob(points)
        zero = log_density == -np.inf
        if weights @ zero > 0.5 and explored is self.density:
            if self.density.invalid_count > len(points) / 2:
                raise self.density.invalid_error(points[np.argmax(zero)], int(zero.sum()))
            raise DensityError(
                f"the density is zero at {zero.sum()} of the {len(points)} draws tried"
            )
        return (
            Draws(points[~zero], log_density[~zero], np.log(weights[~zero]))
            if not zero.all()
            else None
        )

    def _clear_of_cuts(self, known: Draws | None, explored: LogDensity) -> Draws | None:
        """Move the wrap of each periodic coordinate away from the mass; `known` moves with it."""
        density = self.density
        if not density.model.periodic:
            return known
        if known is not None:
            points = density.centre_periodic(known.points, known.weights)
            return Draws(points, explored.log_prob(points), known.log_weights)
        search = PeakSearch(explored, self.rng)
        with density.budget.phase(0.3):
            self._run(search.run)
        if peaks := search.significant:
            centres = np.array([peak.gaussian.centre for peak in peaks])
            density.centre_periodic(centres, from_logs(np.array([p.log_mass for p in peaks])))
        elif search.scattered is not None:
            density.centre_periodic(search.scattered.points, search.scattered.weights)
        return None

    def _sample_if_stuck(self) -> None:
        """Where importance sampling has not found its own way, MCMC draws show it."""
        exploration, density = self.exploration, self.density
        if self.draws is None or self.settled or exploration.known is not None:
            return
        if density.model.traceable and not is_costly(density):
            start = self.draws.points[np.argmax(self.draws.log_weights)]
            frame, seed = mixture_fit.covering(self.draws), int(self.rng.integers(2**31))
            if (draws := nuts_draws(density, start, frame, seed)) is not None:
                exploration.restart_from(draws)

    def _confirm(self) -> bool:
        if self.draws is None:
            return True
        points = self.draws.points[systematic_resample(self.draws.weights, _PROBES)]
        return self.density.check_at_mass(points)[1]


def _has_collapsed(draws: Draws, of_density: Draws) -> bool:
    """Whether a tenth of the mass has all but one value, as at a pole of the integrand.

    A chart there would turn a divergence into a finite sum over what float64 can resolve.
    """
    middles = (weighted_quantile(d.points, d.weights, [0.45, 0.55]) for d in (draws, of_density))
    (lower, upper), usual = middles
    limit = np.minimum(1e-8 * np.abs(upper), 1e-4 * (usual[1] - usual[0]))
    return bool(np.any(upper - lower < limit))


def _aims(goal: Goal, method: Method, density: Density) -> Aims:
    """A closer fit is worth having only if the estimate will take many points."""
    costly = is_costly(density)
    if costly:  # rounds are dear, and arithmetic is not
        misfit, curve_above = min(0.5, 30 * goal.tightest) if goal.n is None else 0.02, 1e-4
    else:
        misfit = curve_above = min(0.1, 10 * goal.tightest) if goal.n is None else 1e-7
    ample_share = 1.0 if costly or goal.n else max(0.1, 5e-7 / goal.tightest**2)
    curve_above = curve_above if method.curved else math.inf
    charts = method.charts or 1, method.charts or MAX_PEAKS
    wanted = goal.tightest / 30 if goal.n is None else 0
    negligible_mass = max(wanted, 10 / density.budget.granted, 3e-6)  # ten points' worth
    return Aims(misfit, ample_share, *charts, curve_above, negligible_mass)
