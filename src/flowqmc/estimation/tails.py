"""How heavy the tail of the terms of a sum is."""

import math
from typing import Any, NamedTuple

import numpy as np

HEAVY_K = 0.7

_FEWEST_VALUES = 64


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
        """How many more terms like the largest an error bar allows for.

        The scatter of the replicates says nothing of rare terms that none of them met.
        """
        return 10.0 if self.exceeds(HEAVY_K) else 1.0 if self.exceeds(0.4) else 0.0

    def spoils(self, tolerance: float) -> bool:
        """Whether the tail is heavy, and the terms that it may hide are not negligible."""
        return self.exceeds(HEAVY_K) and self.unseen_points * self.top_share > tolerance


def tail_of(largest: np.ndarray, count: int) -> Tail:
    """The tail of `count` values, from the largest of them. k is -inf if they are all the same."""
    from arviz_stats.base.array import array_stats

    values = np.sort(largest[largest > 0])
    if len(values) < _FEWEST_VALUES:
        return Tail(math.nan, 1.0)
    threshold = values[-int(min(len(values) / 5, 3 * math.sqrt(len(values)))) - 1]
    if values[-1] - threshold <= 1e-9 * threshold:
        return Tail(-math.inf, 1.0)
    # Ties would break the fit, and psislw negates its input.
    log_values = np.log(values) + np.linspace(0, 1e-10, len(values))
    # This efficiency makes it fit as long a tail as the whole sample would have.
    r_eff: Any = min(len(values) / count, 1.0)
    with np.errstate(all="ignore"):
        k = float(array_stats.psislw(-log_values, r_eff=r_eff)[1])
    return Tail(k, float(values[-1] / threshold))
