"""The coordinates of a triangular map, each given those before it, as a model to be fitted.

Arrays are laid out as (coordinates or terms, points). Only a residual is formed in double
precision, where it may cancel. The rest takes a third of the time in single precision, and rounds
far less than the damping changes.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from flowqmc.maps.hyperbolic import arcsinh, sinh
from flowqmc.maps.triangular import driver_features, feature_count

SINGLE = np.float32

_MOST_COUPLINGS = 600  # beyond this, the linear terms stay as the whitening has them
_LARGEST_EXPONENT = 30.0  # its square is still finite in single precision
_LARGEST_RESIDUAL = 1e13
_DRIVER_STEP = 4e-3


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


class Free(NamedTuple):
    """The parameters that are fitted for one coordinate.

    Attributes:
        linear: how many of 1, y_0, y_1, ... enter its mean.
        features: those of the drivers that enter its log scale, and any shift.
        columns: where its parameters lie in a row of θ.
        terms: for each, what it multiplies: the linear terms, followed by the features.
        kinds: for each, which of `Residuals.derivatives` the chain rule brings.
    """

    linear: int
    features: np.ndarray
    columns: np.ndarray
    terms: np.ndarray
    kinds: np.ndarray


@dataclass(frozen=True, eq=False)
class Layout:
    """θ has a row for each coordinate: offset and couplings, log scale, shift, skew, log power."""

    form: Form
    free: tuple[Free, ...]
    linear: int
    features: int

    @staticmethod
    @lru_cache(256)
    def of(dim: int, form: Form) -> "Layout":
        coupled = dim - 1 if dim * (dim - 1) // 2 <= _MOST_COUPLINGS else form.drivers
        linear, features = 1 + coupled, feature_count(form.drivers)

        def free(i: int) -> Free:
            parents = range(form.drivers) if form.parents is None else form.parents[i]
            blocks = [range(feature_count(j), feature_count(j + 1)) for j in parents if j < i]
            scale = np.concatenate([[0], *(block if form.bent else block[:1] for block in blocks)])
            shift = scale if form.bent and blocks else scale[:0]
            mean, shape = np.arange(1 + min(i, coupled)), np.arange(2 * form.skewed)
            starts = np.cumsum([0, linear, features, features])
            parts = mean, scale, shift, shape
            terms = (
                mean,
                *(len(mean) + np.arange(len(p)) for p in (scale, shift)),
                0 * shape + len(mean),
            )
            return Free(
                len(mean),
                scale,
                np.concatenate([start + part for start, part in zip(starts, parts, strict=True)]),
                np.concatenate(terms),
                np.concatenate([0 * mean, 0 * scale + 1, 0 * shift, shape + 2]),
            )

        return Layout(form, tuple(map(free, range(dim))), linear, features)

    @cached_property
    def size(self) -> int:
        """How many numbers a fit determines."""
        return sum(len(free.columns) for free in self.free)

    def zeros(self) -> np.ndarray:
        """The θ of a standard normal."""
        return np.zeros((len(self.free), self.linear + 2 * self.features + 2))

    def split(self, theta: np.ndarray) -> tuple[np.ndarray, ...]:
        """The five parts of θ, as views."""
        a, b = self.linear, self.linear + self.features
        return theta[:, :a], theta[:, a:b], theta[:, b:-2], theta[:, -2:-1], theta[:, -1:]


class Residuals:
    """Some coordinates' standardised residuals under θ, and what follows from them."""

    def __init__(self, data: "Conditionals", theta: np.ndarray, rows: np.ndarray | slice) -> None:
        mean, *others = data.layout.split(theta[rows])
        scale, shift, skew, log_power = (part.astype(SINGLE) for part in others)
        features = data.features if data.layout.form.drivers else data.features[:, :1]
        log_scale = (scale @ features).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        self.precision = np.exp(-log_scale)
        self._unshifted = (data.y[rows] - mean @ data.linear).astype(SINGLE) * self.precision
        e = self._unshifted - shift @ features if data.layout.form.bent else self._unshifted
        self._e = e = e.clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
        self._power = np.exp(log_power) if data.layout.form.skewed else None
        if self._power is None:
            self.log_prob = -0.5 * e * e - log_scale
            return
        self._stretched = self._power * arcsinh(e)
        self._z = sinh((self._stretched - skew).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        squares = self._z * self._z
        self.log_prob = (
            0.5 * (np.log((1 + squares) / (1 + e * e)) - squares) + log_power - log_scale
        )

    @cached_property
    def derivatives(self) -> np.ndarray:
        """Those of `log_prob` by the shift, the log scale, and any skew and log power."""
        if self._power is None:
            return np.stack([self._e, self._e * self._unshifted - 1], axis=1)
        squares, inverse = self._z * self._z, 1 / (1 + self._e * self._e)
        push = squares * (self._z / np.sqrt(1 + squares))
        slope = push * self._power * np.sqrt(inverse) + self._e * inverse
        by_scale, by_power = slope * self._unshifted - 1, 1 - push * self._stretched
        return np.stack([slope, by_scale, push, by_power], axis=1)


@dataclass(frozen=True, eq=False)
class Conditionals:
    """Whitened points `y` and the terms that a layout makes of them.

    Log densities leave out the normal's constant.
    """

    layout: Layout
    y: np.ndarray

    @cached_property
    def linear(self) -> np.ndarray:
        return np.vstack([np.ones(self.y.shape[1]), self.y[: self.layout.linear - 1]])

    @cached_property
    def features(self) -> np.ndarray:
        return self._features_of(self.y[: self.layout.form.drivers])

    def residuals(self, theta: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Residuals:
        return Residuals(self, theta, rows)

    def terms(self, i: int, precision: np.ndarray) -> np.ndarray:
        """Those of coordinate `i`, whose mean enters in units of its scale."""
        free = self.layout.free[i]
        linear = self._single_linear[: free.linear] * precision
        return np.concatenate([linear, self.features[free.features]])

    def driver_slopes(self, theta: np.ndarray, residuals: Residuals) -> np.ndarray:
        """The derivatives of the joint log density by each driver."""
        count, (mean, scale, shift, *_) = self.layout.form.drivers, self.layout.split(theta)
        by_shift, by_scale = residuals.derivatives[:, 0], residuals.derivatives[:, 1]
        by_mean = by_shift * residuals.precision
        couplings = np.eye(len(theta), count, dtype=SINGLE)
        couplings[:, : mean.shape[1] - 1] -= mean[:, 1 : count + 1]
        by_feature = scale.T.astype(SINGLE) @ by_scale + shift.T.astype(SINGLE) @ by_shift

        def through_features(moved: np.ndarray) -> np.ndarray:
            ahead = self._features_of(self.y[:count] + _DRIVER_STEP * moved[:, None])
            return by_feature * (ahead - self.features) / _DRIVER_STEP

        # A driver's features depend on itself and on the first, so the later ones move together.
        is_first = np.arange(count) == 0
        starts = [feature_count(j) for j in range(count)]
        slopes = np.add.reduceat(through_features(~is_first), starts)
        slopes[0] = through_features(is_first).sum(axis=0)
        return slopes - couplings.T @ by_mean

    @cached_property
    def _single_linear(self) -> np.ndarray:
        return self.linear.astype(SINGLE)

    def _features_of(self, drivers: np.ndarray) -> np.ndarray:
        features = driver_features(drivers.T.astype(SINGLE), len(drivers)).T
        return np.broadcast_to(features, (len(features), self.y.shape[1]))


def damped_solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A damped solve: the features are nearly collinear, and large terms extrapolate badly."""
    matrix = matrix.astype(float)
    matrix.flat[:: len(matrix) + 1] = matrix.diagonal() * (1 + 1e-4) + 1e-12
    if not np.isfinite(matrix.trace() + vector.sum()):
        return np.zeros(len(vector))
    return np.linalg.solve(matrix, vector)
