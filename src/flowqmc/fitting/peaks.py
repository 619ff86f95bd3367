"""The search for a density's modes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from flowqmc.errors import DensityError
from flowqmc.fitting.climb import Climbers, climb
from flowqmc.fitting.laplace import Peak, summit
from flowqmc.maps.draws import Draws
from flowqmc.targets.density import LogDensity, is_costly
from flowqmc.weights import systematic_resample

Scatter = Callable[[int, np.random.Generator], np.ndarray]

MAX_PEAKS = 64
_PASSES = 24
_PASS_DIMENSIONS = 150  # climbs grow longer with the dimension, so there are fewer passes
_CLIMBS_PER_PEAK = 6
_MOST_TRIES = {True: 2**14, False: 2**19}  # by whether the density is costly
_VALLEY_POSITIONS = np.array([0.2, 0.5, 0.8])[:, None, None]


class NoSupport(DensityError):
    """The density was zero at every point tried."""


@dataclass
class PeakSearch:
    """Multi-start optimisation. What it has found so far survives an exhausted budget."""

    density: LogDensity
    rng: np.random.Generator
    patient: bool = True
    peaks: list[Peak] = field(default_factory=list)
    scattered: Draws | None = None
    unclaimed: list[tuple[np.ndarray, float]] = field(default_factory=list)  # past MAX_PEAKS
    thorough: bool = False  # whether it went far enough to expect no more peaks

    def run(self, scatter: Scatter, known: Draws | None = None) -> None:
        """Climb from scattered points and `known` draws, then from more while new peaks appear."""
        costly, dim = is_costly(self.density), self.density.dim
        count, starts = (min(64 * (dim + 2), 512), 8) if costly else (2048, 64 if dim < 40 else 16)
        count = int(min(count, max(self.density.budget.evaluations_left / 8, 16)))
        self.scattered = found = self._find_support(scatter, count, known)
        rows = _local_tops(found, starts // 2 + 2)
        others = np.setdiff1d(np.flatnonzero(found.log_density > -np.inf), rows)
        rows = np.append(rows, self.rng.permutation(others)[: starts - len(rows)])
        points, heights = found.points[rows], found.log_density[rows]
        if known is not None:
            order = self.rng.permutation(len(known))
            rows = np.unique(order[systematic_resample(known.weights[order], starts // 2)])
            points = np.vstack([known.points[rows], points])
            heights = np.append(known.log_density[rows], heights)
        self._climb_from(points, heights)
        self.thorough = len(self.significant) < 2
        fruitless = 0  # climbs since the last new peak
        for _ in range(int(np.clip(_PASS_DIMENSIONS // dim, 2, _PASSES)) if self.patient else 1):
            before = len(self.significant)
            fruitless += self._search_nearby(count // 2, starts // 2)
            if before > 1:
                fresh = self._evaluate(scatter(starts, self.rng))
                fresh = fresh.take(fresh.log_density > -np.inf)
                self._climb_from(fresh.points, fresh.log_density)
                fruitless += starts
            self.thorough = len(self.significant) < 2
            fruitless *= len(self.significant) <= before
            # One more peak like the others would most likely have turned up in so many climbs.
            enough = _CLIMBS_PER_PEAK * (before + 1) if before > 1 else 0
            if self.unclaimed or (len(self.significant) <= before and fruitless >= enough):
                break
        self.thorough = True

    def _search_nearby(self, count: int, most: int) -> int:
        """Climb from the most promising of `count` points around the peaks; say from how many."""
        nearby = self._evaluate(self._around_peaks(count))
        rows = _local_tops(nearby, most, self.peaks)
        self._climb_from(nearby.points[rows], nearby.log_density[rows])
        return len(rows)

    @property
    def significant(self) -> list[Peak]:
        """The peaks that may hold any mass worth counting."""
        largest = max((peak.log_mass for peak in self.peaks), default=0.0)
        return [peak for peak in self.peaks if peak.log_mass >= largest - 23]

    def _evaluate(self, points: np.ndarray) -> Draws:
        heights = self.density.log_prob(points)
        return Draws(points, heights, heights)

    def _find_support(self, scatter: Scatter, count: int, known: Draws | None) -> Draws:
        batches = [self._evaluate(scatter(count, self.rng))]
        tried, usable = count, np.isfinite(batches[0].log_density).sum()
        most = _MOST_TRIES[is_costly(self.density)] // (1 if self.patient else 16)
        most = min(most, self.density.budget.evaluations_left / 2)
        while known is None and usable < 2 * self.density.dim + 8 and tried < most:
            batches.append(self._evaluate(scatter(tried, self.rng)))
            usable += np.isfinite(batches[-1].log_density).sum()
            tried *= 2
        if known is None and not usable:
            raise NoSupport(
                f"the density is zero or undefined at all {tried} points tried; pass a few points "
                "of its support as samples=, or give tighter bounds"
            )
        heights = np.concatenate([batch.log_density for batch in batches])
        rows = np.argsort(-heights, kind="stable")[:count]
        points = np.concatenate([batch.points for batch in batches])
        return Draws(points[rows], heights[rows], heights[rows])

    def _around_peaks(self, count: int) -> np.ndarray:
        """Points a few to many widths from the peaks, and as far as they lie from one another."""
        gaussians = [peak.gaussian for peak in self.significant]
        centres = np.array([gaussian.centre for gaussian in gaussians])
        owners = self.rng.integers(len(gaussians), size=count)
        noise = self.rng.normal(size=(count, self.density.dim))
        noise *= np.exp(self.rng.uniform(np.log(2), np.log(20), size=(count, 1)))
        points = centres[owners] + self.rng.normal(size=noise.shape) * centres.std(axis=0)
        for k, gaussian in enumerate(gaussians):
            points[owners == k] += noise[owners == k] @ gaussian.frame.T
        return points

    def _climb_from(self, points: np.ndarray, heights: np.ndarray) -> None:
        if not len(points):
            return
        dim, costly = self.density.dim, is_costly(self.density)
        frame = self.peaks[0].gaussian.frame if self.peaks else 0.3 * np.eye(dim)
        start = Climbers(points, heights, np.broadcast_to(frame, (len(points), dim, dim)))
        points, heights, _ = climb(self.density, start, 20 + 4 * dim if costly else 50 + 8 * dim)
        # A low peak can still be wide, but each one costs a Hessian to measure.
        depth = 15 + 2 * dim if costly else 40 + 8 * dim
        pending = np.argsort(-heights)
        for peak in self.peaks:
            pending = pending[~self._belong(points[pending], heights[pending], peak)]
        while len(pending):
            row = pending[0]
            if heights[row] < max((peak.height for peak in self.peaks), default=-np.inf) - depth:
                break
            if len(self.peaks) == MAX_PEAKS:
                self.unclaimed += [(points[i], float(heights[i])) for i in pending]
                break
            peak, pending = summit(self.density, points[row], float(heights[row])), pending[1:]
            if not any(_are_close(peak.gaussian.centre[None], other)[0] for other in self.peaks):
                self.peaks.append(peak)
                pending = pending[~self._belong(points[pending], heights[pending], peak)]

    def _belong(self, points: np.ndarray, heights: np.ndarray, peak: Peak) -> np.ndarray:
        """Which points are on `peak`: close to its top, or with no valley on the way there."""
        same = _are_close(points, peak)
        if len(rows := np.flatnonzero(~same & (heights < peak.height))):
            between = points[rows] + _VALLEY_POSITIONS * (peak.gaussian.centre - points[rows])
            levels = self.density.log_prob(between.reshape(-1, self.density.dim))
            levels = np.vstack([heights[rows], levels.reshape(-1, len(rows))])
            same[rows] = (levels[1:] >= levels[:-1]).all(axis=0)
        return same


def _are_close(points: np.ndarray, peak: Peak) -> np.ndarray:
    return np.linalg.norm(peak.gaussian.whiten(points), axis=1) < 1.5


def _local_tops(found: Draws, most: int, peaks: list[Peak] | None = None) -> np.ndarray:
    """Up to `most` rows that are higher than their nearest neighbours, known peaks among them."""
    points = np.vstack([found.points, *(peak.gaussian.centre for peak in peaks or [])])
    heights = np.append(found.log_density, [peak.height for peak in peaks or []])
    lower, upper = np.quantile(points, [0.25, 0.75], axis=0)
    scaled = (
        ((points - lower) / np.maximum(upper - lower, 1e-300)).clip(-1e6, 1e6).astype(np.float32)
    )
    squares = np.einsum("ij,ij->i", scaled, scaled)
    distances = squares - 2 * scaled[: len(found)] @ scaled.T
    nearest_higher = np.where(heights > found.log_density[:, None], distances, np.inf).min(axis=1)
    lower_neighbours = (distances < nearest_higher[:, None]).sum(axis=1)
    rows = np.flatnonzero((lower_neighbours > 8) & (found.log_density > -np.inf))
    return rows[np.argsort(-found.log_density[rows], kind="stable")[:most]]
