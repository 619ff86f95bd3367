"""Adaptive importance sampling: draw from a mixture and refit it until it stops improving."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowqmc.estimation.goal import Goal
from flowqmc.fitting import mixture_fit
from flowqmc.fitting.component_fit import AFFINE, Shapes, needed_size
from flowqmc.fitting.method import Method
from flowqmc.fitting.mixture_fit import log_weight_variance
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.widening import exploring
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import RUNAWAY
from flowqmc.targets.density import LogDensity, is_costly

EXACT = 1e-8  # a variance of the log weights that leaves nothing to gain

_MOST_ROUNDS = 40
_THINNEST = 1e11  # the length of a ridge over its width


class Aims(NamedTuple):
    """How far adaptation should go. Variances are those of the log weights.

    Attributes:
        variance: one that is small enough.
        points: roughly the effective size that the estimate needs.
        log_negligible: the log of a mode's share of the mass that no mean would notice.
        components: their number, if the user has fixed it.
    """

    variance: float
    shapes: Shapes
    points: float
    log_negligible: float
    components: int | None

    @classmethod
    def of(cls, goal: Goal, method: Method, density: LogDensity) -> "Aims":
        """A closer fit is worth having only if the estimate will take many points."""
        tol = 1e-8 if goal.n else goal.tightest
        if is_costly(density):  # rounds are dear, and arithmetic is not
            variance = np.clip(30 * tol, 0.02 * bool(goal.n), 0.5)
            curve_above = float(np.clip(tol, 1e-4, 1e-2))
        else:
            variance = curve_above = min(0.1, 10 * tol)
        # However far away a share m of the mass lies, it moves a mean by at most √m of its sd.
        negligible = max(math.log(tol**2 / 10), mixture_fit.NEGLIGIBLE_LOG_MASS)
        shapes = Shapes(curve_above, density.unit_box) if method.curved else AFFINE
        return cls(
            variance,
            shapes,
            (1 if is_costly(density) else 10) / tol**2,
            negligible,
            method.charts,
        )


class Adapted(NamedTuple):
    """A mixture, and how the one before it did on a round that it was not fitted to."""

    mixture: Mixture
    variance: float = math.inf
    merit: float = -math.inf  # the log of the mass found times the effective share
    settled: bool = False


def adapt(pool: Pool, mixture: Mixture, aims: Aims, patience: int = 1) -> Iterator[Adapted]:
    """The mixture after each round, until it settles or `patience` poor rounds bring no gain."""
    last, last_mass, best_merit = Adapted(mixture), math.nan, -math.inf
    idle, stalls, share, is_telling, may_split = 0, 0, 1.0, False, aims.components is None
    for _ in range(_MOST_ROUNDS):
        is_rough = is_telling and last.variance > 1  # a richer fit needs more points
        size = round_size(pool.density, mixture, aims.points / share / 16 if is_rough else 0)
        by_stratum = pool.sample(exploring(mixture), size)
        latest = Draws.joined(by_stratum)
        if not (latest.effective_size and pool.draws.effective_size):
            return
        variance, share = log_weight_variance(mixture, latest), latest.effective_size / len(latest)
        if variance > EXACT or any(own.effective_size < len(own) / 4 for own in by_stratum):
            mixture = _learned(mixture, by_stratum, pool.draws, aims)
        if has_run_away(mixture):
            return
        is_telling = pool.draws.effective_size > mixture_fit.telling_size(mixture.dim, size) / 2
        is_steady = abs(latest.log_mass - last_mass) < 0.02 + 3 / latest.effective_size**0.5
        is_stuck = is_telling and is_steady and variance > 0.6 * last.variance
        if is_stuck and variance > 1:  # more points, or the form just found, may yet help
            is_stuck = is_rough and log_weight_variance(mixture, latest) > variance / 2
        stalls = stalls + 1 if is_stuck else 0
        has_stalled = stalls > (variance > 1)  # a poor fit is measured poorly, so ask twice
        settled = has_stalled or (is_telling and variance < aims.variance)
        last = Adapted(mixture, variance, latest.log_mass + math.log(share), settled)
        idle = 0 if is_telling or last.merit > best_merit + 0.3 else idle + 1
        last_mass, best_merit = latest.log_mass, max(best_merit, last.merit)
        yield last
        if has_stalled and may_split and variance > 0.3 and aims.points / share > 30 * size:
            if (grown := better_split(mixture, pool, aims)) is None:
                return
            mixture, stalls = grown, 0
        elif settled or idle > patience:
            return


def better_split(mixture: Mixture, pool: Pool, aims: Aims) -> Mixture | None:
    """A mixture of more components that fits the pool clearly better, if there is one."""
    draws, grown = pool.draws, mixture
    most = int(min(mixture_fit.MANY_COMPONENTS, draws.effective_size / needed_size(grown.dim) / 2))
    to_beat = 0.7 * log_weight_variance(mixture, draws)
    for _ in range(2):  # a ring gains little from one cut, and much from two
        if len(grown) >= most:
            break
        pool.density.budget.require()
        grown = mixture_fit.split(grown, draws, most)
        rival = mixture_fit.refit(grown, draws, aims.shapes)
        if log_weight_variance(rival, draws) < to_beat:
            return rival
    return None


def round_size(density: LogDensity, mixture: Mixture, worthwhile: float = 0) -> int:
    """A power of two that gives each component of any weight enough points to be fitted to.

    It is up to eight times that, if so many are `worthwhile`.
    """
    dim, shares = mixture.dim, np.exp(mixture.log_masses / 3)
    count = shares.sum() / shares.max()
    if is_costly(density):
        wanted = max(256, count * max(64, 4 * dim * (dim + 3)))
    else:
        each = 512 if len(mixture) <= mixture_fit.MANY_COMPONENTS else 64
        wanted = max(4096, count * max(each, min(8 * dim * (dim + 3), 64 * dim + 6000)))
    wanted = np.clip(worthwhile, wanted, 8 * wanted)
    affordable = max(density.budget.evaluations_left / 3, 32)
    return 2 ** round(math.log2(min(wanted, 2**16, max(2**21 // dim, 2**14), affordable)))


def has_run_away(mixture: Mixture) -> bool:
    """An improper density draws the mixture outwards, until float64 can hold no more."""
    for component in mixture.components:
        spreads = np.abs(component.factor).max(axis=1)
        thinness = np.abs(component.inverse_factor * spreads).max()
        if not (spreads.max() < RUNAWAY and thinness < _THINNEST):
            return True
    return False


def _learned(mixture: Mixture, by_stratum: list[Draws], draws: Draws, aims: Aims) -> Mixture:
    """The refit, in which a component whose own points say too little takes a tempered step."""
    parts = mixture_fit.parts_of(mixture, draws)
    for index, (part, own) in enumerate(zip(parts, by_stratum, strict=True)):
        is_poor = part.effective_size < mixture_fit.telling_size(mixture.dim, len(own))
        if is_poor and np.isfinite(own.log_weights).any():
            parts[index] = mixture_fit.tempered(own)
    mixture = mixture_fit.refit(mixture, draws, aims.shapes, parts=parts)
    return mixture if aims.components else mixture_fit.pruned(mixture, draws)
