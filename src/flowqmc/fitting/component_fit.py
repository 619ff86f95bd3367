"""Choosing the form of one mixture component, and fitting it to weighted draws."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flowqmc.fitting.conditional import Form
from flowqmc.fitting.forms import (
    forms_of_a_funnel,
    forms_on_given_axes,
    forms_on_own_axes,
    standardised,
)
from flowqmc.fitting.triangular_fit import (
    Fit,
    fit_radial,
    fit_triangular,
    moment_gaussian,
    most_likely_triangular,
    parameter_count,
)
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import Triangular, row_sums

_MOST_PARAMETERS = 1500
_QUICK_PARAMETERS = 150
_MOST_SCORES = 2**24  # parameters times draws
_NEARLY_GAUSSIAN = 0.1  # as a variance of the log weights
_DECISIVE_GAIN = 0.3  # in log likelihood
_WORTHWHILE = 0.75  # the share of that variance that a more complex map must get below


def needed_size(dim: int) -> int:
    """The effective size from which a covariance matrix can be trusted."""
    return 20 + 5 * dim


def covering(draws: Draws) -> Triangular:
    """The Gaussian with the mean and covariance of the draws."""
    spread = draws.points.std(axis=0)
    rough = Triangular.affine(draws.points.mean(axis=0), np.diag(np.where(spread > 0, spread, 0.1)))
    draws = draws.thinned(len(draws))
    return moment_gaussian(draws.points, draws.weights, rough)


def centred_log_weights(proposal: Triangular | Mixture, draws: Draws) -> np.ndarray:
    """Those that `proposal` would give the draws, less their mean under the density."""
    residuals = draws.log_density - proposal.log_prob(draws.points)
    residuals = np.minimum(residuals, np.median(residuals) + 1e3)
    return residuals - draws.weights @ residuals


def _truncated(draws: Draws) -> Draws:
    """Ionides's truncation, so that one huge weight does not make all the other draws useless."""
    ceiling = draws.log_mass - math.log(len(draws)) / 2
    return replace(draws, log_weights=np.minimum(draws.log_weights, ceiling))


def fit_component(
    old: Triangular, part: Draws, curve_above: float = math.inf, final_size: int = 0
) -> Triangular:
    """The simplest triangular map that fits `part` nearly as well as any.

    It is affine unless that leaves the log weights a variance above `curve_above`. A curved form is
    chosen on a few thousand draws, and then fitted again if `final_size` is more than those.
    """
    dim, part = len(old.centre), _truncated(part)

    def size_for(form: Form) -> int:
        return max(2048, min(8 * parameter_count(dim, form), 8192))

    def fit(whitening: Triangular, form: Form, size: int = 0) -> Fit:
        own = part.thinned(size or size_for(form))
        return fit_triangular(whitening, form, own.points, own.weights, own.log_density)

    def gain(rival: Fit) -> float:
        """In log likelihood, on one sample for both, or its noise would decide."""
        logs = [fitted.map.log_prob(sample.points) for fitted in (rival, best)]
        return float(sample.weights @ np.nan_to_num(logs[0] - logs[1]).clip(-1e3, 1e3))

    sample = part.thinned(max(8192, 64 * dim))
    whitening = moment_gaussian(sample.points, sample.weights, old)
    best, chosen = fit(whitening, Form()), None
    if parameter_count(dim, Form()) == 2 * dim > 2:
        # Too many correlations to regress, so those of a Hessian may well beat the sample's.
        inherited = fit(Triangular.affine(whitening.centre, old.factor), Form())
        best, whitening = min(
            (best, whitening), (inherited, old), key=lambda pair: pair[0].variance
        )
    if not best.variance > curve_above:
        return best.map
    if sample.weights @ row_sums(whitening.whiten(sample.points) ** 2) ** 2 > 1.3 * dim * (dim + 2):
        few = part.thinned(2048)
        rival = fit_radial(whitening, few.points, few.weights, few.log_density)
        if rival.variance < best.variance and gain(rival) > 0:
            best = rival
    # Near a Gaussian, the density's own values show what the noise of the sample would hide.
    residual, evidence = centred_log_weights(whitening, sample), sample.weights
    if evidence @ residual**2 < _NEARLY_GAUSSIAN:
        evidence = evidence * standardised(residual, evidence)

    def by_size(forms: list[tuple[Triangular, Form]]) -> list[tuple[Triangular, Form]]:
        return sorted(forms, key=lambda pair: parameter_count(dim, pair[1]))

    def forms() -> Iterator[tuple[Triangular, Form]]:
        """The small ones first: after a good fit, the large ones are not worth their time."""
        left = [*forms_on_given_axes(whitening, sample, evidence)]
        yield left.pop(0)
        left = by_size([*left, *forms_of_a_funnel(whitening, sample)])
        while left and parameter_count(dim, left[0][1]) <= _QUICK_PARAMETERS:
            yield left.pop(0)
        is_poor = best.variance > max(curve_above, _NEARLY_GAUSSIAN / 30)
        if dim > 1 and is_poor and sample.effective_size > 3 * needed_size(dim):
            left += forms_on_own_axes(whitening, sample)
        yield from by_size(left)

    def is_hopeless(whitening: Triangular, form: Form) -> bool:
        """Whether it is less likely than the best, even on a few points that it is fitted to."""
        few = part.thinned(1024)
        rough = most_likely_triangular(whitening, form, few.points, few.weights)
        return few.weights @ (rough.log_prob(few.points) - best.map.log_prob(few.points)) < 0

    for ordered, form in forms():
        size = parameter_count(dim, form)
        # The time of a fit grows with the square of its size, and so must what it stands to gain.
        worth_trying = best.variance > curve_above / 10 * max(1, size / _QUICK_PARAMETERS) ** 2
        if size > min(part.effective_size / 3, _MOST_PARAMETERS) or not worth_trying:
            continue
        if size > 2 * _QUICK_PARAMETERS and is_hopeless(ordered, form):
            continue
        rival = fit(ordered, form)
        gained, noise = gain(rival), size / part.effective_size
        likelier = gained > 0.05 * min(best.variance, 2.0) - noise
        is_closer = likelier and rival.variance < _WORTHWHILE * best.variance
        if gained - noise > _DECISIVE_GAIN or is_closer:
            best, chosen = rival, (ordered, form)
    if chosen and final_size > size_for(chosen[1]):
        best = fit(*chosen, min(final_size, _MOST_SCORES // parameter_count(dim, chosen[1])))
    return best.map
