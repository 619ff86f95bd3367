"""Column-by-column maps that tame heavy tails and skew."""

from dataclasses import dataclass

import numpy as np
from scipy import special

_STRAIGHT = 1e3  # a bend this many spreads out leaves the bulk linear
_TAIL_BENDS = (3, 1, 0.3)
_SKEW_BENDS = (3, 1, 0.3, 0.1, 0.03, 1e-2, 1e-3, 1e-4, 1e-6)
_LEAST_GAIN = 0.01
_LARGEST_EXPONENT = 500


@dataclass(frozen=True, eq=False)
class Warp:
    """y = (asinh((x - centre) / bend) - mean) / sd: linear near the centre, logarithmic beyond."""

    centre: np.ndarray
    bend: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, *, skew: bool) -> "Warp":
        """The warp that makes each column of `x` most nearly standard normal.

        With `skew` the bend may sit at the lower end of a column, which gives square-root-like
        and logarithmic scales. A column that a warp would barely improve stays linear.
        """
        x = np.sort(x, axis=0)
        median, spread = median_and_spread(x)
        normal_scores = special.ndtri((np.arange(len(x)) + 0.5) / len(x))
        normal_scores /= normal_scores.std()

        def normality(centre: np.ndarray, bend: np.ndarray) -> np.ndarray:
            return normal_scores @ cls.standardising(x, centre, bend).forward(x) / len(x)

        candidates = [(median, share * spread) for share in _TAIL_BENDS]
        if skew:
            candidates += [(np.minimum(x[0], 0), share * spread) for share in _SKEW_BENDS]
        centre, bend = median, _STRAIGHT * spread
        to_beat = normality(centre, bend) + _LEAST_GAIN
        for candidate in candidates:
            score = normality(*candidate)
            centre, bend = np.where(score > to_beat, candidate, (centre, bend))
            to_beat = np.maximum(to_beat, score + _LEAST_GAIN / 10)
        return cls.standardising(x, centre, bend)

    @classmethod
    def robust(cls, x: np.ndarray) -> "Warp":
        """The nearly linear warp that standardises by the median and the spread."""
        median, spread = median_and_spread(x)
        return cls(
            median, _STRAIGHT * spread, np.zeros_like(median), np.full_like(median, 1 / _STRAIGHT)
        )

    @classmethod
    def standardising(cls, x: np.ndarray, centre: np.ndarray, bend: np.ndarray) -> "Warp":
        """The warp with this centre and bend that gives `x` mean 0 and variance 1."""
        y = np.arcsinh((x - centre) / bend)
        sd = y.std(axis=0)
        return cls(centre, bend, y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, sd, 1))

    def forward(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (np.arcsinh((x - self.centre) / self.bend) - self.mean) / self.sd

    def inverse(self, y: np.ndarray) -> np.ndarray:
        return self.centre + self.bend * np.sinh(self._exponent(y))

    def inverse_log_jacobian(self, y: np.ndarray) -> np.ndarray:
        """log |∂x/∂y| at each row of `y`."""
        return (np.log(np.cosh(self._exponent(y))) + np.log(self.bend * self.sd)).sum(axis=-1)

    def _exponent(self, y: np.ndarray) -> np.ndarray:
        return np.clip(self.mean + self.sd * y, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)


def median_and_spread(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per column: the median, and a positive scale that outliers do not move.

    For normal data the scale is the standard deviation. Ties at the median are left out of it, so
    that counts and flags get the size of their typical step.
    """
    median = np.median(x, axis=0)
    deviations = np.sort(np.abs(x - median), axis=0)
    ties = (deviations == 0).sum(axis=0)
    middle = np.minimum((ties + len(x)) // 2, len(x) - 1)
    spread = np.take_along_axis(deviations, middle[None], axis=0)[0] / special.ndtri(0.75)
    return median, np.where(spread > 0, spread, 1.0)
