"""Estimates and their standard errors, from the sums of independent replicates."""

import math
from dataclasses import dataclass, replace

import numpy as np

from flowqmc.estimation.sums import Sums
from flowqmc.estimation.tails import Tail, tail_of
from flowqmc.estimation.tasks import Reference

_EPSILON, _TINY = float(np.finfo(float).eps), float(np.finfo(float).tiny)
# All replicates may count the same points on each side of a step, and then agree exactly. With
# this many points' worth of error added, 95% intervals still cover.
STEP_POINTS = 1.5
_ERRORS = ("stderr", "integral_stderr", "relative_integral_stderr", "log_evidence_stderr")


@dataclass(frozen=True, eq=False)
class Estimate:
    """Flat arrays with one entry per output. Standard errors include their floors."""

    mean: np.ndarray
    stderr: np.ndarray
    integral: np.ndarray
    integral_stderr: np.ndarray
    log_evidence: float
    log_evidence_stderr: float
    replicate_means: np.ndarray
    replicate_log_evidence: np.ndarray
    spread: np.ndarray  # the standard deviation, or a robust scale where that does not settle
    relative_integral_stderr: np.ndarray  # defined even where the integral itself overflows
    hits: np.ndarray  # how many points like its largest make up an output; 0 if it never varied
    precision: float  # the relative error, from rounding or unreachable mass, that points leave
    effective_size: float
    weight_tail: Tail
    output_tail: Tail
    may_be_zero: np.ndarray | bool  # many terms cancel, to within their scatter

    def with_errors_of(self, other: "Estimate") -> "Estimate":
        """This estimate, with the independent errors of `other` added, and with its spreads."""
        errors = {name: np.hypot(getattr(self, name), getattr(other, name)) for name in _ERRORS}
        return replace(self, spread=other.spread, **errors)

    def without_evidence(self) -> "Estimate":
        """This estimate, with NaN for all that depends on a constant factor of the density."""
        names = "integral", "integral_stderr", "log_evidence", "replicate_log_evidence"
        return replace(self, **{name: getattr(self, name) * math.nan for name in names})

    def without_error_bars(self) -> "Estimate":
        """This estimate, with errors that say that nothing is known."""
        return replace(self, **{name: getattr(self, name) + math.inf for name in _ERRORS})


@np.errstate(all="ignore")
def estimate(
    sums: Sums, n: int, reference: Reference, precision: float, log_volume: float | None
) -> Estimate:
    """Combine replicates of `n` points each.

    Replicates are pooled before dividing, since an average of ratios or of logs is biased. For a
    constant density, `log_volume` is the known evidence; if it is infinite, means are integrals.
    """
    log_unit, points = sums.log_scale - math.log(n), n * len(sums.weight)
    weight, weight_tail = sums.weight, tail_of(sums.top_weights, points)
    if log_volume is not None:
        weight = np.full_like(weight, np.exp(np.nan_to_num(log_volume, posinf=0) - log_unit))
    total, masses, shifts = weight.sum(), weight / weight.mean(), sums.weighted / weight.mean()
    shift = shifts.mean(axis=0)
    mean, log_evidence = reference.centre + shift, float(np.log(weight.mean()) + log_unit)
    effective_size = float(np.nan_to_num(sums.weight.sum() ** 2 / np.float64(sums.square_weight)))

    absolute, square = sums.moments / total
    unsettled = (sums.peaks[1] > 0.05 * sums.moments[1]) & ~reference.stepped
    units = reference.units
    spread = units * np.sqrt(np.maximum(square / units - (shift / units) ** 2, 0))
    spread = np.where(
        unsettled | ~np.isfinite(spread) | (log_volume == math.inf), 1.25 * absolute, spread
    )

    # Each floor is a number of points, times the most that one point contributed.
    precision = max(precision, _EPSILON * (64 + 4 * np.nan_to_num(abs(log_evidence), posinf=0)))
    output_tail, top_terms = tail_of(sums.top_terms, points), sums.peaks[0] / total
    top_weight = float(sums.top_weights.max(initial=0) / total)
    if log_volume is not None:
        # The points follow the integrand, so the density's own weights say nothing.
        weight_tail, top_weight = Tail(math.nan, 1.0), 0.0
        effective_size = float(np.fmax.reduce(absolute / top_terms, initial=effective_size))
    stepped = reference.stepped | reference.stepped_density
    floor = (STEP_POINTS * stepped + output_tail.unseen_points) * top_terms
    floor += precision * spread + 2 * _EPSILON * np.abs(mean)
    weight_points = STEP_POINTS * reference.stepped_density + weight_tail.unseen_points
    weight_floor = weight_points * top_weight + precision
    # An output that never varied gets the rule of three: with t near 2, its interval is 3 / ESS.
    unvaried = sums.moments[0] == 0
    bound = 1.5 * units / max(effective_size, 1.0)
    floor = np.where(unvaried & ~reference.exact, bound, floor)

    scatter = _stderr(shifts + masses[:, None] * reference.centre)
    integral_error = np.hypot(scatter, np.hypot(floor, weight_floor * mean))
    evidence, evidence_error = np.exp(log_evidence), math.hypot(_stderr(masses), weight_floor)
    if log_volume is not None:
        log_evidence, evidence_error = log_volume, 0.0
    stderr = np.hypot(_stderr(shifts - masses[:, None] * shift), floor)
    hits = np.where(unvaried, 0.0, sums.moments[0] / sums.peaks[0])
    return Estimate(
        mean=mean,
        stderr=stderr,
        integral=np.where(mean == 0, 0.0, mean * evidence),
        integral_stderr=np.maximum(integral_error * evidence, _TINY * (integral_error > 0)),
        log_evidence=log_evidence,
        log_evidence_stderr=evidence_error,
        replicate_means=reference.centre + shifts / masses[:, None],
        replicate_log_evidence=np.log(masses) + log_evidence,
        spread=spread,
        relative_integral_stderr=integral_error / np.abs(mean),
        hits=hits,
        precision=precision,
        effective_size=effective_size,
        weight_tail=weight_tail._replace(top_share=top_weight),
        output_tail=output_tail._replace(
            top_share=float(np.fmax.reduce(top_terms / spread, initial=0))
        ),
        may_be_zero=(np.abs(mean) < 3 * stderr) & (hits > 100),
    )


def _stderr(replicates: np.ndarray) -> np.ndarray:
    size = np.maximum(np.abs(replicates).max(axis=0), _TINY)  # keeps squares in range
    return size * (replicates / size).std(axis=0, ddof=1) / math.sqrt(len(replicates))
