"""Estimates and their standard errors, from the sums of independent replicates."""

import math
from dataclasses import dataclass

import numpy as np

from flowqmc.estimation.sums import Sums
from flowqmc.estimation.tails import Tail, tail_of
from flowqmc.estimation.tasks import Reference

_EPSILON = float(np.finfo(float).eps)
# All replicates may count the same points on each side of a step, and then agree exactly. With
# this many points' worth of error added, 95% intervals still cover.
_STEP_POINTS = 1.5
# Replicates miss the rare large terms of a tail this heavy, so one more is allowed for.
_SKEWING_K = 0.4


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
    precision: float  # the relative error that no number of points removes
    effective_size: float
    weight_tail: Tail
    output_tail: Tail


def estimate(
    sums: Sums, n: int, reference: Reference, precision: float, log_volume: float | None
) -> Estimate:
    """Combine replicates of `n` points each.

    Replicates are pooled before dividing, since an average of ratios or of logs is biased. For a
    constant density, `log_volume` is the known evidence; if it is infinite, means are integrals.
    """
    with np.errstate(all="ignore"):
        return _estimate(sums, n, reference, precision, log_volume)


def _estimate(
    sums: Sums, n: int, reference: Reference, precision: float, log_volume: float | None
) -> Estimate:
    replicates, log_unit = len(sums.weight), sums.log_scale - math.log(n)
    weight_tail, output_tail = tail_of(sums.top_weights), tail_of(sums.top_terms)
    weight = sums.weight
    if log_volume is not None:
        weight = np.full(
            replicates, np.exp((log_volume if log_volume < math.inf else 0) - log_unit)
        )
        weight_tail = Tail(math.nan, False)
    total, masses = weight.sum(), weight / weight.mean()
    shifts = sums.weighted / weight.mean()
    shift = shifts.mean(axis=0)
    mean = reference.centre + shift
    log_evidence = float(np.log(weight.mean()) + log_unit)
    precision = max(precision, 64 * _EPSILON + 4 * _EPSILON * abs(log_evidence))

    absolute, square = sums.moments / total
    spread = np.sqrt(np.maximum(square - shift**2, 0))
    unsettled = (sums.peaks[1] > 0.05 * sums.moments[1]) & ~reference.stepped
    spread = np.where(unsettled | (log_volume == math.inf), 1.25 * absolute, spread)
    effective_size = (
        float(sums.weight.sum() ** 2 / sums.square_weight) if sums.square_weight else 0.0
    )

    walled = reference.stepped_density and log_volume is None
    weight_floor = (
        (_STEP_POINTS * walled + weight_tail.exceeds(_SKEWING_K))
        * sums.top_weights.max(initial=0)
        / total
    )
    points = _STEP_POINTS * (reference.stepped | walled) + output_tail.exceeds(_SKEWING_K)
    floor = points * sums.peaks[0] / total + precision * spread + 2 * _EPSILON * np.abs(mean)
    # An output that never varied gets the rule of three: with t near 2, its interval is 3 / ESS.
    unvaried = sums.moments[0] == 0
    bound = 1.5 * np.where(mean == 0, 1.0, np.abs(mean)) / max(effective_size, 1.0)
    floor = np.where(unvaried, bound, floor)
    weight_floor = math.hypot(weight_floor, precision)

    scaled_integral_stderr = np.hypot(
        _stderr(shifts + masses[:, None] * reference.centre), np.hypot(floor, weight_floor * mean)
    )
    evidence = np.exp(log_evidence)
    return Estimate(
        mean=mean,
        stderr=np.hypot(_stderr(shifts - masses[:, None] * shift), floor),
        integral=np.where(mean == 0, 0.0, mean * evidence),
        integral_stderr=scaled_integral_stderr * evidence,
        log_evidence=log_evidence if log_volume is None else log_volume,
        log_evidence_stderr=math.hypot(_stderr(masses), weight_floor)
        if log_volume is None
        else 0.0,
        replicate_means=reference.centre + shifts / masses[:, None],
        replicate_log_evidence=np.log(masses)
        + (log_evidence if log_volume is None else log_volume),
        spread=spread,
        relative_integral_stderr=scaled_integral_stderr / np.abs(mean),
        hits=np.where(unvaried, 0.0, sums.moments[0] / sums.peaks[0]),
        precision=precision,
        effective_size=effective_size,
        weight_tail=weight_tail,
        output_tail=output_tail,
    )


def _stderr(replicates: np.ndarray) -> np.ndarray:
    return replicates.std(axis=0, ddof=1) / math.sqrt(len(replicates))
