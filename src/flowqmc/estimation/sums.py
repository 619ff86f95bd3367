"""Weighted sums that can be merged, so that memory does not grow with the number of points."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

TAIL_SIZE = 2048

_MANY_OUTPUTS = 64


@dataclass(frozen=True, eq=False)
class Tally:
    """Counts of what happened to the points."""

    calls: int = 0
    folded: int = 0
    invalid: int = 0
    heaviest_log_weight: float = -math.inf
    heaviest_point: np.ndarray = field(default_factory=lambda: np.empty(0))
    # The rest are sums of the weights that undo the widening, so far-out points hardly count.
    zero_mass: float = 0.0
    overflow_mass: float = 0.0  # where an output is not finite, or a point is close to that
    invalid_mass: float = 0.0
    worst_invalid_mass: float = 0.0
    worst_invalid_point: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __add__(self, other: "Tally") -> "Tally":
        worst = max(self, other, key=lambda tally: tally.worst_invalid_mass)
        heavier = max(self, other, key=lambda tally: tally.heaviest_log_weight)
        return replace(
            worst,
            calls=self.calls + other.calls,
            folded=self.folded + other.folded,
            invalid=self.invalid + other.invalid,
            heaviest_log_weight=heavier.heaviest_log_weight,
            heaviest_point=heavier.heaviest_point,
            overflow_mass=self.overflow_mass + other.overflow_mass,
            zero_mass=self.zero_mass + other.zero_mass,
            invalid_mass=self.invalid_mass + other.invalid_mass,
        )


@dataclass(frozen=True, eq=False)
class Sums:
    """Sums of weights w and of centred outputs d, in units of exp(`log_scale`)."""

    log_scale: float
    weight: np.ndarray  # Σ w, for each replicate
    weighted: np.ndarray  # Σ w d, for each replicate and output
    square_weight: float  # Σ w²
    moments: np.ndarray  # Σ |w d| and Σ |w| d² / unit, for each output
    peaks: np.ndarray  # the largest terms of those two sums
    top_weights: np.ndarray  # the largest |w|
    top_terms: np.ndarray  # the largest |w d|, of the worst output in its own units

    @classmethod
    def empty(cls, replicates: int, outputs: int, log_scale: float = -math.inf) -> "Sums":
        """The sums of no points."""
        per_output, none = np.zeros((2, outputs)), np.empty(0)
        weighted = np.zeros((replicates, outputs))
        return cls(
            log_scale, np.zeros(replicates), weighted, 0.0, per_output, per_output, none, none
        )

    @classmethod
    def of(
        cls,
        log_scale: float,
        weights: np.ndarray,
        outputs: np.ndarray,
        owners: np.ndarray,
        replicates: int,
        centre: np.ndarray,
        units: np.ndarray,
    ) -> "Sums":
        """The sums of `outputs` (n, size) about `centre`, for points sorted by their replicate.

        With many outputs this is the bulk of a run, so it works in place.
        """
        # NumPy is quick only along the longer axis, if that is the one that is contiguous.
        order = "C" if len(centre) < _MANY_OUTPUTS else "F"
        deviations = np.subtract(outputs.T, centre[:, None], order=order)
        weighted, sizes = np.zeros((replicates, len(deviations))), np.abs(weights)
        ends = np.searchsorted(owners, np.arange(replicates + 1))
        for replicate in np.flatnonzero(np.diff(ends)):
            rows = slice(ends[replicate], ends[replicate + 1])
            weighted[replicate] = deviations[:, rows] @ weights[rows]
        distances = np.abs(deviations, out=deviations)
        distances /= units[:, None]  # d² alone could leave the range
        terms = distances * sizes
        total, peak, top_terms = distances @ sizes, terms.max(axis=1), terms.max(axis=0)
        squares = np.multiply(terms, distances, out=terms)
        return cls(
            log_scale,
            np.bincount(owners, weights, replicates),
            weighted,
            float(weights @ weights),
            np.array([total, squares @ np.ones(len(sizes))]) * units,
            np.array([peak, squares.max(axis=1)]) * units,
            _largest(sizes),
            _largest(top_terms),
        )

    def merged(self, other: "Sums", first_replicate: int = 0) -> "Sums":
        """Both together, with the replicates of `other` numbered from `first_replicate`."""
        log_scale = max(self.log_scale, other.log_scale)
        a, b = (
            math.exp(s.log_scale - log_scale) if s.log_scale > -math.inf else 0.0
            for s in (self, other)
        )
        rows = slice(first_replicate, first_replicate + len(other.weight))
        missing = max(rows.stop - len(self.weight), 0)
        weight = np.append(a * self.weight, np.zeros(missing))
        weighted = np.vstack([a * self.weighted, np.zeros((missing, self.weighted.shape[1]))])
        weight[rows] += b * other.weight
        weighted[rows] += b * other.weighted
        return Sums(
            log_scale,
            weight,
            weighted,
            a * a * self.square_weight + b * b * other.square_weight,
            a * self.moments + b * other.moments,
            np.maximum(a * self.peaks, b * other.peaks),
            _largest(np.append(a * self.top_weights, b * other.top_weights)),
            _largest(np.append(a * self.top_terms, b * other.top_terms)),
        )


def _largest(values: np.ndarray) -> np.ndarray:
    return values if len(values) <= TAIL_SIZE else np.partition(values, -TAIL_SIZE)[-TAIL_SIZE:]
