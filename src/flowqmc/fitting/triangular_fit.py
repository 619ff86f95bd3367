"""Fitting a triangular map to weighted points: by likelihood, then to the density's own values."""

from collections.abc import Iterator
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

    `variance` is a weighted variance of log density - log q: 0 for a perfect map, and about twice
    the Kullback-Leibler divergence for a good one.
    """

    map: Triangular
    variance: float


def parameter_count(dim: int, form: Form) -> int:
    """How many numbers a fit of this form determines."""
    columns = (Columns.of(i, dim, form) for i in range(dim))
    return sum(1 + sum(map(len, free)) + 2 * form.skewed for free in columns)


def moment_gaussian(
    points: np.ndarray, weights: np.ndarray, fallback: Triangular, related: float = 1
) -> Triangular:
    """The affine map with the points' mean and covariance; shaped by `fallback` if they are few.

    So many `related` points count as one.
    """
    y = fallback.whiten(points)
    mean = weights @ y
    covariance = (y - mean).T @ ((y - mean) * weights[:, None])
    dim = len(mean)
    doubt = min(1.0, (related * dim / effective_size(weights)) ** 2)
    spread = max(np.trace(covariance) / dim, 0.01 * doubt)
    values, vectors = np.linalg.eigh((1 - doubt) * covariance + doubt * spread * np.eye(dim))
    root = vectors * np.sqrt(np.maximum(values, 1e-14 * values[-1]))
    return Triangular.affine(fallback.centre + fallback.factor @ mean, fallback.factor @ root)


def fit_triangular(
    whitening: Triangular,
    form: Form,
    points: np.ndarray,
    weights: np.ndarray,
    log_density: np.ndarray,
) -> Fit:
    """Fit the terms of `form` on top of an affine `whitening`. `weights` sum to 1.

    Maximum likelihood covers the mass but keeps the sample's noise. Regressing log q on
    `log_density` then removes that noise: it is exact whenever the density lies in the family.
    """
    with np.errstate(all="ignore"):
        model = _most_likely(whitening, form, points, weights)
        freedom = sum(map(len, model.thetas)) / effective_size(weights)
        log_q, variance = model.log_prob(), np.inf
        if freedom < 0.5:
            # A flat density has no variance under any very wide q, so likelihood must not suffer.
            slack = freedom + 0.1 * min(_variance(log_density - log_q, weights), 3.0)
            model, variance = _regress(
                model, form, weights, log_density, float(weights @ log_q) - slack
            )
            variance *= (1 + freedom) / (1 - freedom)
    return Fit(_assemble(whitening, form, model), variance)


def most_likely_triangular(
    whitening: Triangular, form: Form, points: np.ndarray, weights: np.ndarray
) -> Triangular:
    """The first and quicker half of `fit_triangular`."""
    return _assemble(whitening, form, _most_likely(whitening, form, points, weights))


def fit_radial(
    whitening: Triangular, points: np.ndarray, weights: np.ndarray, log_density: np.ndarray
) -> Fit:
    """An elliptical map with power-law tails, which needs no finite moments."""
    dim = points.shape[1]
    for _ in range(12):  # Tyler's iteration finds the shape of any elliptical law
        squares = row_sums(whitening.whiten(points) ** 2)
        damped = weights / (np.exp(weights @ np.log(squares + 1e-300)) + squares)
        whitening = moment_gaussian(points, damped / damped.sum(), whitening)

    def heavy(parameters: np.ndarray) -> Triangular:
        log_scale = np.full((1, dim), parameters[0])
        return replace(whitening, log_scale=log_scale, radial=np.asarray(np.exp(parameters[1])))

    def variance(parameters: np.ndarray) -> float:
        return _variance(log_density - heavy(parameters).log_prob(points), _softened(weights))

    with np.errstate(all="ignore"):
        options = {
            "xatol": 3e-3,
            "initial_simplex": [[0, -1.5], [0.3, -1.5], [0, -1]],
            "maxfev": 80,
        }
        found = optimize.minimize(variance, np.zeros(2), method="Nelder-Mead", options=options)
    return Fit(heavy(found.x), float(found.fun))


class _Model(NamedTuple):
    """Conditionals of coordinates that are the whitened ones times `mixing`, with parameters."""

    conditionals: list[Conditional]
    thetas: list[np.ndarray]
    mixing: np.ndarray

    @property
    def y(self) -> np.ndarray:
        return np.array([conditional.y for conditional in self.conditionals])

    def log_prob(self) -> np.ndarray:
        pairs = zip(self.conditionals, self.thetas, strict=True)
        return sum((c.log_prob(theta) for c, theta in pairs), np.linalg.slogdet(self.mixing)[1])

    def moved(self, step: np.ndarray, form: Form) -> "_Model":
        """After a step in the parameters, followed by any in the drivers' rows of `mixing`."""
        *steps, turn = np.split(step, np.cumsum([len(theta) for theta in self.thetas]))
        thetas = [theta + own for theta, own in zip(self.thetas, steps, strict=True)]
        if not len(turn):
            return self._replace(thetas=thetas)
        change = np.eye(len(thetas))
        change[: form.drivers] += turn.reshape(form.drivers, -1)
        return _Model(_conditionals(change @ self.y, form), thetas, change @ self.mixing)

    def scores(self, form: Form) -> Iterator[np.ndarray]:
        """Blocks (parameters, points) of the derivatives of `log_prob`, in the order of a step."""
        for conditional, theta in zip(self.conditionals, self.thetas, strict=True):
            block, derivatives, kind = conditional.score_factors(theta)
            yield np.multiply(block, derivatives[kind], out=block)
        log_prob = self.log_prob() if form.oblique else 0.0
        for driver in range(form.drivers * form.oblique):
            shifted = self.y
            shifted[driver] += 1e-6
            moved = self._replace(conditionals=_conditionals(shifted, form))
            yield self.y * ((moved.log_prob() - log_prob) / 1e-6)


