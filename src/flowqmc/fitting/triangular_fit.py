"""Fitting a triangular map to weighted points: by likelihood, then to the density's own values."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize

from flowqmc.fitting.conditional import SINGLE, Conditionals, Form, Layout, Residuals, damped_solve
from flowqmc.fitting.likelihood import SHRINKAGE, most_likely
from flowqmc.maps.draws import Draws
from flowqmc.maps.flattened import Flattened, SoftWalls
from flowqmc.maps.triangular import Triangular, row_sums
from flowqmc.maps.unit_box import UnitBox
from flowqmc.weights import effective_size

_REGRESSION_STEPS = 6
_ROUNDING = 1e-12  # the variance that single precision leaves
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
    return Layout.of(dim, form).size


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


def fit_triangular(whitening: Triangular, form: Form, draws: Draws) -> Fit:
    """Fit the terms of `form` on top of an affine `whitening`.

    Maximum likelihood covers the mass but keeps the sample's noise. Regressing log q on the
    log density then removes that noise: it is exact whenever the density lies in the family.
    """
    weights, log_density = draws.weights, draws.log_density
    with np.errstate(all="ignore"):
        model = _Model.most_likely(whitening, form, draws)
        freedom = model.data.layout.size / effective_size(weights)
        log_q, variance = model.log_prob, np.inf
        if freedom < 0.5:
            # A flat density has no variance under any very wide q, so likelihood must not suffer.
            slack = freedom + 0.1 * min(_variance(log_density - log_q, weights), 3.0)
            model, variance = _regress(model, weights, log_density, float(weights @ log_q) - slack)
            variance *= (1 + freedom) / (1 - freedom)
    return Fit(model.on_top_of(whitening), variance)


def most_likely_triangular(whitening: Triangular, form: Form, draws: Draws) -> Triangular:
    """The first and quicker half of `fit_triangular`."""
    return _Model.most_likely(whitening, form, draws).on_top_of(whitening)


def fit_radial(whitening: Triangular, draws: Draws) -> Fit:
    """An elliptical map with power-law tails, which needs no finite moments."""
    points, weights, dim = draws.points, draws.weights, len(whitening.centre)
    for _ in range(12):  # Tyler's iteration finds the shape of any elliptical law
        squares = row_sums(whitening.whiten(points) ** 2)
        damped = weights / (np.exp(weights @ np.log(squares + 1e-300)) + squares)
        whitening = moment_gaussian(points, damped / damped.sum(), whitening)

    def heavy(parameters: np.ndarray) -> Triangular:
        log_scale = np.full((1, dim), parameters[0])
        return replace(whitening, log_scale=log_scale, radial=np.asarray(np.exp(parameters[1])))

    soft = _softened(weights)

    def variance(parameters: np.ndarray) -> float:
        return _variance(draws.log_density - heavy(parameters).log_prob(points), soft)

    with np.errstate(all="ignore"):
        options = {
            "xatol": 3e-3,
            "initial_simplex": [[0, -1.5], [0.3, -1.5], [0, -1]],
            "maxfev": 80,
        }
        found = optimize.minimize(variance, np.zeros(2), method="Nelder-Mead", options=options)
    return Fit(heavy(found.x), float(found.fun))


def fit_flattened(outline: Triangular, box: UnitBox, draws: Draws) -> Fit:
    """Skewed coordinates in the user's own box, for draws of the Gaussian `outline`.

    A wall is so soft that a ridge which runs into it has ended before it can bend.
    """
    in_box, log_slopes = box.constrain(draws.points)
    slopes = np.exp(draws.weights @ log_slopes).clip(1e-100)
    gaussian = Triangular.affine(draws.weights @ in_box, slopes[:, None] * outline.factor)
    gaussian = moment_gaussian(in_box, draws.weights, gaussian)
    walls = SoftWalls(*box, widths=0.5 / np.linalg.norm(gaussian.inverse_factor, axis=0))
    y, log_jacobian = walls.to_flat(draws.points)
    flat = Draws(y, draws.log_density + log_jacobian, draws.log_weights)
    inner, variance = fit_triangular(
        moment_gaussian(y, flat.weights, gaussian), Form(skewed=True), flat
    )
    return Fit(Flattened.of(outline, inner, walls), variance)


class _Model:
    """Conditionals of coordinates that are the whitened ones times `mixing`, with parameters."""

    def __init__(self, data: Conditionals, theta: np.ndarray, mixing: np.ndarray) -> None:
        self.data, self.theta, self.mixing = data, theta, mixing

    @classmethod
    def most_likely(cls, whitening: Triangular, form: Form, draws: Draws) -> "_Model":
        y = np.ascontiguousarray(whitening.whiten(draws.points).T)
        data = Conditionals(Layout.of(len(y), form), y)
        return cls(data, most_likely(data, draws.weights), np.eye(len(y)))

    @cached_property
    def log_prob(self) -> np.ndarray:
        return self._residuals.log_prob.sum(axis=0, dtype=float) + np.linalg.slogdet(self.mixing)[1]

    def moved(self, step: np.ndarray) -> "_Model":
        """After a step in the parameters, followed by any in the drivers' rows of `mixing`."""
        layout, theta = self.data.layout, self.theta.copy()
        *steps, turn = np.split(step, np.cumsum([len(free.columns) for free in layout.free]))
        for row, free, own in zip(theta, layout.free, steps, strict=True):
            row[free.columns] += own
        if not len(turn):
            return _Model(self.data, theta, self.mixing)
        change = np.eye(len(theta))
        change[: layout.form.drivers] += turn.reshape(layout.form.drivers, -1)
        return _Model(Conditionals(layout, change @ self.data.y), theta, change @ self.mixing)

    def scores(self, factors: np.ndarray) -> np.ndarray:
        """The derivatives of `log_prob` times `factors`, as (the numbers of a step, points)."""
        data, residuals, layout = self.data, self._residuals, self.data.layout
        turns = layout.form.drivers * layout.form.oblique
        scores, start = np.empty((layout.size + turns * len(data.y), len(factors)), SINGLE), 0
        for i, free in enumerate(layout.free):
            terms, derivatives = data.terms(i, residuals.precision[i]), residuals.derivatives[i]
            own = scores[start : (start := start + len(free.columns))]
            np.multiply(terms[free.terms], (derivatives * factors)[free.kinds], out=own)
        if turns:
            slopes = data.driver_slopes(self.theta, residuals) * factors
            scores[start:] = (slopes[:, None] * data.y.astype(SINGLE)).reshape(-1, len(factors))
        return scores

    def on_top_of(self, whitening: Triangular) -> Triangular:
        layout, dim = self.data.layout, len(self.theta)
        mean, log_scale, shift, skew, log_power = layout.split(self.theta)
        coupling = np.pad(mean[:, 1:], [(0, 0), (0, dim + 1 - layout.linear)])
        return replace(
            whitening,
            factor=whitening.factor @ np.linalg.inv(self.mixing),
            inverse_factor=self.mixing @ whitening.inverse_factor,
            log_volume=np.asarray(whitening.log_volume - np.linalg.slogdet(self.mixing)[1]),
            offset=mean[:, 0].copy(),
            coupling=coupling,
            uncoupling=np.linalg.inv(np.eye(dim) - coupling),
            log_scale=log_scale.T.copy(),
            shift=shift.T.copy(),
            skew=skew.flatten() if layout.form.skewed else None,
            power=np.exp(log_power.ravel()) if layout.form.skewed else None,
        )

    @cached_property
    def _residuals(self) -> Residuals:
        return self.data.residuals(self.theta)


