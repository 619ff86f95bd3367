"""Fitting a triangular map to weighted points: by likelihood, then to the density's own values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowqmc.bijections.triangular import FEATURES_PER_DRIVER, Triangular, driver_features
from flowqmc.weights import effective_size

_MOST_COUPLINGS = 600  # beyond this, the linear terms stay as the frame has them
_LIKELIHOOD_STEPS = 12
_REGRESSION_STEPS = 6
_STEP_LENGTHS = (1.0, 0.4, 0.1)


class Form(NamedTuple):
    """Which terms are fitted. Unless `bent`, drivers act linearly on the mean and the log scale."""

    drivers: int = 0
    skewed: bool = False
    bent: bool = False


class Fit(NamedTuple):
    """A fitted map with its scores, each charged for the number of parameters.

    `misfit` is the variance of log density - log q under the weights: 0 for a perfect map, and
    about twice the Kullback-Leibler divergence for a good one.
    """

    map: Triangular
    log_likelihood: float
    misfit: float


def parameter_count(dim: int, form: Form) -> int:
    """How many numbers a fit of this form determines."""
    columns = (_columns(i, dim, form) for i in range(dim))
    return sum(sum(map(len, free)) + 2 * form.skewed for free in columns)


def moment_frame(
    points: np.ndarray, weights: np.ndarray, fallback: Triangular, order: np.ndarray | None = None
) -> Triangular:
    """The affine map with the points' mean and covariance; drawn to `fallback` if they are few."""
    y = fallback.whiten(points)
    mean = weights @ y
    covariance = (y - mean).T @ ((y - mean) * weights[:, None])
    dim = len(mean)
    doubt = min(1.0, (dim / effective_size(weights)) ** 2)
    spread = max(np.trace(covariance) / dim, 0.01 * doubt)
    values, vectors = np.linalg.eigh((1 - doubt) * covariance + doubt * spread * np.eye(dim))
    root = vectors * np.sqrt(np.maximum(values, 1e-14 * values[-1]))
    return Triangular.affine(fallback.centre + fallback.frame @ mean, fallback.frame @ root, order)


def fit_triangular(
    frame: Triangular,
    form: Form,
    points: np.ndarray,
    weights: np.ndarray,
    log_density: np.ndarray | None = None,
) -> Fit:
    """Fit the terms of `form` on top of an affine `frame`. `weights` sum to 1.

    Maximum likelihood covers the mass but keeps the sample's noise. Regressing log q on
    `log_density` then removes that noise: it is exact whenever the density lies in the family.
    """
    y = frame.whiten(points)
    psi = np.broadcast_to(
        driver_features(y, form.drivers), (len(y), 1 + FEATURES_PER_DRIVER * form.drivers)
    )
    conditionals = [_Conditional.of(i, y, psi, form) for i in range(y.shape[1])]
    with np.errstate(all="ignore"):
        thetas = [conditional.most_likely(weights) for conditional in conditionals]
        freedom = sum(map(len, thetas)) / effective_size(weights)
        log_q = _log_prob(conditionals, thetas)
        log_likelihood, misfit = float(weights @ log_q), np.inf
        if log_density is not None and freedom < 0.5:
            # A flat density has no variance under any very wide q, so likelihood must not suffer.
            lowest = (
                log_likelihood - freedom - 0.1 * min(_variance(log_density - log_q, weights), 3.0)
            )
            thetas, misfit = _regress(conditionals, thetas, weights, log_density, lowest)
            misfit *= (1 + freedom) / (1 - freedom)
    fitted = _assemble(frame, form, conditionals, thetas)
    return Fit(fitted, log_likelihood - float(frame.log_volume) - freedom, misfit)


class _Columns(NamedTuple):
    """The free terms of one coordinate: features of the mean, couplings, features of the scale."""

    shift: np.ndarray
    coupling: np.ndarray
    log_scale: np.ndarray


def _columns(i: int, dim: int, form: Form) -> _Columns:
    available = np.arange(1 + FEATURES_PER_DRIVER * min(i, form.drivers))
    if not form.bent:
        available = np.append(0, available[1::FEATURES_PER_DRIVER])
    coupled = dim * (dim - 1) // 2 <= _MOST_COUPLINGS
    return _Columns(available, np.arange(form.drivers, i if coupled else 0), available)


