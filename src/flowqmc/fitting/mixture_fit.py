"""Fitting a mixture of triangular maps to weighted draws."""

import math

import numpy as np

from flowqmc.fitting.conditional import Form
from flowqmc.fitting.triangular_fit import (
    Fit,
    fit_radial,
    fit_triangular,
    moment_frame,
    parameter_count,
)
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import Triangular, row_sums
from flowqmc.weights import effective_size, from_logs

EXACT = 1e-8  # a misfit below this leaves nothing to gain
TELLING_SHARE = 0.1  # draws whose effective share is lower are tempered before a fit

_NEGLIGIBLE_LOG_MASS = -23.0
_MOST_CURVED_COORDINATES = 24  # over all components
_MOST_DRIVERS = 3
_MOST_PARAMETERS = 1500
_QUICK_PARAMETERS = 150
_MOST_SCORES = 2**24  # parameters times draws
_NEARLY_GAUSSIAN = 0.1  # as a misfit
_DECISIVE_GAIN = 0.3  # in log likelihood
_WORTHWHILE = 0.75  # the share of the misfit that a more complex map must get below


def misfit(mixture: Mixture, draws: Draws) -> float:
    """The variance of the log weights under the target: 0 for a perfect mixture."""
    draws = draws.thinned(8192)
    if not len(draws):
        return np.inf
    return float(draws.weights @ _surprises(mixture, draws) ** 2)


def needed_size(dim: int) -> int:
    """The effective size from which a covariance matrix can be trusted."""
    return 20 + 5 * dim


def rough_frame(draws: Draws) -> Triangular:
    """An axis-aligned Gaussian around the points of positive density, whatever their weights."""
    points = draws.points[draws.log_density > -np.inf]
    spread = points.std(axis=0)
    return Triangular.affine(points.mean(axis=0), np.diag(np.where(spread > 0, spread, 0.1)))


def covering(draws: Draws) -> Triangular:
    """The Gaussian with the mean and covariance of the draws."""
    draws = draws.thinned(len(draws))
    return moment_frame(draws.points, draws.weights, rough_frame(draws))


def refit(
    mixture: Mixture, draws: Draws, curve_above: float = math.inf, final_size: int = 0
) -> Mixture:
    """Fit each component to its own piece of the draws; one with too few stays as it is."""
    pieces = pieces_of(mixture, draws)
    curve_above = curving_threshold(mixture, curve_above)
    components = [
        old
        if piece.effective_size < needed_size(mixture.dim)
        else fit_component(old, piece, curve_above, final_size)
        for old, piece in zip(mixture.components, pieces, strict=True)
    ]
    return weighed(components, pieces)


