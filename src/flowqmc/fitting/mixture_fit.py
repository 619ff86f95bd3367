"""Fitting a mixture of triangular maps to weighted draws."""

import numpy as np

from flowqmc.fitting.component_fit import (
    AFFINE,
    Shapes,
    centred_log_weights,
    covering,
    fit_component,
    needed_size,
)
from flowqmc.fitting.triangular_fit import moment_gaussian
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture, log_shares
from flowqmc.maps.triangular import Triangular
from flowqmc.weights import effective_size, from_logs

MANY_COMPONENTS = 32  # beyond this each is fitted by its moments alone, and none is split
NEGLIGIBLE_LOG_MASS = -23.0

_MOST_CURVED_COORDINATES = 48  # over all components


def log_weight_variance(mixture: Mixture, draws: Draws) -> float:
    """Under the density: 0 for a perfect mixture, and about twice the KL divergence otherwise."""
    draws = draws.thinned(8192)
    return float(draws.weights @ centred_log_weights(mixture, draws) ** 2) if len(draws) else np.inf


def parts_of(mixture: Mixture, draws: Draws) -> list[Draws]:
    """The draws as each component is responsible for them."""
    return [
        draws.take(rows).times(shares) for rows, shares in mixture.responsibilities(draws.points)
    ]


def refit(
    mixture: Mixture,
    draws: Draws,
    shapes: Shapes = AFFINE,
    final_size: int = 0,
    parts: list[Draws] | None = None,
) -> Mixture:
    """A step of EM: fit each component to its part of the draws, or to one of the given `parts`.

    A component with too few draws keeps its shape.
    """
    own = parts_of(mixture, draws)
    # Many components each cover a small patch, where curvature would not repay its fit.
    if len(mixture) > max(2, min(_MOST_CURVED_COORDINATES // mixture.dim, 8)):
        shapes = AFFINE

    def fitted(old: Triangular, part: Draws) -> Triangular:
        if part.effective_size < 0.7 * needed_size(mixture.dim):
            return old
        if len(mixture) <= MANY_COMPONENTS:
            return fit_component(old, part, shapes, final_size)
        part = part.thinned(2048)
        noise = mixture.dim**2 / part.effective_size
        is_close = part.weights @ centred_log_weights(old, part) ** 2 < noise
        return old if is_close else moment_gaussian(part.points, part.weights, old)

    log_masses = np.array([part.log_mass for part in own])
    components = map(fitted, mixture.components, parts or own)
    return Mixture.of(components, np.maximum(log_masses, log_masses.max() - 50))


def telling_size(dim: int, count: int) -> float:
    """The effective size below which `count` draws say too little of their target to fit to it."""
    return float(np.clip(count / 10, needed_size(dim), 5 * needed_size(dim)))


def tempered(draws: Draws) -> Draws:
    """Draws of a density between their proposal and their target, as far on as they can tell."""
    draws = draws.take(np.isfinite(draws.log_weights))
    log_weights = draws.log_weights - draws.log_weights.max(initial=-np.inf)
    wanted = min(telling_size(draws.points.shape[1], len(draws)), 0.8 * len(draws))
    low, high = -70.0, 0.0
    for _ in range(16):
        middle = (low + high) / 2
        enough = effective_size(from_logs(np.exp(middle) * log_weights)) > wanted
        low, high = (middle, high) if enough else (low, middle)
    power = np.exp(low)
    return Draws(draws.points, draws.log_density - (1 - power) * log_weights, power * log_weights)


def pruned(mixture: Mixture, draws: Draws) -> Mixture:
    """Without the components that hold no mass, or that merely repeat others."""
    mixture = mixture.take(np.flatnonzero(mixture.log_masses > NEGLIGIBLE_LOG_MASS))
    kept = list(range(len(mixture)))
    if 1 < len(kept) <= 2 * MANY_COMPONENTS:
        draws = draws.thinned(8192)
        terms = mixture.log_terms(draws.points)
        while len(kept) > 1:
            shares = np.exp(log_shares(terms[kept]))
            masses = shares @ draws.weights
            ownership = np.where(masses > 0, shares**2 @ draws.weights / (masses + 1e-300), 1.0)
            if ownership.min() > 0.3:
                break
            del kept[int(np.argmin(ownership))]
    return mixture.take(kept)


def resized(draws: Draws, count: int, shapes: Shapes = AFFINE) -> Mixture:
    """A mixture of `count` components for the draws."""
    mixture = Mixture.of([covering(draws)])
    for _ in range(count - 1):
        if len(mixture) < count:
            mixture = split(mixture, draws, count)
    return refit(mixture, draws, shapes)


def split(mixture: Mixture, draws: Draws, most: int) -> Mixture:
    """Halve the worst-fitting components, up to `most` in all, and let the halves settle."""
    draws = draws.thinned(8192)
    blame = draws.weights * centred_log_weights(mixture, draws) ** 2
    shares = _shares(mixture, draws)
    totals = shares @ blame
    worst = [k for k in np.argsort(-totals)[: most - len(mixture)] if totals[k] > totals.max() / 4]
    memberships, components = [], []
    for k, (component, share) in enumerate(zip(mixture.components, shares, strict=True)):
        halves = [share]
        if k in worst:
            side = _splitting_coordinate(
                component, draws.points, share * draws.weights, share * blame
            )
            halves = [share * (side > 0), share * (side <= 0)]
        memberships += halves
        components += [component] * len(halves)
    for _ in range(12):
        weights = np.array(memberships) * draws.weights
        masses = weights.sum(axis=1)
        components = [
            moment_gaussian(draws.points[rows], own[rows] / own[rows].sum(), component)
            for own, component in zip(weights, components, strict=True)
            if (rows := own > 1e-6 * own.max()).any()
        ]
        mixture = Mixture.of(components, np.log(masses[masses > 0]))
        memberships = list(_shares(mixture, draws))
    return mixture


def _shares(mixture: Mixture, draws: Draws) -> np.ndarray:
    """The responsibilities, shaped (components, draws)."""
    return np.exp(log_shares(mixture.log_terms(draws.points)))


def _splitting_coordinate(
    component: Triangular, points: np.ndarray, weights: np.ndarray, blame: np.ndarray
) -> np.ndarray:
    """The centred coordinate along which the draws look least like one Gaussian."""
    weights = weights / weights.sum()
    whitening = moment_gaussian(points, weights, component)
    y = whitening.whiten(points)
    scales = np.linalg.norm(whitening.factor, axis=1)
    directions = np.hstack(
        [
            np.linalg.eigh((y.T * blame) @ y)[1],
            np.linalg.svd(whitening.factor)[2].T,
            (whitening.factor / scales[:, None]).T,
        ]
    )
    along = y @ directions
    squares = along * along
    skewness, kurtosis = weights @ (squares * along), weights @ (squares * squares)
    # Sarle's coefficient, which is 1/3 for a Gaussian and 1 for two points.
    return along[:, np.argmax((skewness**2 + 1) / kurtosis)]