def _regress(
    model: _Model, weights: np.ndarray, log_density: np.ndarray, least_likelihood: float
) -> tuple[_Model, float]:
    """Gauss-Newton on the variance of log density - log q."""
    soft = _softened(weights)
    variance = _variance(log_density - model.log_prob, soft)
    for _ in range(_REGRESSION_STEPS * (1 + model.data.layout.form.oblique)):
        start, before = model, variance
        step = _gauss_newton_step(start, log_density - start.log_prob, soft)
        for length in SHRINKAGE ** np.arange(3):
            trial = start.moved(length * step)
            after = _variance(log_density - trial.log_prob, soft)
            if after < variance and weights @ trial.log_prob >= least_likelihood:
                model, variance = trial, after
            if model is not start and (model is not trial or variance < 0.7 * before):
                break
        if not _ROUNDING < variance < 0.9 * before:
            break
    return model, variance


def _gauss_newton_step(model: _Model, residual: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The regression of `residual` on the centred scores of all the parameters."""
    roots = np.sqrt(weights).astype(SINGLE)
    scores = model.scores(roots)
    means = (scores @ roots).astype(float)
    products = scores @ (roots * (residual - weights @ residual)).astype(SINGLE)
    return damped_solve(scores @ scores.T - np.outer(means, means), products)


def _softened(weights: np.ndarray) -> np.ndarray:
    return weights**_SOFTENING / np.sum(weights**_SOFTENING)


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (values - weights @ values) ** 2)
