"""Fitting a triangular map to weighted points: by likelihood, then to the density's own values."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from flowqmc.fitting.conditional import STEP_LENGTHS, Columns, Conditional, Form, damped_solve
from flowqmc.maps.triangular import Triangular, driver_features, feature_count, row_sums
from flowqmc.weights import effective_size

_REGRESSION_STEPS = 6
_SOFTENING = 0.7  # regressing under a power of the weights gives the tails a say


class Fit(NamedTuple):
    """A fitted map with its score, which is charged for the number of parameters.

    `misfit` is a weighted variance of log density - log q: 0 for a perfect map, and about twice
    the Kullback-Leibler divergence for a good one.
    """

    map: Triangular
    misfit: float


def parameter_count(dim: int, form: Form) -> int:
    """How many numbers a fit of this form determines."""
    columns = (Columns.of(i, dim, form) for i in range(dim))
    return sum(1 + sum(map(len, free)) + 2 * form.skewed for free in columns)


def moment_frame(points: np.ndarray, weights: np.ndarray, fallback: Triangular) -> Triangular:
    """The affine map with the points' mean and covariance; shaped by `fallback` if they are few."""
    y = fallback.whiten(points)
    mean = weights @ y
    covariance = (y - mean).T @ ((y - mean) * weights[:, None])
    dim = len(mean)
    doubt = min(1.0, (dim / effective_size(weights)) ** 2)
    spread = max(np.trace(covariance) / dim, 0.01 * doubt)
    values, vectors = np.linalg.eigh((1 - doubt) * covariance + doubt * spread * np.eye(dim))
    root = vectors * np.sqrt(np.maximum(values, 1e-14 * values[-1]))
    return Triangular.affine(fallback.centre + fallback.frame @ mean, fallback.frame @ root)


def fit_triangular(
    frame: Triangular, form: Form, points: np.ndarray, weights: np.ndarray, log_density: np.ndarray
) -> Fit:
    """Fit the terms of `form` on top of an affine `frame`. `weights` sum to 1.

    Maximum likelihood covers the mass but keeps the sample's noise. Regressing log q on
    `log_density` then removes that noise: it is exact whenever the density lies in the family.
    """
    y = frame.whiten(points)
    psi = np.ascontiguousarray(driver_features(y, form.drivers).T) * np.ones(len(y))
    y = np.ascontiguousarray(y.T)
    conditionals = [Conditional.of(i, y, psi, form) for i in range(len(y))]
    with np.errstate(all="ignore"):
        thetas = [conditional.most_likely(weights) for conditional in conditionals]
        freedom = sum(map(len, thetas)) / effective_size(weights)
        log_q = _log_prob(conditionals, thetas)
        log_likelihood, misfit = float(weights @ log_q), np.inf
        if freedom < 0.5:
            # A flat density has no variance under any very wide q, so likelihood must not suffer.
            slack = freedom + 0.1 * min(_variance(log_density - log_q, weights), 3.0)
            thetas, misfit = _regress(
                conditionals, thetas, weights, log_density, log_likelihood - slack
            )
            misfit *= (1 + freedom) / (1 - freedom)
    return Fit(_assemble(frame, form, conditionals, thetas), misfit)


def fit_radial(
    frame: Triangular, points: np.ndarray, weights: np.ndarray, log_density: np.ndarray
) -> Fit:
    """An elliptical map with power-law tails, which needs no finite moments."""
    dim = points.shape[1]
    for _ in range(12):  # Tyler's iteration finds the shape of any elliptical law
        squares = row_sums(frame.whiten(points) ** 2)
        damped = weights / (np.exp(weights @ np.log(squares + 1e-300)) + squares)
        frame = moment_frame(points, damped / damped.sum(), frame)

    def heavy(parameters: np.ndarray) -> Triangular:
        log_scale = np.full((1, dim), parameters[0])
        return replace(frame, log_scale=log_scale, radial=np.asarray(np.exp(parameters[1])))

    def misfit(parameters: np.ndarray) -> float:
        return _variance(log_density - heavy(parameters).log_prob(points), _softened(weights))

    with np.errstate(all="ignore"):
        options = {
            "xatol": 3e-3,
            "initial_simplex": [[0, -1.5], [0.3, -1.5], [0, -1]],
            "maxfev": 80,
        }
        found = optimize.minimize(misfit, np.zeros(2), method="Nelder-Mead", options=options)
    return Fit(heavy(found.x), float(found.fun))