def _most_likely(
    whitening: Triangular, form: Form, points: np.ndarray, weights: np.ndarray
) -> _Model:
    y = np.ascontiguousarray(whitening.whiten(points).T)
    conditionals = _conditionals(y, form)
    return _Model(conditionals, [c.most_likely(weights) for c in conditionals], np.eye(len(y)))


def _conditionals(y: np.ndarray, form: Form) -> list[Conditional]:
    psi = np.ascontiguousarray(driver_features(y.T, form.drivers).T) * np.ones(y.shape[1])
    return [Conditional.of(i, y, psi, form) for i in range(len(y))]


def _regress(
    model: _Model, form: Form, weights: np.ndarray, log_density: np.ndarray, least_likelihood: float
) -> tuple[_Model, float]:
    """Gauss-Newton on the variance of log density - log q."""
    soft = _softened(weights)
    residual = log_density - model.log_prob()
    variance = _variance(residual, soft)
    for _ in range(_REGRESSION_STEPS * (1 + form.oblique)):
        step = _gauss_newton_step(model.scores(form), residual - soft @ residual, soft)
        before = variance
        for length in STEP_LENGTHS:
            log_q = (trial := model.moved(length * step, form)).log_prob()
            if (
                _variance(log_density - log_q, soft) < variance
                and weights @ log_q >= least_likelihood
            ):
                model, residual = trial, log_density - log_q
                variance = _variance(residual, soft)
                break
        if not 1e-14 < variance < 0.8 * before:
            break
    return model, variance


def _gauss_newton_step(
    blocks: Iterator[np.ndarray], residual: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The regression of `residual` on the centred scores of all the parameters.

    Those fill one large matrix. Single precision halves its time and memory, and rounds far less
    than the damping changes.
    """
    roots, rows, lengths = np.sqrt(weights), [], []
    for block in blocks:
        block -= (block @ weights)[:, None]
        block *= roots
        lengths.append(np.sqrt(np.einsum("ij,ij->i", block, block)) + 1e-300)
        rows.append((block / lengths[-1][:, None]).astype(np.float32))
    scores, sizes = np.vstack(rows), np.concatenate(lengths)
    products = scores @ (roots * residual).astype(np.float32)
    return damped_solve(scores @ scores.T * np.outer(sizes, sizes), products * sizes)


def _assemble(whitening: Triangular, form: Form, model: _Model) -> Triangular:
    conditionals, thetas, mixing = model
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
        whitening,
        factor=whitening.factor @ np.linalg.inv(mixing),
        inverse_factor=mixing @ whitening.inverse_factor,
        log_volume=np.asarray(whitening.log_volume - np.linalg.slogdet(mixing)[1]),
        offset=offset,
        coupling=coupling,
        uncoupling=np.linalg.inv(np.eye(dim) - coupling),
        log_scale=log_scale,
        shift=shift,
        skew=skew,
        power=None if log_power is None else np.exp(log_power),
    )


def _softened(weights: np.ndarray) -> np.ndarray:
    return weights**_SOFTENING / np.sum(weights**_SOFTENING)


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (values - weights @ values) ** 2)
