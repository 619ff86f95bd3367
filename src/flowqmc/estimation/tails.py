"""How heavy the tail of the terms of a sum is."""

import math
from typing import NamedTuple

import numpy as np

from flowqmc.weights import from_logs

HEAVY_K = 0.7

_FEWEST_VALUES = 64
_HEAVY_POINTS = 10.0


class Tail(NamedTuple):
    """The Pareto shape `k` of the largest terms: their variance is infinite above 1/2.

    `reach` is the very largest term over the smallest one in the tail. Where that is small, as when
    the weights are nearly constant, k describes differences that do not matter.
    """

    k: float
    reach: float
    top_share: float = 0.0  # the very largest term, in the units of a tolerance

    def exceeds(self, limit: float) -> bool:
        """Whether the tail matters and is heavier than `limit`."""
        return self.reach > max(3.0, 16 * limit) and not self.k <= limit

    @property
    def unseen_points(self) -> float:
        """How many more terms like the largest an error bar should allow for."""
        return _HEAVY_POINTS if self.exceeds(HEAVY_K) else float(self.exceeds(0.4))

    def spoils(self, tolerance: float) -> bool:
        """Whether the tail is heavy, and the terms that it may hide are not negligible."""
        return self.exceeds(HEAVY_K) and _HEAVY_POINTS * self.top_share > tolerance


def tail_of(largest: np.ndarray, count: int) -> Tail:
    """The tail of `count` values, from the largest of them. k is -inf if they are all the same."""
    values = np.sort(largest[largest > 0])
    if len(values) < _FEWEST_VALUES:
        return Tail(math.nan, 1.0)
    threshold = values[-_tail_size(len(values)) - 1]
    if values[-1] - threshold <= 1e-9 * threshold:
        return Tail(-math.inf, 1.0)
    tail = values[-min(_tail_size(max(count, len(values))), len(values) - 1) - 1 :] / values[-1]
    tail *= np.linspace(1, 1 + 1e-10, len(tail))  # ties would break the fit
    return Tail(_pareto_shape(tail[1:] - tail[0]), float(values[-1] / threshold))


def _tail_size(count: int) -> int:
    return int(min(count / 5, 3 * math.sqrt(count)))


@np.errstate(all="ignore")
def _pareto_shape(excesses: np.ndarray) -> float:
    """Zhang and Stephens's (2009) estimate from sorted excesses, pulled towards 1/2 as in PSIS.

    ArviZ gives the same, but takes longer to import than most integrals take to run.
    """
    n = len(excesses)
    grid = 30 + math.isqrt(n)
    quantiles = np.sqrt(grid / (np.arange(grid) + 0.5)) - 1
    rates = quantiles / (3 * excesses[(n + 2) // 4 - 1]) - 1 / excesses[-1]  # shape over scale
    shapes = np.log1p(np.outer(rates, excesses)).mean(axis=1)
    rate = rates @ from_logs(n * (np.log(rates / shapes) - shapes))
    return float((np.log1p(rate * excesses).sum() + 10 * 0.5) / (n + 10))
