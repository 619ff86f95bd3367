"""One coordinate of a triangular map, given those before it, as a model to be fitted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowqmc.maps.triangular import feature_count

STEP_LENGTHS = (1.0, 0.4, 0.1)

_MOST_COUPLINGS = 600  # beyond this, the linear terms stay as the whitening has them
_LIKELIHOOD_STEPS = 12
_BEND_PRECISION = 100.0
_MEAN_LOG_ABS_NORMAL = -0.635


class Form(NamedTuple):
    """Which terms are fitted.

    Attributes:
        bent: drivers act through splines; otherwise linearly, on the mean and the log scale.
        parents: for each coordinate, the drivers that act on it; by default, all before it.
        oblique: the drivers' directions are fitted too.
    """

    drivers: int = 0
    skewed: bool = False
    bent: bool = False
    parents: tuple[tuple[int, ...], ...] | None = None
    oblique: bool = False


class Columns(NamedTuple):
    """The free terms of one coordinate: earlier coordinates, then features of the drivers."""

    coupling: np.ndarray
    log_scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(cls, i: int, dim: int, form: Form) -> "Columns":
        """Those of coordinate `i`."""
        coupled = i if dim * (dim - 1) // 2 <= _MOST_COUPLINGS else min(i, form.drivers)
        parents = range(form.drivers) if form.parents is None else form.parents[i]
        blocks = [range(feature_count(j), feature_count(j + 1)) for j in parents if j < i]
        if form.bent and blocks:
            return cls(np.arange(coupled), *[np.concatenate([[0], *blocks])] * 2)
        return cls(np.arange(coupled), np.array([0, *(block[0] for block in blocks)]), np.arange(0))


@dataclass(frozen=True)
class Conditional:
    """Its parameters θ are the offset and couplings, the log scale, the shift, and the shape.

    Terms are laid out as (terms, points). Log densities leave out the normal's constant.
    """

    columns: Columns
    y: np.ndarray
    mean_terms: np.ndarray
    scale_terms: np.ndarray
    shift_terms: np.ndarray
    skewed: bool

    @classmethod
    def of(cls, i: int, y: np.ndarray, psi: np.ndarray, form: Form) -> "Conditional":
        """Coordinate `i` of whitened points `y` (dim, n) with driver features `psi` (terms, n)."""
        columns = Columns.of(i, len(y), form)
        mean_terms = np.vstack([psi[:1], y[columns.coupling]])
        return cls(
            columns, y[i], mean_terms, psi[columns.log_scale], psi[columns.shift], form.skewed
        )

    def split(self, theta: np.ndarray) -> tuple[np.ndarray, ...]:
        """The four parts of θ, as views."""
        a = len(self.mean_terms)
        b = a + len(self.scale_terms)
        c = b + len(self.shift_terms)
        return theta[:a], theta[a:b], theta[b:c], theta[c:]

    def log_prob(self, theta: np.ndarray) -> np.ndarray:
        """The conditional log density at each point."""
        e, _, log_scale, shape = self._residuals(theta)
        if not self.skewed:
            return -e * e / 2 - log_scale
        z = np.sinh(np.exp(shape[1]) * np.arcsinh(e) - shape[0])
        return -z * z / 2 + np.log((1 + z * z) / (1 + e * e)) / 2 + shape[1] - log_scale

    def score_factors(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The score of θ_j as `terms[j] * derivatives[kind[j]]`."""
        e, unshifted, log_scale, shape = self._residuals(theta)
        slope, shape_scores = -e, []
        if self.skewed:
            stretched = np.exp(shape[1]) * np.arcsinh(e)
            z = np.sinh(stretched - shape[0])
            pull = -z * z * z / np.sqrt(1 + z * z)
            slope = pull * np.exp(shape[1]) / np.sqrt(1 + e * e) - e / (1 + e * e)
            shape_scores = [-pull, pull * stretched + 1]
        derivatives = np.array([-slope, -slope * unshifted - 1, *shape_scores])
        blocks = [self.mean_terms * np.exp(-log_scale), self.scale_terms, self.shift_terms]
        terms = np.vstack([*blocks, np.ones((len(shape), len(e)))])
        kind = np.repeat([0, 1, 0, 2, 3], [*map(len, blocks), self.skewed, self.skewed])
        return terms, derivatives, kind

    def most_likely(self, weights: np.ndarray) -> np.ndarray:
        """The θ of maximum likelihood, by Fisher scoring.

        Bends in the log scale have a prior, or they would shrink the scale onto the last point.
        """
        theta = self._start(weights)
        precisions = np.zeros_like(theta)
        self.split(precisions)[1][self._is_bend] = _BEND_PRECISION * (weights @ weights)

        def objective(theta: np.ndarray) -> float:
            return float(weights @ self.log_prob(theta) - precisions @ theta**2 / 2)

        best, roots = objective(theta), np.sqrt(weights)
        for _ in range(_LIKELIHOOD_STEPS):
            terms, derivatives, kind = self.score_factors(theta)
            weighted = derivatives * weights
            gradient = (terms @ weighted.T)[np.arange(len(kind)), kind] - precisions * theta
            products = weighted @ derivatives.T
            terms *= roots  # a product with its own transpose takes half the time
            information = terms @ terms.T * products[np.ix_(kind, kind)]
            step = damped_solve(information + np.diag(precisions), gradient)
            if not step @ gradient > 5e-4:
                break
            for length in STEP_LENGTHS:
                if (value := objective(theta + length * step)) > best:
                    theta, best = theta + length * step, value
                    break
            else:
                break
        return theta

    @property
    def _is_bend(self) -> np.ndarray:
        linear = [0, *map(feature_count, range(len(self.columns.coupling)))]
        return ~np.isin(self.columns.log_scale, linear)

    def _start(self, weights: np.ndarray) -> np.ndarray:
        """Alternating least squares, since scoring would creep across the decades of a funnel."""
        size = sum(map(len, (self.mean_terms, self.scale_terms, self.shift_terms)))
        theta = np.zeros(size + 2 * self.skewed)
        standard, (mean, scale, *_) = theta.copy(), self.split(theta)
        for _ in range(2 if len(scale) > 1 else 0):
            sizes = np.log((self.y - mean @ self.mean_terms) ** 2 + 1e-24) / 2
            scale[:] = _least_squares(self.scale_terms, sizes - _MEAN_LOG_ABS_NORMAL, weights)
            mean[:] = _least_squares(
                self.mean_terms, self.y, weights * np.exp(-2 * scale @ self.scale_terms)
            )
        return theta if weights @ (self.log_prob(theta) - self.log_prob(standard)) > 0 else standard

    def _residuals(self, theta: np.ndarray) -> tuple[np.ndarray, ...]:
        mean, scale, shift, shape = self.split(theta)
        log_scale = scale @ self.scale_terms
        unshifted = (self.y - mean @ self.mean_terms) * np.exp(-log_scale)
        return unshifted - shift @ self.shift_terms, unshifted, log_scale, shape


def _least_squares(terms: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Damped, weighted least squares for terms (terms, points)."""
    scaled = terms * np.sqrt(weights)
    return damped_solve(scaled @ scaled.T, terms @ (weights * values))


def damped_solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A damped solve: the features are nearly collinear, and large terms extrapolate badly."""
    if not (np.isfinite(matrix).all() and np.isfinite(vector).all()):
        return np.zeros_like(vector)
    return np.linalg.solve(matrix + np.diag(1e-4 * np.diag(matrix) + 1e-12), vector)
