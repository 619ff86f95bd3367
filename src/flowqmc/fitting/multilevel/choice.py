"""Choosing the map of the locals, by the work that it predicts for a given accuracy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowqmc.fitting.multilevel.structure import Structure
from flowqmc.fitting.multilevel.warm_up import Typical
from flowqmc.maps.conditional.band import solve
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.targets.density import LogDensity

_LARGEST_SHAPED_BLOCK = 4
_MOST_COLOURS = 256  # beyond this, one Hessian has to serve all values of the globals
_FEW_COLOURS = 8
_MOST_TEMPERATURES = 1024
_STEPS = 0.8, 0.4, 0.2
_TRIED_PAIRS = 4


class Trial(NamedTuple):
    """A map, the variance of its log weights at fixed globals, and its predicted work."""

    map: LocalMap
    variance: float
    work: float


@dataclass(frozen=True, eq=False)
class Trials:
    """Tries maps at typical values of the globals, for a goal of `tolerance`.

    Variances count `caution` times, since a few points show nothing of the weights' tails.
    """

    density: LogDensity
    typical: Typical
    tolerance: float
    caution: float
    rng: np.random.Generator

    def best(self, structure: Structure, to_beat: float) -> Trial | None:
        """The best map of a structure; None if none could have less work than `to_beat`."""
        fewest = self._work(structure.shared, 4, 0.0)
        if fewest >= to_beat:
            return None
        newton, fixed = self._gaussians(structure)
        colours = len(structure.band.directions)
        starts = [newton] * (colours <= _MOST_COLOURS) + [fixed] * (colours > _FEW_COLOURS)
        found: list[Trial] = []
        for start in starts:
            found.append(plain := self.tried(start))
            for trial in self._refinements(plain, min(to_beat, *(t.work for t in found))):
                found.append(trial)
        return min(found, key=lambda trial: trial.work)

    def tried(self, local_map: LocalMap) -> Trial:
        """By a few pairs of points at each of a few values of the globals."""
        shared = np.repeat(self.typical.states[-1][:, local_map.shared], _TRIED_PAIRS, axis=0)
        before, log_weights = self.density.budget.evaluations, []
        for start in range(0, len(shared), local_map.batch_size):
            rows = shared[start : start + local_map.batch_size]
            z = self.rng.normal(size=(len(rows), len(local_map.local)))
            points, log_factors = local_map.pairs(self.density.gradient, rows, z)
            heights = self.density.log_prob(points.reshape(-1, self.density.dim))
            log_weights.append(heights.reshape(2, -1) + log_factors)
        gradients = (self.density.budget.evaluations - before) / len(shared)
        first, second = np.hstack(log_weights).reshape(2, -1, _TRIED_PAIRS)
        # For normal log weights, a pair's mean weight has this log of its second moment.
        odd, even = np.mean((first - second) ** 2, axis=1) / 4, np.var(first + second, 1, ddof=1) / 4
        variances = np.nan_to_num(np.logaddexp(odd, -odd) - math.log(2) + even, nan=1e6).clip(0, 1e6)
        # One chain may lie where there is no mass.
        variance = float(np.sort(variances)[:-1].mean())
        work = self._work(local_map.shared, gradients, self.caution * variance)
        return Trial(replace(local_map, gradients=gradients), variance, work)

    def _work(self, shared: np.ndarray, gradients: float, variance: float) -> float:
        """In logs. The error from the globals grows with their number, and falls the faster."""
        of_globals = min(10 * self.tolerance, 0.1) * (1 + len(shared) / 4) ** 2
        return math.log(gradients) + variance + math.log1p(of_globals - math.exp(-variance))

    def _refinements(self, plain: Trial, to_beat: float) -> Iterator[Trial]:
        """Shapes, and then ever longer annealing for as long as that may gain."""
        start, shared = plain.map, plain.map.shared

        def may_gain(gradients: float) -> bool:
            return self._work(shared, start.gradients + gradients, 0.0) < to_beat

        if start.factor is None and start.band.ranks.max() < _LARGEST_SHAPED_BLOCK and may_gain(8):
            yield (trial := self.tried(replace(start, is_shaped=True)))
            to_beat = min(to_beat, trial.work)
        temperatures, steps = 8, _STEPS
        while temperatures <= _MOST_TEMPERATURES and may_gain(2 * temperatures):
            trials = [self.tried(replace(start, temperatures=temperatures, step=s)) for s in steps]
            yield (trial := min(trials, key=lambda trial: trial.variance))
            to_beat, steps = min(to_beat, trial.work), (trial.map.step, trial.map.step / 2)
            temperatures *= 2 if trial.variance < 4 else 4
            # The variance falls at best in proportion to the length.
            if trial.variance * trial.map.temperatures > 4 * _MOST_TEMPERATURES:
                return

    def _gaussians(self, structure: Structure) -> tuple[LocalMap, LocalMap]:
        """One that follows the mode of the locals, and one that only moves with the globals."""
        shared, local, band = structure
        centre, spreads = np.median(self.typical.points, axis=0), self.typical.spreads[shared]
        flat = np.zeros((len(shared), len(local)))
        rough = LocalMap(shared, local, band, centre, spreads, flat, self.typical.scales[local])
        found = rough.gaussians(self.density.gradient, centre[shared][None])
        (mode,) = found.conditionals.filled(found.centres)
        shifts = np.zeros((len(shared) + 1, len(mode)))
        shifts[np.arange(len(shared)), shared] = 1e-3 * spreads
        gradients = self.density.gradient(mode + shifts)[1][:, local]
        mixed = np.nan_to_num(gradients[:-1] - gradients[-1]) / 1e-3
        slopes = solve(found.factors, solve(found.factors, mixed), transposed=True)
        newton = replace(rough, centre=mode, slopes=slopes)
        # The mode is far from the mass if the locals are many and skewed.
        return newton, replace(newton, factor=found.factors[0])
