"""The search for modes: a population that looks for what the known ones do not explain."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from flowqmc.errors import DensityError
from flowqmc.fitting.ascent import ascend, axis_factors
from flowqmc.fitting.landscape import Landscape
from flowqmc.fitting.laplace import Peak, laplace
from flowqmc.fitting.relabelling import label_swaps
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import MAX_COMPONENTS
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import LogDensity, affordable

Search = Literal["quick", "normal", "thorough"] | int
Scatter = Callable[[int, np.random.Generator], np.ndarray]

SEARCH_FACTORS = {"quick": 0.25, "normal": 1.0, "thorough": 8.0}

_RUGGED_FACTOR = 20
_ITERATIONS_PER_ASCENT = 25
_MOST_DEAD_ENDS = 4  # among ascents that end together, before only converged ones are examined
_MOST_IRREGULAR_IMAGES = 23  # the other orders of four parts
_NEGLIGIBLE_LOG_MASS = -25.0  # by the optimiser's own rough curvature


class NoSupport(DensityError):
    """The density was zero at every point tried."""


class Effort(NamedTuple):
    """Numbers of evaluations for a search.

    Attributes:
        least: what a result needs to be reliable, if the budget allows no more.
        usual: for a density with one peak.
        rugged: the most that it takes while peaks of any height keep turning up.
        most: the same for modes that the map does not cover.
    """

    least: float
    usual: float
    rugged: float
    most: float

    @classmethod
    def of(cls, search: Search, density: LogDensity) -> "Effort":
        if not isinstance(search, str):
            return cls(search / 4, search, search, search)
        size = SEARCH_FACTORS[search] * 70 * (density.dim + 6) ** 2
        usual = np.clip(density.budget.granted / 10, size / 8, affordable(density, size, 3))
        return cls(size / 8, usual, _RUGGED_FACTOR * size, 64 * _RUGGED_FACTOR * size)


class ModeSearch:
    """Generations of points, of which those that are high for their distance from every known peak
    breed, and start optimisers. What it has found survives an exhausted budget."""

    def __init__(
        self, density: LogDensity, scatter: Scatter, effort: Effort, rng: np.random.Generator
    ) -> None:
        self.density, self.effort = density, effort
        self.scatter, self._rng = scatter, rng
        self.peaks: list[Peak] = []
        self.spent = 0
        self._found_at: list[int] = []  # what had been spent when each peak was
        self.starting_points = 0
        self._last_landscape = Landscape(density, ())
        self._relabelled: Peak | None = None
        self.highest_starts = self.parents = Draws.empty(density.dim)

    @property
    def wanted(self) -> float:
        """The evaluations after which no more peaks are expected."""
        if len(regular := self.regular_peaks) < 2:
            return self.effort.usual
        return min(
            max(4 * self.spent_on(regular), len(regular) * self.effort.usual), self.effort.rugged
        )

    @property
    def regular_peaks(self) -> list[Peak]:
        return [peak for peak in self.peaks if peak.is_regular]

    @property
    def tops(self) -> Draws:
        """The regular peaks as points, each with Laplace's estimate of its mass."""
        peaks = self.regular_peaks
        centres = np.reshape([peak.gaussian.centre for peak in peaks], (-1, self.density.dim))
        return Draws(centres, *np.reshape([(p.height, p.log_mass) for p in peaks], (-1, 2)).T)

    def spent_on(self, peaks: list[Peak]) -> int:
        """The evaluations that it took to find all of these."""
        wanted = set(map(id, peaks))
        found = zip(self.peaks, self._found_at, strict=False)
        return max((spent for peak, spent in found if id(peak) in wanted), default=0)

    def run(self, at_least: float = 0) -> None:
        """Go on for as long as is `wanted`, or to `at_least` evaluations in all."""
        budget = self.density.budget
        while self.spent < (goal := max(self.wanted, at_least)) or not self.peaks:
            before = budget.evaluations
            size = min(goal / 8, max(self.spent / 2, 32 * (self.density.dim + 2)), 2**14)
            try:
                self._generation(int(max(min(size, budget.evaluations_left / 4), 16)))
                if self.peaks:
                    self._add_relabellings()
            finally:
                self.spent += budget.evaluations - before
                self._found_at += [self.spent] * (len(self.peaks) - len(self._found_at))
            if not self.peaks and self.spent > min(self.effort.rugged, budget.evaluations_left):
                raise NoSupport(
                    f"the density is zero or undefined at all {self.spent} points tried; pass a "
                    "few points of its support as samples=, give tighter bounds, or rescale the "
                    "parameters, since a log density below -1e29 counts as zero"
                )

    def ascend_from(self, candidates: Draws, most: int) -> None:
        """Optimise from the first `most` candidates that are on none of the known peaks."""
        self._ascend(candidates.take(np.flatnonzero(~self._on_known_peak(candidates))[:most]))

    def _ascend(self, starts: Draws) -> None:
        if not len(starts):
            return
        factors = axis_factors(self.density, starts.points, starts.log_density)
        iterations = 2 * _ITERATIONS_PER_ASCENT + 6 * self.density.dim
        ends = ascend(self.density, starts.points, starts.log_density, factors, iterations)
        tops = Draws(ends.points, ends.heights, np.zeros(len(starts)))
        pending = np.argsort(-ends.heights, kind="stable")
        pending = pending[~self._on_known_peak(tops.take(pending))]
        found: list[Peak] = []
        dead_ends = 0
        best = max(self.peaks, key=lambda known: known.log_mass, default=None)
        while len(pending):
            row, pending = pending[0], pending[1:]
            height = float(ends.heights[row])
            peak = Peak(Triangular.affine(ends.points[row], ends.factors[row]), height)
            best = best or peak
            if max(peak.log_mass - best.log_mass, peak.height - best.height) > _NEGLIGIBLE_LOG_MASS:
                peak = laplace(self.density, ends.points[row], height)
                top = Draws(peak.gaussian.centre[None], *np.full((2, 1), peak.height))
                if self._on_known_peak(top)[0]:
                    continue
            elif not (ends.converged[row] and best.is_regular):
                continue
            if not any(_is_near(peak.gaussian.centre[None], other)[0] for other in found):
                found.append(peak)
                self.peaks.append(peak)
                best = max(best, peak, key=lambda known: known.log_mass)
                pending = pending[~_is_near(ends.points[pending], peak)]
                if not peak.is_regular:  # ascents end all over a ridge, a funnel or a wall
                    pending = pending[~self._on_known_peak(tops.take(pending))]
            if (
                dead_ends := dead_ends + (not (peak.is_regular or peak.on_wall))
            ) >= _MOST_DEAD_ENDS:
                pending = pending[ends.converged[pending]]

    def _add_relabellings(self) -> None:
        """If the best peak is as high with some of its coordinates swapped, follow those swaps."""
        best = max(self.peaks, key=lambda peak: peak.log_mass)
        if best is self._relabelled or not len(orders := label_swaps(self.density.dim)):
            return
        self._relabelled, latest = best, [best]
        images = self.density.permuted(best.gaussian.centre[None], orders)
        is_high = self.density.log_prob(images) > best.height - 15
        orders = orders[is_high & ~_is_near(images, best)]
        # The points of a symmetric ridge, such as a shell, have images without end.
        most = MAX_COMPONENTS if best.is_regular else len(self.peaks) + _MOST_IRREGULAR_IMAGES
        while len(orders) and latest and len(self.peaks) < most:
            centres, count = np.array([peak.gaussian.centre for peak in latest]), len(self.peaks)
            images = self._evaluated(self.density.permuted(centres, orders))
            self.ascend_from(images, most - count)
            # Loose parameters can be swapped too, but the ascent from there ends somewhere else.
            latest = [
                peak
                for peak in self.peaks[count:]
                if peak.height > best.height - 15 and _is_near(images.points, peak, 3).any()
            ]

    def _generation(self, size: int) -> None:
        fresh = size // 5 if self.peaks else size
        # The centre of the prior or the box is often the only place where nothing underflows.
        starts = self.scatter(fresh, self._rng)
        starts[:1] = starts[:1] if self.starting_points else 0
        starts[1:2] = starts[1:2] if self.starting_points else np.median(starts, axis=0)
        starts = self._evaluated(starts)
        self.starting_points += fresh
        highest = Draws.joined([self.highest_starts, starts])
        self.highest_starts = highest.take(np.argsort(-highest.log_density, kind="stable")[:512])
        # Where most peaks are low, the density is rugged, and a higher one is seldom close by.
        nearby = int(2 * size / 5 * max(self._landscape.notable_share, 0.25)) if self.peaks else 0
        if self.peaks:
            offspring = self._offspring(size - fresh - nearby)
            starts = Draws.joined([starts, self._evaluated(offspring)])
        family = Draws.joined([self.parents, starts])
        self.parents = family.take(self._most_surprising(family)[: size // 16 + self.density.dim])
        if self.peaks:
            # Seen from a peak, its neighbours fill an ever smaller angle as the dimension grows.
            count = int(nearby * np.clip(self.density.dim / 4 - 0.5, 1, 4))
            around = self._evaluated(self._landscape.around(count, self._rng))
            starts = Draws.joined([starts, around])
        ranked = starts.take(self._most_surprising(starts))
        calls = 1 if self.density.differentiable else self.density.dim + 1
        ascents = max(size // (_ITERATIONS_PER_ASCENT * calls + 8 * self.density.dim), 2)
        beyond_valleys = ranked.take(np.arange(len(ranked))[: size // 16 + 2])
        beyond_valleys = beyond_valleys.take(np.flatnonzero(~self._on_known_peak(beyond_valleys)))
        if self.peaks:
            # Far out on another peak's slope, the way to a known one may have no valley at all.
            above = starts.take(self._landscape.by_fall(starts)[: ascents // 2])
            beyond_valleys = beyond_valleys.take(np.arange(len(beyond_valleys))[:ascents])
            beyond_valleys = Draws.joined([above, beyond_valleys])
        self._ascend(beyond_valleys.take(np.arange(len(beyond_valleys))[:ascents]))

    def _evaluated(self, points: np.ndarray) -> Draws:
        heights = self.density.log_prob(points)
        return Draws(points, heights, np.zeros(len(points))).take(np.flatnonzero(heights > -np.inf))

    def _most_surprising(self, draws: Draws) -> np.ndarray:
        if not self.peaks:
            return np.argsort(-draws.log_density, kind="stable")
        return self._landscape.by_rank(draws)

    def _offspring(self, count: int) -> np.ndarray:
        """Differential evolution, which keeps each direction as wide as the parents are."""
        if len(self.parents) < 3:
            return self._landscape.around(count, self._rng)
        a, b, c = self.parents.points[self._rng.integers(len(self.parents), size=(3, count))]
        offspring = a + self._rng.uniform(0.1, 0.7, (count, 1)) * (b - c)
        # Modes often agree in most parameters, and differ in one such as a period or a time.
        peaks = sorted(self.peaks, key=lambda peak: -peak.log_mass)
        centres = np.array([peak.gaussian.centre for peak in peaks])
        # On a rugged density the parents drift far out, and the peaks themselves breed better.
        ruggedness = 1 - self._landscape.notable_share
        donors = centres[(len(peaks) ** (ruggedness * self._rng.random(count))).astype(int) - 1]
        shares = self._rng.uniform(-0.5, 0.8 + 1.2 * ruggedness, (count, 1))
        inherited = self._rng.random(a.shape) < shares
        fresh = self.scatter(count, self._rng)
        differences = np.std(centres, axis=0) / (fresh.std(axis=0) + 1e-300)
        redrawn = self._rng.random(a.shape) < np.clip(differences**2, 0.2 / self.density.dim, 0.7)
        return np.where(redrawn, fresh, np.where(inherited, donors, offspring))

    def _on_known_peak(self, draws: Draws) -> np.ndarray:
        if not (self.peaks and len(draws)):
            return np.zeros(len(draws), bool)
        return self._landscape.on_a_peak(draws)

    @property
    def _landscape(self) -> Landscape:
        if len(self._last_landscape.peaks) < len(self.peaks):
            self._last_landscape = Landscape(self.density, tuple(self.peaks))
        return self._last_landscape


def _is_near(points: np.ndarray, peak: Peak, widths: float = 1.5) -> np.ndarray:
    return np.linalg.norm(peak.gaussian.whiten(points), axis=1) < widths
