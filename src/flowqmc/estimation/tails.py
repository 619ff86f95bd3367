"""How heavy the tail of the terms of a sum is."""

import math
from typing import NamedTuple

import numpy as np

_FEWEST_VALUES = 64
_TELLING_RATIO = 4.0


class Tail(NamedTuple):
    """The Pareto shape `k` of the largest terms: their variance is infinite above 1/2.

    `standing_out` says that the very largest is far above the others. Without that, as when the
    weights are nearly constant, k describes differences that are too small to matter.
    """

    k: float
    standing_out: bool

    def exceeds(self, limit: float) -> bool:
        """Whether the tail matters and is heavier than `limit`."""
        return self.standing_out and not self.k <= limit


def tail_of(largest: np.ndarray) -> Tail:
    """The tail of a sample, from its largest values. k is -inf if they are all the same."""
    from arviz_stats.base import array_stats

    values = np.sort(largest[largest > 0])
    if len(values) < _FEWEST_VALUES:
        return Tail(math.nan, False)
    threshold = values[-int(min(len(values) / 5, 3 * math.sqrt(len(values)))) - 1]
    if values[-1] - threshold <= 1e-9 * threshold:
        return Tail(-math.inf, False)
    # Ties would break the fit, and psislw negates its input.
    log_values = np.log(values) + np.linspace(0, 1e-10, len(values))
    with np.errstate(all="ignore"):
        k = float(array_stats.psislw(-log_values)[1])
    return Tail(k, bool(values[-1] > _TELLING_RATIO * threshold))
