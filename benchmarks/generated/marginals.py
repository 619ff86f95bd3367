"""Distributions of one coordinate, with exact tail probabilities and exponential moments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from benchmarks.generated import quadrature


def log_normal_mass(lower, upper):
    """log(Φ(upper) - Φ(lower)), accurate in both tails."""
    lower, upper = np.where(lower > 0, -upper, lower), np.where(lower > 0, -lower, upper)
    log_lower, log_upper = special.log_ndtr(lower), special.log_ndtr(upper)
    with np.errstate(divide="ignore"):  # an empty interval
        return log_upper + np.log(-np.expm1(log_lower - log_upper))


@dataclass(frozen=True)
class NormalMixture:
    """A mixture of normals, each truncated to the same interval. The shares sum to 1."""

    log_shares: np.ndarray
    locs: np.ndarray
    scales: np.ndarray
    lower: float = -np.inf
    upper: float = np.inf

    def tail(self, level):
        """P(z > level)."""
        above = self._log_mass(np.clip(level, self.lower, self.upper), self.locs)
        return np.exp(self._log_heights + above).sum()

    def log_mgf(self, rate):
        """log E[exp(rate z)]."""
        tilted = self._log_mass(self.lower, self.locs + rate * self.scales**2)
        exponents = rate * self.locs + (rate * self.scales) ** 2 / 2
        return special.logsumexp(self._log_heights + tilted + exponents)

    @cached_property
    def _log_heights(self):
        return self.log_shares - self._log_mass(self.lower, self.locs)

    def _log_mass(self, lower, locs):
        return log_normal_mass((lower - locs) / self.scales, (self.upper - locs) / self.scales)


@dataclass(frozen=True)
class Shape:
    """A density on the line, up to a constant, that is smooth except perhaps at zero."""

    log_density: Callable

    @cached_property
    def rule(self):
        """Nodes, and the log of the mass that each stands for."""
        sides = self._beyond(0.0, -1), self._beyond(0.0, 1)
        return tuple(np.concatenate(part) for part in zip(*sides, strict=True))

    @cached_property
    def log_mass(self):
        return special.logsumexp(self.rule[1])

    def tail(self, level):
        # Integrating away from zero keeps the kink out of the range.
        side = 1 if level >= 0 else -1
        outer = np.exp(self._beyond(level, side)[1] - self.log_mass).sum()
        return outer if side == 1 else 1 - outer

    def log_mgf(self, rate):
        """Astronomically large where it does not exist."""
        nodes, log_masses = self.rule
        return special.logsumexp(log_masses + rate * nodes) - self.log_mass

    def _beyond(self, level, side):
        distances, log_weights = quadrature.half_line()
        nodes = level + side * distances
        with np.errstate(over="ignore"):
            return nodes, log_weights + self.log_density(nodes)
