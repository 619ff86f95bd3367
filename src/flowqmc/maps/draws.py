"""Weighted points that stand in for a density."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flowqmc.weights import effective_size, from_logs, log_sum_exp, systematic_resample


@dataclass(frozen=True, eq=False)
class Draws:
    """Points (n, dim), the log density at them, and log weights whose total estimates its mass."""

    points: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def empty(cls, dim: int) -> "Draws":
        """No points."""
        return cls(np.empty((0, dim)), np.empty(0), np.empty(0))

    @classmethod
    def joined(cls, batches: Sequence["Draws"]) -> "Draws":
        """Draws of several densities as draws of their sum."""
        columns = zip(*((b.points, b.log_density, b.log_weights) for b in batches), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def weights(self) -> np.ndarray:
        """The weights, scaled to sum to 1."""
        return from_logs(self.log_weights)

    @cached_property
    def effective_size(self) -> float:
        """The number of independent, unweighted draws that would tell as much."""
        return effective_size(self.weights)

    @cached_property
    def log_mass(self) -> float:
        """The log of the total weight."""
        return float(log_sum_exp(self.log_weights))

    def times(self, log_factor: np.ndarray | float) -> "Draws":
        """Draws of the density multiplied by a function, given by its log at these points."""
        return Draws(self.points, self.log_density + log_factor, self.log_weights + log_factor)

    def take(self, rows: np.ndarray) -> "Draws":
        """Some of the points, with their weights as they are."""
        return Draws(self.points[rows], self.log_density[rows], self.log_weights[rows])

    def resampled(self, n: int, rng: np.random.Generator) -> "Draws":
        """`n` equally weighted points in a random order; heavy ones repeat."""
        order = rng.permutation(len(self))
        rows = order[systematic_resample(self.weights[order], n, rng.random())]
        return Draws(self.points[rows], self.log_density[rows], np.full(n, -np.log(n)))

    def thinned(self, n: int) -> "Draws":
        """At most `n` points of positive weight, chosen so as to keep the tails."""
        rows, log_scales = self.thinning(n)
        return Draws(self.points[rows], self.log_density[rows], self.log_weights[rows] + log_scales)

    def thinning(self, n: int, leverage: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The rows that `thinned` keeps, in order, and the logs of the factors on their weights.

        With a positive `leverage` for each point, half are chosen by their weight times that.
        """
        rows = np.flatnonzero(self.weights > 1e-14)
        if len(rows) <= n:
            return rows, np.zeros(len(rows))
        # Each point is kept at most once, with a chance that follows the root of its weight.
        chances = np.sqrt(self.weights[rows])
        if leverage is not None:
            moments = self.weights[rows] * leverage[rows]
            chances = chances / chances.sum() + moments / moments.sum()
        for _ in range(4):
            chances = np.minimum(chances * n / chances.sum(), 1.0)
        kept = np.unique(systematic_resample(chances, int(chances.sum())))
        return rows[kept], -np.log(chances[kept])