@dataclass(frozen=True)
class _Conditional:
    """One coordinate given those before it. θ holds the mean's terms, the scale's, then shape."""

    columns: _Columns
    y: np.ndarray
    mean_terms: np.ndarray  # (terms, n), as is the next
    scale_terms: np.ndarray
    skewed: bool

    @classmethod
    def of(cls, i: int, y: np.ndarray, psi: np.ndarray, form: Form) -> "_Conditional":
        columns = _columns(i, y.shape[1], form)
        mean_terms = np.vstack([psi.T[columns.shift], y.T[columns.coupling]])
        return cls(columns, y[:, i].copy(), mean_terms, psi.T[columns.log_scale], form.skewed)

    def split(self, theta: np.ndarray) -> list[np.ndarray]:
        means = len(self.mean_terms)
        return np.split(theta, [means, means + len(self.scale_terms)])

    def log_prob(self, theta: np.ndarray) -> np.ndarray:
        e, log_scale, shape = self._residuals(theta)
        if not self.skewed:
            return -e * e / 2 - log_scale
        z = np.sinh(np.exp(shape[1]) * np.arcsinh(e) - shape[0])
        return -z * z / 2 + np.log((1 + z * z) / (1 + e * e)) / 2 + shape[1] - log_scale

    def score_factors(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The score as terms (len(θ), n) times, for term j, row `kind[j]` of some derivatives."""
        e, log_scale, shape = self._residuals(theta)
        slope, shape_scores = -e, []
        if self.skewed:
            stretched = np.exp(shape[1]) * np.arcsinh(e)
            z = np.sinh(stretched - shape[0])
            pull = -z * z * z / np.sqrt(1 + z * z)
            slope = pull * np.exp(shape[1]) / np.sqrt(1 + e * e) - e / (1 + e * e)
            shape_scores = [-pull, pull * stretched + 1]
        derivatives = np.array([-slope, -slope * e - 1, *shape_scores])
        terms = np.vstack(
            [self.mean_terms * np.exp(-log_scale), self.scale_terms, np.ones((len(shape), len(e)))]
        )
        counts = [len(self.mean_terms), len(self.scale_terms), *[1] * len(shape)]
        return terms, derivatives, np.repeat(np.arange(len(counts)), counts)

    def most_likely(self, weights: np.ndarray) -> np.ndarray:
        """Fisher scoring, from the standard normal."""
        theta = np.zeros(len(self.mean_terms) + len(self.scale_terms) + 2 * self.skewed)
        if len(self.scale_terms) > 1:  # scoring would creep across the many decades of a funnel
            self.split(theta)[1][:] = _least_squares(
                self.scale_terms, np.log(self.y**2 + 1e-12) / 2 + 0.635, weights
            )
        best = weights @ self.log_prob(theta)
        for _ in range(_LIKELIHOOD_STEPS):
            terms, derivatives, kind = self.score_factors(theta)
            gradient = (terms * derivatives[kind]) @ weights
            products = (derivatives * weights) @ derivatives.T
            step = _solve((terms * weights) @ terms.T * products[np.ix_(kind, kind)], gradient)
            if not step @ gradient > 2e-4:
                break
            for length in _STEP_LENGTHS:
                if (value := weights @ self.log_prob(theta + length * step)) > best:
                    theta, best = theta + length * step, value
                    break
            else:
                break
        return theta

    def _residuals(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        mean, scale, shape = self.split(theta)
        log_scale = scale @ self.scale_terms
        return (self.y - mean @ self.mean_terms) * np.exp(-log_scale), log_scale, shape


def _regress(
    conditionals: list[_Conditional],
    thetas: list[np.ndarray],
    weights: np.ndarray,
    log_density: np.ndarray,
    lowest_likelihood: float,
) -> tuple[list[np.ndarray], float]:
    """Gauss-Newton on the variance of log density - log q."""
    residual = log_density - _log_prob(conditionals, thetas)
    misfit = _variance(residual, weights)
    cuts = np.cumsum([len(theta) for theta in thetas])[:-1]
    for _ in range(_REGRESSION_STEPS):
        factors = (c.score_factors(theta) for c, theta in zip(conditionals, thetas, strict=True))
        scores = np.vstack([terms * derivatives[kind] for terms, derivatives, kind in factors])
        scores -= (scores @ weights)[:, None]
        steps = np.split(_least_squares(scores, residual - weights @ residual, weights), cuts)
        before = misfit
        for length in _STEP_LENGTHS:
            trial = [theta + length * step for theta, step in zip(thetas, steps, strict=True)]
            log_q = _log_prob(conditionals, trial)
            variance = _variance(log_density - log_q, weights)
            if variance < misfit and weights @ log_q >= lowest_likelihood:
                thetas, residual, misfit = trial, log_density - log_q, variance
                break
        if not 1e-14 < misfit < 0.8 * before:
            break
    return thetas, misfit


def _assemble(
    frame: Triangular, form: Form, conditionals: list[_Conditional], thetas: list[np.ndarray]
) -> Triangular:
    dim = len(thetas)
    shift, log_scale = np.zeros((2, 1 + FEATURES_PER_DRIVER * form.drivers, dim))
    coupling, shapes = np.zeros((dim, dim)), []
    for i, (conditional, theta) in enumerate(zip(conditionals, thetas, strict=True)):
        columns = conditional.columns
        mean, log_scale[columns.log_scale, i], shape = conditional.split(theta)
        shift[columns.shift, i], coupling[i, columns.coupling] = np.split(
            mean, [len(columns.shift)]
        )
        shapes.append(shape)
    skew, log_power = np.transpose(shapes) if form.skewed else (None, None)
    return replace(
        frame,
        shift=shift,
        log_scale=log_scale,
        coupling=coupling,
        uncoupling=np.linalg.inv(np.eye(dim) - coupling),
        skew=skew,
        power=None if log_power is None else np.exp(log_power),
    )


def _log_prob(conditionals: list[_Conditional], thetas: list[np.ndarray]) -> np.ndarray:
    return np.sum([c.log_prob(theta) for c, theta in zip(conditionals, thetas, strict=True)], 0)


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (values - weights @ values) ** 2)


def _least_squares(terms: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    scaled = terms * np.sqrt(weights)
    return _solve(scaled @ scaled.T, terms @ (weights * values))


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A damped solve: the features are nearly collinear, and large terms extrapolate badly."""
    if not (np.isfinite(matrix).all() and np.isfinite(vector).all()):
        return np.zeros_like(vector)
    return np.linalg.solve(matrix + np.diag(1e-4 * np.diag(matrix) + 1e-12), vector)
