"""The ways of making rivals for the best map. Each proposes nothing where it would not pay."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flowqmc.fitting import mixture_fit
from flowqmc.fitting.adaptation import better_split, round_size
from flowqmc.fitting.alignment import GRADIENT_POINTS, aligned
from flowqmc.fitting.flow_plan import flow_seconds
from flowqmc.fitting.mixture_fit import log_weight_variance
from flowqmc.fitting.selection import PILOT_REPLICATES, Candidate, is_sound
from flowqmc.fitting.settings import Settings
from flowqmc.fitting.state import State
from flowqmc.fitting.widening import exploring, exploring_base, far_base
from flowqmc.maps.mixture import Mixture
from flowqmc.targets.density import is_costly

_CLOSE_VARIANCE = 1e-5  # of the log weights: such a map needs neither a refit nor a flow
_MOST_FLOWS = 8


def with_mixture(state: State, mixture: Mixture) -> Settings:
    """Maps for `mixture`. If it only adds to the best map's components, their flows are kept."""
    transport, old = exploring(mixture), state.settings.transport
    flows = [stratum.flow for stratum in old.strata] + [None] * len(mixture)
    if mixture.components[0] is old.mixture.components[0]:
        strata = (replace(s, flow=flow) for s, flow in zip(transport.strata, flows, strict=False))
        transport = replace(transport, strata=tuple(strata))
    return Settings(
        transport, state.cover.pool.draws, state.problem.method, inherited=state.setting
    )


def refits(state: State, best: Candidate) -> Iterator[Settings]:
    """Fit again to many more draws, from as far out as a long run goes; also more simply."""
    pool, aims, mixture = state.cover.pool, state.cover.aims, best.transport.mixture
    usual = round_size(pool.density, mixture)
    size = 2 ** int(math.log2(np.clip(best.points / 12, usual, max(2**16, usual))))
    if not (_is_improvable(state, mixture) and state.judge.pays(best, size + 2 * usual, 0.25)):
        return
    far = exploring(mixture).with_bases([far_base(mixture.dim)] * len(mixture))
    pool.sample(far, size)
    yield with_mixture(state, mixture_fit.refit(mixture, pool.draws, aims.shapes, 2**15))
    # Borders between components can cost more than the components gain.
    for simpler in _simpler(state, mixture):
        if log_weight_variance(simpler, pool.draws) < 4:
            yield with_mixture(state, simpler)


def splits(state: State, best: Candidate) -> Iterator[Settings]:
    """Cut the components that fit worst."""
    pool, aims, mixture = state.cover.pool, state.cover.aims, best.transport.mixture
    size = round_size(pool.density, mixture)
    if aims.components or not state.judge.pays(best, 4 * size, 1.0):
        return
    if log_weight_variance(mixture, pool.draws) > 0.1 and (
        grown := better_split(mixture, pool, aims)
    ):
        pool.sample(exploring(grown), round_size(pool.density, grown))
        yield with_mixture(state, mixture_fit.refit(grown, pool.draws, aims.shapes))


def other_settings(state: State, best: Candidate) -> Iterator[Settings]:
    """Compare bases and point sets."""
    if _comparing_pays(state, best):
        yield replace(
            state.settings, draws=state.cover.pool.draws, is_compared=True, is_forced=False
        )


def alignments(state: State, best: Candidate) -> Iterator[Settings]:
    """Give the first coordinates of the point set to the directions that f depends on."""
    mixture, integrand = best.transport.mixture, state.judge.integrand
    evaluations = GRADIENT_POINTS * (mixture.dim + 1) * len(mixture)
    is_possible = mixture.dim > 1 and all(component.is_affine for component in mixture.components)
    is_affordable = evaluations * integrand.layout.size < 2**23 and _comparing_pays(state, best)
    if (
        is_possible
        and is_affordable
        and integrand.function
        and state.judge.pays(best, 2 * evaluations)
    ):
        mixture, active = aligned(best.pilot, state.problem.rng)
        if active <= mixture.dim / 2:
            yield replace(
                with_mixture(state, mixture), active=active, is_compared=True, inherited=None
            )