def _regress(
    conditionals: list[Conditional],
    thetas: list[np.ndarray],
    weights: np.ndarray,
    log_density: np.ndarray,
    lowest_likelihood: float,
) -> tuple[list[np.ndarray], float]:
    """Gauss-Newton on the variance of log density - log q."""
    soft = _softened(weights)
    residual = log_density - _log_prob(conditionals, thetas)
    misfit = _variance(residual, soft)
    for _ in range(_REGRESSION_STEPS):
        steps = _gauss_newton_steps(conditionals, thetas, residual - soft @ residual, soft)
        before = misfit
        for length in STEP_LENGTHS:
            trial = [theta + length * step for theta, step in zip(thetas, steps, strict=True)]
            log_q = _log_prob(conditionals, trial)
            variance = _variance(log_density - log_q, soft)
            if variance < misfit and weights @ log_q >= lowest_likelihood:
                thetas, residual, misfit = trial, log_density - log_q, variance
                break
        if not 1e-14 < misfit < 0.8 * before:
            break
    return thetas, misfit


def _gauss_newton_steps(
    conditionals: list[Conditional],
    thetas: list[np.ndarray],
    residual: np.ndarray,
    weights: np.ndarray,
) -> list[np.ndarray]:
    """The regression of `residual` on the centred scores of all the parameters.

    Those fill one large matrix. Single precision halves its time and memory, and rounds far less
    than the damping changes.
    """
    ends, roots = np.cumsum([len(theta) for theta in thetas]), np.sqrt(weights)
    scores, sizes = np.empty((ends[-1], len(weights)), np.float32), np.empty(ends[-1])
    for conditional, theta, end in zip(conditionals, thetas, ends, strict=True):
        block, derivatives, kind = conditional.score_factors(theta)
        block *= derivatives[kind]
        block -= (block @ weights)[:, None]
        block *= roots
        rows = slice(end - len(theta), end)
        sizes[rows] = np.sqrt(np.einsum("ij,ij->i", block, block)) + 1e-300
        scores[rows] = block / sizes[rows, None]
    products = scores @ (roots * residual).astype(np.float32)
    step = damped_solve(scores @ scores.T * np.outer(sizes, sizes), products * sizes)
    return np.split(step, ends[:-1])


def _assemble(
    frame: Triangular, form: Form, conditionals: list[Conditional], thetas: list[np.ndarray]
) -> Triangular:
    dim = len(thetas)
    log_scale, shift = np.zeros((2, feature_count(form.drivers), dim))
    offset, coupling, shapes = np.zeros(dim), np.zeros((dim, dim)), []
    for i, (conditional, theta) in enumerate(zip(conditionals, thetas, strict=True)):
        free = conditional.columns
        mean, log_scale[free.log_scale, i], shift[free.shift, i], shape = conditional.split(theta)
        offset[i], coupling[i, free.coupling] = mean[0], mean[1:]
        shapes.append(shape)
    skew, log_power = np.transpose(shapes) if form.skewed else (None, None)
    return replace(
        frame,
        offset=offset,
        coupling=coupling,
        uncoupling=np.linalg.inv(np.eye(dim) - coupling),
        log_scale=log_scale,
        shift=shift,
        skew=skew,
        power=None if log_power is None else np.exp(log_power),
    )


def _log_prob(conditionals: list[Conditional], thetas: list[np.ndarray]) -> np.ndarray:
    return np.sum([c.log_prob(theta) for c, theta in zip(conditionals, thetas, strict=True)], 0)


def _softened(weights: np.ndarray) -> np.ndarray:
    return weights**_SOFTENING / np.sum(weights**_SOFTENING)


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (values - weights @ values) ** 2)
