"""Choosing the map of the locals, by the work that it predicts for a given accuracy."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from flowqmc.fitting.multilevel.warm_up import Typical
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.targets.density import LogDensity

LARGEST_SHAPED_BLOCK = 4

_TRIED_PAIRS = 4
_TEMPERATURES = 8, 16, 32, 64, 128, 256
_STEPS = 0.8, 0.4, 0.2
_SCATTER_OF_ANNEALING = 0.4  # as a variance: its moves undo the evenness of the points
_VARIANCE_PER_GLOBAL = 0.1
_CLOSE_VARIANCE = 0.3
_RISK_OF_FIXED = 10.0  # on its work: far out in the globals it fits worse than its trial shows
_HOPELESS = 1e6


class Trial(NamedTuple):
    """A map, the variance of its log weights at fixed globals, and the log of its likely work."""

    map: LocalMap
    variance: float
    work: float


@dataclass(eq=False)
class Trials:
    """Maps that have been tried at typical values of the globals, for a goal of `tolerance`.

    Variances count `caution` times, since a few points show nothing of the weights' tails.
    """

    density: LogDensity
    typical: Typical
    tolerance: float
    caution: float
    rng: np.random.Generator
    made: list[Trial] = field(default_factory=list)

    @property
    def best(self) -> Trial:
        return min(self.made, key=lambda trial: trial.work)

    @property
    def has_close_gaussian(self) -> bool:
        """Whether the locals hardly change their shape with the globals."""
        return any(t.map.factor is not None and t.variance < _CLOSE_VARIANCE for t in self.made)

    def offer(self, gaussian: LocalMap) -> None:
        """Try a map with no step beyond its Gaussian, unless it would be too dear if exact."""
        fewest = len(gaussian.band.directions) if gaussian.factor is None else 2
        if self._may_gain(gaussian, fewest, 0.0):
            self._tried(gaussian)

    def refine(self) -> None:
        """Try shapes and annealing on top of the Gaussians, the closest first."""
        for plain in sorted(self.made, key=lambda trial: trial.variance):
            start = plain.map
            is_apart = start.factor is None and start.band.ranks.max() < LARGEST_SHAPED_BLOCK
            if is_apart and self._may_gain(start, start.gradients + 8, 0.0):
                self._tried(replace(start, is_shaped=True))
            self._anneal(plain)

    def _anneal(self, plain: Trial) -> None:
        """Ever longer, for as long as that may gain."""
        last, steps = plain, _STEPS
        for count in _TEMPERATURES:
            # The variance falls at best in proportion to the length.
            least = last.variance * max(last.map.temperatures, 1) / count
            annealed = replace(plain.map, temperatures=count)
            if least < 2 and self._may_gain(annealed, plain.map.gradients + 2 * count, least):
                trials = [self._tried(replace(annealed, step=step)) for step in steps]
                last = min(trials, key=lambda trial: trial.variance)
                steps = last.map.step, last.map.step / 2

    def _tried(self, local_map: LocalMap) -> Trial:
        """By a few pairs of points at the globals of each chain."""
        shared = np.repeat(self.typical.states[-1][:, local_map.shared], _TRIED_PAIRS, axis=0)
        before = self.density.budget.evaluations
        z = self.rng.normal(size=(len(shared), len(local_map.local)))
        points, log_factors = local_map.pairs(self.density.gradient, shared, z)
        heights = self.density.log_prob(points.reshape(-1, self.density.dim))
        log_weights = heights.reshape(2, -1) + log_factors
        gradients = (self.density.budget.evaluations - before) / len(shared)
        variances = _variances(*log_weights.reshape(2, -1, _TRIED_PAIRS))
        variance = float(np.sort(variances)[:-1].mean())  # one chain may lie where there is no mass
        work = self._work(local_map, gradients, variance)
        self.made.append(Trial(replace(local_map, gradients=gradients), variance, work))
        return self.made[-1]

    def _may_gain(self, local_map: LocalMap, gradients: float, variance: float) -> bool:
        return not self.made or self._work(local_map, gradients, variance) < self.best.work

    def _work(self, local_map: LocalMap, gradients: float, variance: float) -> float:
        """The error from the globals grows with their number, and counts less in a long run."""
        count = len(local_map.shared)
        variance = self.caution * variance + _SCATTER_OF_ANNEALING * (local_map.temperatures > 0)
        of_globals = min(10 * self.tolerance, 0.1) * (1 + count / 4) ** 2
        risk = 1 if local_map.factor is None else _RISK_OF_FIXED
        log_cost = math.log(risk * gradients) + _VARIANCE_PER_GLOBAL * count
        return log_cost + variance + math.log1p(of_globals - math.exp(-variance))


def _variances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row of pairs of log weights, the log of their mean weight's second moment.

    That is by the formula for normal log weights, since a few points would understate it.
    """
    odd, even = np.mean((first - second) ** 2, axis=1) / 4, np.var(first + second, 1, ddof=1) / 4
    variances = np.logaddexp(odd, -odd) - math.log(2) + even
    return np.nan_to_num(variances, nan=_HOPELESS).clip(0, _HOPELESS)