def curving_threshold(mixture: Mixture, curve_above: float) -> float:
    """Many components each cover a small patch, where curvature would not repay its fit."""
    few = len(mixture) <= max(2, _MOST_CURVED_COORDINATES // mixture.dim)
    return curve_above if few else math.inf


def pieces_of(mixture: Mixture, draws: Draws) -> list[Draws]:
    """The draws as each component is responsible for them."""
    return [draws.times(share) for share in mixture.log_responsibilities(draws.points)]


def weighed(components: list[Triangular], pieces: list[Draws]) -> Mixture:
    """The mixture in which each component has the mass of its piece."""
    log_masses = np.array([piece.log_mass for piece in pieces])
    return Mixture.of(components, np.maximum(log_masses, log_masses.max() - 50))


def fit_component(
    old: Triangular, piece: Draws, curve_above: float = math.inf, final_size: int = 0
) -> Triangular:
    """The simplest triangular map that fits `piece` nearly as well as any.

    It is affine unless that leaves a misfit above `curve_above`. A curved form is chosen on a few
    thousand draws, and then fitted again if `final_size` is more than those.
    """
    dim = len(old.centre)

    def size_for(form: Form) -> int:
        return max(2048, min(8 * parameter_count(dim, form), 8192))

    def fit(frame: Triangular, form: Form, size: int = 0) -> Fit:
        own = piece.thinned(size or size_for(form))
        return fit_triangular(frame, form, own.points, own.weights, own.log_density)

    def gain(rival: Fit) -> float:
        """In log likelihood, on one sample for both, or its noise would decide."""
        logs = [fitted.map.log_prob(sample.points) for fitted in (rival, best)]
        return float(sample.weights @ np.nan_to_num(logs[0] - logs[1]).clip(-1e3, 1e3))

    sample = piece.thinned(max(8192, 64 * dim))
    frame = moment_frame(sample.points, sample.weights, old)
    best, chosen = fit(frame, Form()), None
    if parameter_count(dim, Form()) == 2 * dim > 2:
        # Too many correlations to regress, so those of a Hessian may well beat the sample's.
        inherited = fit(Triangular.affine(frame.centre, old.frame), Form())
        best, frame = min((best, frame), (inherited, old), key=lambda pair: pair[0].misfit)
    if not best.misfit > curve_above:
        return best.map
    if sample.weights @ row_sums(frame.whiten(sample.points) ** 2) ** 2 > 1.3 * dim * (dim + 2):
        few = piece.thinned(2048)
        rival = fit_radial(frame, few.points, few.weights, few.log_density)
        if rival.misfit < best.misfit and gain(rival) > 0:
            best = rival
    for order, form in _curved_forms(frame, sample):
        size = parameter_count(dim, form)
        # The time of a fit grows with the square of its size, and so must what it stands to gain.
        worth_trying = best.misfit > curve_above / 10 * max(1, size / _QUICK_PARAMETERS) ** 2
        if size > min(piece.effective_size / 3, _MOST_PARAMETERS) or not worth_trying:
            continue
        rival = fit(ordered := Triangular.affine(frame.centre, frame.frame, order), form)
        gained, noise = gain(rival), size / piece.effective_size
        likelier = gained > 0.05 * min(best.misfit, 2.0) - noise
        if gained - noise > _DECISIVE_GAIN or (
            likelier and rival.misfit < _WORTHWHILE * best.misfit
        ):
            best, chosen = rival, (ordered, form)
    if chosen and final_size > size_for(chosen[1]):
        best = fit(*chosen, min(final_size, _MOST_SCORES // parameter_count(dim, chosen[1])))
    return best.map


def tempered(draws: Draws) -> Draws:
    """Draws of a density between their proposal and their target, as far on as they can tell."""
    draws = draws.take(np.isfinite(draws.log_weights))
    log_weights = draws.log_weights - draws.log_weights.max(initial=-np.inf)
    wanted = min(
        max(needed_size(draws.points.shape[1]), TELLING_SHARE * len(draws)), 0.8 * len(draws)
    )
    low, high = -70.0, 0.0
    for _ in range(16):
        middle = (low + high) / 2
        enough = effective_size(from_logs(np.exp(middle) * log_weights)) > wanted
        low, high = (middle, high) if enough else (low, middle)
    power = np.exp(low)
    return Draws(draws.points, draws.log_density - (1 - power) * log_weights, power * log_weights)


def pruned(mixture: Mixture, draws: Draws) -> Mixture:
    """Without the components that hold no mass, or that merely repeat others."""
    kept = list(np.flatnonzero(mixture.log_masses > _NEGLIGIBLE_LOG_MASS))
    if len(kept) > 1:
        draws = draws.thinned(16384)
        terms = mixture.log_terms(draws.points)
        while len(kept) > 1:
            shares = np.exp(terms[kept] - terms[kept].max(axis=0))
            shares /= shares.sum(axis=0)
            masses = shares @ draws.weights
            ownership = np.where(masses > 0, shares**2 @ draws.weights / (masses + 1e-300), 1.0)
            if ownership.min() > 0.4:
                break
            del kept[int(np.argmin(ownership))]
    return Mixture.of([mixture.components[k] for k in kept], mixture.log_masses[kept])


def split(mixture: Mixture, draws: Draws, most: int) -> Mixture:
    """Halve the worst-fitting components, up to `most` in all, and let the halves settle."""
    draws = draws.thinned(8192)
    blame = draws.weights * _surprises(mixture, draws) ** 2
    shares = np.exp(mixture.log_responsibilities(draws.points))
    totals = shares @ blame
    worst = [k for k in np.argsort(-totals)[: most - len(mixture)] if totals[k] > totals.max() / 4]
    memberships, fallbacks = [], []
    for k, (component, share) in enumerate(zip(mixture.components, shares, strict=True)):
        halves = [share]
        if k in worst:
            side = _splitting_coordinate(
                component, draws.points, share * draws.weights, share * blame
            )
            halves = [share * (side > 0), share * (side <= 0)]
        memberships += halves
        fallbacks += [component] * len(halves)
    for _ in range(12):
        masses = np.array(memberships) @ draws.weights
        fallbacks = [
            moment_frame(draws.points, member * draws.weights / mass, fallback)
            for member, mass, fallback in zip(memberships, masses, fallbacks, strict=True)
            if mass > 0
        ]
        mixture = Mixture.of(fallbacks, np.log(masses[masses > 0]))
        memberships = list(np.exp(mixture.log_responsibilities(draws.points)))
    return mixture


def _surprises(mixture: Mixture, draws: Draws) -> np.ndarray:
    """The centred log weights that the mixture would give the draws."""
    residuals = draws.log_density - mixture.log_prob(draws.points)
    residuals = np.minimum(residuals, np.median(residuals) + 1e3)
    return residuals - draws.weights @ residuals


def _splitting_coordinate(
    component: Triangular, points: np.ndarray, weights: np.ndarray, blame: np.ndarray
) -> np.ndarray:
    """The centred coordinate along which the draws look least like one Gaussian."""
    weights = weights / weights.sum()
    frame = moment_frame(points, weights, component)
    y = frame.whiten(points)
    scales = np.linalg.norm(frame.frame, axis=1)
    directions = np.hstack(
        [
            np.linalg.eigh((y.T * blame) @ y)[1],
            np.linalg.svd(frame.frame)[2].T,
            (frame.frame / scales[:, None]).T,
        ]
    )
    along = y @ directions
    squares = along * along
    skewness, kurtosis = weights @ (squares * along), weights @ (squares * squares)
    # Sarle's coefficient, which is 1/3 for a Gaussian and 1 for two points.
    return along[:, np.argmax((skewness**2 + 1) / kurtosis)]


def _curved_forms(frame: Triangular, sample: Draws) -> list[tuple[np.ndarray, Form]]:
    """Orders that start with the coordinates that most affect the others' spread, or their mean."""
    dim, weights = len(frame.centre), sample.weights
    if dim == 1:
        return [(np.arange(1), Form(skewed=True))]

    def standardised(columns: np.ndarray) -> np.ndarray:
        columns = columns - weights @ columns
        return columns / np.sqrt(weights @ columns**2 + 1e-300)

    x = standardised(sample.points)
    precision = frame.inverse_frame * np.linalg.norm(frame.frame, axis=1)
    residuals = standardised(frame.whiten(sample.points) @ precision)
    # Coordinates that the others determine best, such as a group's mean, explain them best too.
    hubs = np.argsort(-np.sum(precision**2, axis=0), kind="stable")

    # Near a Gaussian, the density's own values show what the noise of the sample would hide.
    surprises = _surprises(Mixture.of([frame]), sample)
    is_near = weights @ surprises**2 < _NEARLY_GAUSSIAN
    evidence = weights * standardised(surprises) if is_near else weights

    def led_by(causes: np.ndarray, effects: np.ndarray, most: int) -> tuple[np.ndarray, Form]:
        links = ((standardised(causes).T * evidence) @ standardised(effects)) ** 2
        np.fill_diagonal(links, 0)
        strength = np.maximum(links - 1 / sample.effective_size, 0).sum(axis=1)
        clear = dim - 1 if dim <= most + 1 else int(np.sum(strength > 0.1 * strength.max()))
        drivers = np.argsort(-strength, kind="stable")[: np.clip(clear, 1, most)]
        order = np.append(drivers, hubs[~np.isin(hubs, drivers)])
        return order, Form(len(drivers), skewed=True, bent=True)

    log_spreads = np.log(residuals**2 + 0.1)
    order, form = led_by(x, log_spreads, 1)
    forms = [(order, form._replace(bent=False)), (order, form)]
    if dim > _MOST_DRIVERS + 1:  # a hierarchy: the spread of a group, and its mean
        spread, others = x[:, order[0]], x[:, order[1:]]
        pulls = ((others.T * (evidence * spread)) @ others) ** 2  # correlations that vary with it
        strength = pulls.sum(axis=1) - pulls.diagonal()
        is_clear = strength.max() > 4 * dim / sample.effective_size
        mean = order[1 + np.argmax(strength)] if is_clear else order[1]
        ranks = np.select([order == order[0], order == mean], [0, 1], 2)
        forms.append((order[np.argsort(ranks, kind="stable")], form._replace(drivers=2)))
    for order, form in (
        led_by(x, log_spreads, _MOST_DRIVERS),
        led_by(x * x, residuals, _MOST_DRIVERS),
    ):
        if not any(form == other and np.array_equal(order, seen) for seen, other in forms):
            forms.append((order, form))
    return forms
