"""Choosing the form of one mixture component, and fitting it to weighted draws."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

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
    fit_flattened,
    fit_radial,
    fit_triangular,
    moment_gaussian,
    most_likely_triangular,
    parameter_count,
)
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import Triangular, row_sums
from flowqmc.maps.unit_box import UnitBox

_MOST_PARAMETERS = 1500
_QUICK_PARAMETERS = 150
_MOST_SCORES = 2**24  # parameters times draws
_FARTHEST_FLATTENED = 100.0  # in probits or logs, beyond which the moments may overflow
_NEARLY_GAUSSIAN = 0.1  # as a variance of the log weights
_DECISIVE_GAIN = 0.3  # in log likelihood
_WORTHWHILE = 0.75  # the share of that variance that a more complex map must get below


class Shapes(NamedTuple):
    """What a component may be.

    Attributes:
        curve_above: it is affine unless that leaves the log weights a variance above this.
        box: the bounds, in whose own coordinates it may then be fitted.
    """

    curve_above: float
    box: UnitBox | None


AFFINE = Shapes(math.inf, None)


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
    old: Triangular, part: Draws, shapes: Shapes = AFFINE, final_size: int = 0
) -> Triangular:
    """The simplest triangular map that fits `part` nearly as well as any.

    A curved form is chosen on a few thousand draws, and then fitted again if `final_size` is more
    than those.
    """
    contest = _Contest(_truncated(part), old)
    if not contest.best.variance > shapes.curve_above:
        return contest.best.map
    contest.try_radial()
    if shapes.box is not None:
        contest.try_flattened(shapes.box)
    chosen = None
    for whitening, form in contest.forms(shapes.curve_above):
        if contest.is_won_by(whitening, form, shapes.curve_above):
            chosen = whitening, form
    if chosen and final_size > _size_for(contest.dim, chosen[1]):
        most = _MOST_SCORES // parameter_count(contest.dim, chosen[1])
        return contest.fit(*chosen, min(final_size, most)).map
    return contest.best.map


class _Contest:
    """The best fit to some draws so far. The first is affine."""

    def __init__(self, part: Draws, old: Triangular) -> None:
        self.dim, self._size, self._thinned = (
            len(old.centre),
            part.effective_size,
            cache(part.thinned),
        )
        self._sample = self._thinned(max(8192, 64 * self.dim))
        self._log_probs = cache(lambda fitted: fitted.log_prob(self._sample.points))
        self._whitening = moment_gaussian(self._sample.points, self._sample.weights, old)
        self.best = self.fit(self._whitening, Form())
        if parameter_count(self.dim, Form()) == 2 * self.dim > 2:
            # Too many correlations to regress, so those of a Hessian may well beat the sample's.
            inherited = Triangular.affine(self._whitening.centre, old.factor)
            if (rival := self.fit(inherited, Form())).variance < self.best.variance:
                self.best, self._whitening = rival, inherited

    def fit(self, whitening: Triangular, form: Form, size: int = 0) -> Fit:
        return fit_triangular(whitening, form, self._thinned(size or _size_for(self.dim, form)))

    def try_radial(self) -> None:
        squares = row_sums(self._whitening.whiten(self._sample.points) ** 2)
        if self._sample.weights @ squares**2 > 1.3 * self.dim * (self.dim + 2):
            self._keep_if_better(fit_radial(self._whitening, self._thinned(2048)))

    def try_flattened(self, box: UnitBox) -> None:
        draws = self._thinned(_size_for(self.dim, Form(skewed=True)))
        bounded = draws.points[:, box.intervals | box.half_lines]
        if bounded.size and np.abs(bounded).max() < _FARTHEST_FLATTENED:
            self._keep_if_better(fit_flattened(self._whitening, box, draws))

    def forms(self, curve_above: float) -> Iterator[tuple[Triangular, Form]]:
        """The small ones first: after a good fit, the large ones are not worth their time."""
        whitening, sample = self._whitening, self._sample

        def size_of(pair: tuple[Triangular, Form]) -> int:
            return parameter_count(self.dim, pair[1])

        # Near a Gaussian, the density's own values show what the noise of the sample would hide.
        residual, evidence = centred_log_weights(whitening, sample), sample.weights
        if evidence @ residual**2 < _NEARLY_GAUSSIAN:
            evidence = evidence * standardised(residual, evidence)
        left = [*forms_on_given_axes(whitening, sample, evidence)]
        yield left.pop(0)
        left = sorted([*left, *forms_of_a_funnel(whitening, sample)], key=size_of)
        while left and size_of(left[0]) <= _QUICK_PARAMETERS:
            yield left.pop(0)
        is_poor = self.best.variance > max(curve_above, _NEARLY_GAUSSIAN / 30)
        if self.dim > 1 and is_poor and sample.effective_size > 3 * needed_size(self.dim):
            left += forms_on_own_axes(whitening, sample)
        yield from sorted(left, key=size_of)

    def is_won_by(self, whitening: Triangular, form: Form, curve_above: float) -> bool:
        """Fit the form if it may be worth its time, and keep it if it is clearly better."""
        size, variance = parameter_count(self.dim, form), self.best.variance
        # The time of a fit grows with the square of its size, and so must what it stands to gain.
        is_worth_trying = variance > curve_above / 10 * max(1, size / _QUICK_PARAMETERS) ** 2
        if size > min(self._size / 3, _MOST_PARAMETERS) or not is_worth_trying:
            return False
        if size > 2 * _QUICK_PARAMETERS and self._is_hopeless(whitening, form):
            return False
        rival = self.fit(whitening, form)
        gain, noise = self._gain(rival), size / self._size
        is_likelier = gain > 0.05 * min(variance, 2.0) - noise
        if gain - noise > _DECISIVE_GAIN or (
            is_likelier and rival.variance < _WORTHWHILE * variance
        ):
            self.best = rival
        return self.best is rival

    def _keep_if_better(self, rival: Fit) -> None:
        if rival.variance < self.best.variance and self._gain(rival) > 0:
            self.best = rival

    def _gain(self, rival: Fit) -> float:
        """In log likelihood, on one sample for both, or its noise would decide."""
        gains = self._log_probs(rival.map) - self._log_probs(self.best.map)
        return float(self._sample.weights @ np.nan_to_num(gains).clip(-1e3, 1e3))

    def _is_hopeless(self, whitening: Triangular, form: Form) -> bool:
        """Whether it is less likely than the best, even on a few points that it is fitted to."""
        few = self._thinned(1024)
        rough = most_likely_triangular(whitening, form, few)
        return few.weights @ (rough.log_prob(few.points) - self.best.map.log_prob(few.points)) < 0


def _size_for(dim: int, form: Form) -> int:
    return max(2048, min(8 * parameter_count(dim, form), 8192))
