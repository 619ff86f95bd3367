"""What the known peaks lead one to expect of a density, and which points depart from that."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flowqmc.fitting.laplace import Peak
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import Triangular
from flowqmc.maps.unit_box import UnitBox
from flowqmc.targets.density import LogDensity

_VALLEY_POSITIONS = np.array([0.03, 0.15, 0.5, 0.85])[:, None, None]


@dataclass(frozen=True, eq=False)
class Landscape:
    """At least one peak of a density.

    Far from a peak, the probit of a bounded parameter bends its level sets out of all recognition.
    Expectations for such places are therefore formed in plain coordinates, which undo the probits.
    """

    density: LogDensity
    peaks: tuple[Peak, ...]

    def on_a_peak(self, draws: Draws) -> np.ndarray:
        """Which points have no valley on the way to the nearest peak that is about as high."""
        heights = np.array([peak.height for peak in self.peaks])
        terms = self._metric.log_terms(np.vstack([draws.points, self.peaks[0].gaussian.centre]))
        is_high_enough = heights[:, None] > draws.log_density - 1
        closeness = np.where(is_high_enough, terms[:, :-1] - terms[0, -1], -np.inf)
        nearest, is_lower = closeness.argmax(axis=0), is_high_enough.any(axis=0)
        heights, same = heights[nearest], closeness.max(axis=0) > -1
        tops = np.array([self.peaks[index].gaussian.centre for index in nearest])
        box = self.density.unit_box
        for straight in (None,) if box.is_unbounded else (None, box):
            if len(rows := np.flatnonzero(is_lower & ~same)):
                between = _between(draws.points[rows], tops[rows], straight)
                levels = self.density.log_prob(between).reshape(-1, len(rows))
                levels = np.vstack([draws.log_density[rows], levels, heights[rows]])
                # A valley is lower than something on each side of it.
                before = np.maximum.accumulate(levels)
                after = np.maximum.accumulate(levels[::-1])[::-1]
                same[rows] = (levels >= np.minimum(before, after) - 0.1).all(axis=0)
        return same

    def by_rank(self, draws: Draws) -> np.ndarray:
        """The rows in order of their rank in closeness to a peak over their rank in height.

        Around a Gaussian the two ranks agree. Ranks need no guess at how fast the tails fall.
        """
        by_height = np.argsort(-draws.log_density, kind="stable")
        indices, closeness = _nearest(self._metric, draws.points[by_height])
        closeness_ranks = np.argsort(np.argsort(-closeness, kind="stable"))
        ratios = (closeness_ranks + 10) / (np.arange(len(draws)) + 10)
        order = np.argsort(-ratios, kind="stable")
        return by_height[order[_in_turns(indices[order])]]

    def by_fall(self, draws: Draws) -> np.ndarray:
        """The rows in order of how little they have fallen, beside the nearest peak's Gaussian.

        Each is compared with others at about its distance, since tails may be heavy.
        """
        points, log_slopes = self._box.constrain(draws.points)
        indices, closeness = _nearest(self._plain_metric, points)
        falls = self._plain_heights[indices] - draws.log_density + log_slopes.sum(axis=1)
        rows = np.flatnonzero(closeness < -self.density.dim)
        rows = rows[np.argsort(closeness[rows], kind="stable")]
        ratios, scores = falls[rows] / -closeness[rows], [np.empty(0)]
        for band in np.array_split(ratios, len(rows) // 64 + 1) if len(rows) else ():
            lower, middle, upper = np.quantile(band, [0.25, 0.5, 0.75])
            scores.append((band - middle) / (upper - lower + 1e-3 * abs(middle) + 1e-300))
        rows = rows[np.argsort(np.concatenate(scores), kind="stable")]
        return rows[_in_turns(indices[rows])]

    def around(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points a few to many widths from the best peaks, or as far as those are apart."""
        best = self._plain_metric.take(np.flatnonzero(self._is_notable))
        centres = np.array([gaussian.centre for gaussian in best.components])
        own, a, b = rng.integers(len(best), size=(3, count))
        # The widest peaks fill most of each level set, and so have the most room to hide another.
        leaps = rng.random(count) < 0.15
        widest = rng.choice(len(best), count, p=np.exp(best.log_masses))
        own = np.where(leaps, own, widest)
        noise = rng.normal(size=(count, self.density.dim))
        # The radius grows with the root of the dimension by itself.
        widest_scale = np.clip(22 / math.sqrt(self.density.dim), 3, 9)
        noise *= np.exp(rng.uniform(math.log(1.3), math.log(widest_scale), (count, 1)))
        for index in np.unique(own):
            noise[own == index] = noise[own == index] @ best.components[index].factor.T
        points = centres[own] + noise + (centres[a] - centres[b]) * leaps[:, None]
        reflected = np.abs((points + 1) % 2 - 1).clip(1e-300, 1 - 1e-16)
        return self._box.unconstrain(np.where(self._box.intervals, reflected, points))

    @property
    def notable_share(self) -> float:
        """The share of the peaks whose mass is near that of the best."""
        return float(self._is_notable.mean())

    @cached_property
    def _is_notable(self) -> np.ndarray:
        masses = np.nan_to_num([peak.log_mass for peak in self.peaks], nan=-np.inf)
        return masses >= masses.max() - 10

    @cached_property
    def _box(self) -> UnitBox:
        """A positive parameter keeps its log, in which its peaks are usually the rounder."""
        return self.density.unit_box._replace(half_lines=np.zeros(self.density.dim, bool))

    @cached_property
    def _metric(self) -> Mixture:
        return _metric([peak.gaussian for peak in self.peaks])

    @cached_property
    def _plain_peaks(self) -> tuple[np.ndarray, np.ndarray]:
        return self._box.constrain(np.array([peak.gaussian.centre for peak in self.peaks]))

    @cached_property
    def _plain_heights(self) -> np.ndarray:
        return np.array([peak.height for peak in self.peaks]) - self._plain_peaks[1].sum(axis=1)

    @cached_property
    def _plain_metric(self) -> Mixture:
        if self._box.is_unbounded:
            return self._metric
        centres, slopes = self._plain_peaks[0], np.exp(np.maximum(self._plain_peaks[1], -30))
        factors = slopes[:, :, None] * [peak.gaussian.factor for peak in self.peaks]
        return _metric(list(map(Triangular.affine, centres, factors)))


def _between(starts: np.ndarray, ends: np.ndarray, box: UnitBox | None) -> np.ndarray:
    """Points on the way from each start to its end, which is straight on R^dim or in the `box`."""
    points = (starts + _VALLEY_POSITIONS * (ends - starts)).reshape(-1, starts.shape[1])
    if box is None:
        return points
    in_box = box.unconstrain(_between(box.constrain(starts)[0], box.constrain(ends)[0], None))
    return np.where(np.isfinite(in_box), in_box, points)


def _metric(gaussians: list[Triangular]) -> Mixture:
    """The mixture in which every term is as high as the others."""
    return Mixture.of(gaussians, [gaussian.log_volume for gaussian in gaussians])


def _nearest(metric: Mixture, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest components, and minus half the squared distances to them in their own widths."""
    indices, log_terms = metric.most_responsible(np.vstack([points, metric.components[0].centre]))
    return indices[:-1], log_terms[:-1] - log_terms[-1]


def _in_turns(labels: np.ndarray) -> np.ndarray:
    """An order that takes the first row of each label, then the second of each, and so on.

    Otherwise the flanks of one peak would crowd out all other places.
    """
    order = np.argsort(labels, kind="stable")
    turns = np.empty(len(labels), int)
    turns[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.argsort(turns, kind="stable")