def flows(state: State, best: Candidate) -> Iterator[Settings]:
    """A flow in each component of the plainest mixture; with more steps if it folds."""
    problem, pool, method = state.problem, state.cover.pool, state.problem.method
    if method.flow is False or not (method.flow or _flow_pays(state, best)):
        return
    from flowqmc.fitting.flows import with_flows  # its libraries are slow to import

    mixture = best.transport.mixture
    size = round_size(pool.density, mixture) * (1 if is_costly(pool.density) else 8)
    pool.sample(exploring(mixture), min(size, 2**16))
    draws, shapes = pool.draws, state.cover.aims.shapes
    mixture = next(_simpler(state, mixture), None) or mixture_fit.refit(mixture, draws, shapes)
    affine = mixture_fit.refit(mixture, draws)
    # A bend that half fits is in a flow's way.
    if log_weight_variance(mixture, draws) > 0.3 * log_weight_variance(affine, draws):
        mixture = affine
    for _ in range(3):
        flowing = with_flows(problem, exploring(mixture), draws, method)
        wide = flowing.with_bases([exploring_base(mixture.dim)] * len(mixture))
        by_stratum = pool.sample(wide, min(size, 2**13))
        gap = np.logaddexp.reduce([own.log_mass for own in by_stratum]) - draws.log_mass
        if method.tuning_steps and method.flow and gap < -0.1:
            method = replace(method, tuning_steps=0)  # tuning has lost mass
            continue
        yield Settings(flowing, pool.draws, method, None, True, bool(method.flow))
        if not flowing.folds(problem.rng):
            return
        method = replace(method, steps=2 * method.steps)


def _simpler(state: State, mixture: Mixture) -> Iterator[Mixture]:
    """Refits with one component for each mode, and then with one in all."""
    cover, draws = state.cover, state.cover.pool.draws
    if cover.aims.components is None and cover.density is state.problem.density:
        if 1 < (count := len(cover.modes)) < len(mixture):
            heaviest = mixture.take(np.argsort(-mixture.log_masses)[:count])
            yield mixture_fit.refit(mixture_fit.refit(heaviest, draws), draws, cover.aims.shapes)
        if len(mixture) > 1 and count < len(mixture):
            single = mixture_fit.resized(draws, 1)
            yield mixture_fit.refit(single, draws, cover.aims.shapes, 2**15)


def _is_improvable(state: State, mixture: Mixture) -> bool:
    goal = state.problem.goal
    close = _CLOSE_VARIANCE if goal.n else max(_CLOSE_VARIANCE, goal.tightest)
    return log_weight_variance(mixture, state.cover.pool.draws) > close


def _comparing_pays(state: State, best: Candidate) -> bool:
    size = max(state.judge.pilot_size(best), 2 * best.transport.fewest_points)
    is_telling = is_sound(best.pilot, state.problem.goal) and not state.problem.method.flow
    return is_telling and state.judge.pays(best, 6 * PILOT_REPLICATES * size)


def _flow_pays(state: State, best: Candidate) -> bool:
    problem, cover, mixture = state.problem, state.cover, best.transport.mixture
    density, goal = problem.density, problem.goal
    # The size of an integrand has zeros and steps, which flows learn badly.
    if cover.density is not density or min(len(cover.modes), len(mixture)) > _MOST_FLOWS:
        return False
    if not _is_improvable(state, mixture) or cover.pool.draws.effective_size < 20 * mixture.dim:
        return False
    is_fair = log_weight_variance(mixture, cover.pool.draws) < 0.05 and is_sound(best.pilot, goal)
    if mixture.dim <= 3 and is_fair:
        return False  # a widened lattice then needs smoothness, and no closer fit
    seconds = flow_seconds(density, min(len(cover.modes), len(mixture)), problem.method)
    if seconds > density.budget.seconds_left or density.budget.granted < 20_000:
        return False
    if goal.n is not None:
        return goal.n >= 1024 and best.excess * goal.tightest > 1e-6
    return state.judge.pays(best, 0, seconds)
