"""The functions whose expectations are asked for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from benchmarks.generated.draws import log_uniform, signs

_MOST_OUTPUTS = 3  # of indicators or exponentials
_MOST_FOURTH_MOMENT = 1e4  # of an exponential, so that its variance exists with room to spare


@dataclass(frozen=True)
class Integrand:
    """`function(x, xp)` maps points of shape (..., dim) to (..., outputs)."""

    kind: str
    function: Callable
    mean: np.ndarray


def draw(rng, model, placement):
    """One of the kinds that have a finite variance and an exact mean for this model."""
    if model.event is not None:
        happens, probability = model.event
        return Integrand(
            "event", lambda x, xp: happens(placement.natural(x), xp)[..., None], np.r_[probability]
        )
    kinds = rng.permutation([point, squares, indicators, exponentials])
    return next(filter(None, (kind(rng, model, placement) for kind in kinds)))


def point(rng, model, placement):
    return Integrand("point", lambda x, xp: x, _mean(model, placement))


def squares(rng, model, placement):
    if model.tail_index < 4.5:
        return None
    variances = np.diag(placement.matrix @ model.truth.covariance @ placement.matrix.T)
    return Integrand("squares", lambda x, xp: x**2, _mean(model, placement) ** 2 + variances)


def indicators(rng, model, placement):
    """Of half-spaces that hold 1% to 50%. They are oblique where the model is rotated."""
    truth, chosen = model.truth, _some_coordinates(rng, model)
    sides, chances = signs(rng, len(chosen)), log_uniform(rng, 0.01, 0.5, len(chosen))
    tails = np.where(sides > 0, chances, 1 - chances)
    levels = np.array([_level(truth, k, tail) for k, tail in zip(chosen, tails, strict=True)])

    def function(x, xp):
        return sides * (placement.natural(x)[..., chosen] - levels) > 0

    return Integrand("indicators", function, chances)


def exponentials(rng, model, placement):
    """Each grows by up to a factor of e in a standard deviation."""
    truth = model.truth
    drawn = {k: _rate(rng, truth, k) for k in _some_coordinates(rng, model)}
    rates = {k: rate for k, rate in drawn.items() if rate is not None}
    if not rates:
        return None
    chosen, slopes = np.array(list(rates)), np.array(list(rates.values()))
    centres = truth.mean[chosen]
    log_moments = np.array([truth.marginals[k].log_mgf(rate) for k, rate in rates.items()])

    def function(x, xp):
        return xp.exp(slopes * (placement.natural(x)[..., chosen] - centres))

    return Integrand("exponentials", function, np.exp(log_moments - slopes * centres))


def _mean(model, placement):
    return placement.shift + placement.matrix @ model.truth.mean


def _some_coordinates(rng, model):
    """The first known one is always among them, since families put what is special first."""
    first, *others = model.truth.marginals
    return np.array([first, *rng.permutation(others)[: _MOST_OUTPUTS - 1]], dtype=int)


def _level(truth, k, tail):
    sd = np.sqrt(truth.covariance[k, k])
    bracket = truth.mean[k] - 11 * sd, truth.mean[k] + 11 * sd  # by Chebyshev's inequality
    return optimize.brentq(lambda t: truth.marginals[k].tail(t) - tail, *bracket, xtol=1e-13 * sd)


def _rate(rng, truth, k):
    log_mgf = truth.marginals[k].log_mgf
    steepest = signs(rng) * rng.uniform(0.4, 1) / np.sqrt(truth.covariance[k, k])
    for rate in steepest / np.array([1, 2, 4]):
        if log_mgf(4 * rate) - 4 * rate * truth.mean[k] < np.log(_MOST_FOURTH_MOMENT):
            return rate
    return None
