"""The fitting loop: find the mass, audit the best map, and try better ones while that pays."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.fitting import mixture_fit, proposals
from flowqmc.fitting.audit import audit, audit_size, defended, measured
from flowqmc.fitting.cover import Cover, covered
from flowqmc.fitting.problem import Problem, Samples, first_cover
from flowqmc.fitting.rare import far_outputs, rare_outputs, with_outputs
from flowqmc.fitting.report import report_of
from flowqmc.fitting.selection import Candidate, Judge, is_sound
from flowqmc.fitting.settings import Setting, Settings
from flowqmc.fitting.state import Stage, State
from flowqmc.fitting.widening import exploring
from flowqmc.maps.draws import Draws

_MOST_AUDITS = 12
_HARMFUL_BIAS = 0.3  # as a share of the other errors


def fit(
    problem: Problem,
    samples: Samples | None,
    share: float,
    stream: tuple[int, ...],
    replicates: int,
) -> Run:
    """An empty run of the best map that `share` of the budget gives."""
    budget = problem.density.budget
    problem.progress.show("Finding the mass")
    with budget.share(share):
        with budget.share(0.7):
            cover = first_cover(problem, samples)
        state = problem.insist(lambda: _started(problem, cover))
        with budget.phase():
            while not state.is_finished:
                state = step(state)
    return problem.insist(lambda: _final_run(state, stream, replicates))


def step(state: State) -> State:
    """One turn: the first thing that is still to be done."""
    if state.best is None:
        return offered(state, [state.settings])
    if not state.is_audited:
        return _audited(state, state.best)
    stage, *later = state.untried
    after = stage(replace(state, untried=tuple(later)), state.best)
    # Pilots choose maps that happen not to meet their large weights, so the last is audited again.
    is_due = not after.untried and after.trials > after.audited_at
    return replace(after, is_audited=False) if is_due else after


def _improved(state: State, best: Candidate) -> State:
    """Refit and split, again and again while that gains much."""
    after = offered(state, proposals.refits(state, best))
    after = offered(after, proposals.splits(after, after.best or best))
    has_gained = (
        after.settings is not state.settings and after.best and after.best.work < best.work / 2
    )
    return replace(after, untried=(_improved, *after.untried)) if has_gained else after


def _offering(propose: Callable[[State, Candidate], Iterable[Settings]]) -> Stage:
    return lambda state, best: offered(state, propose(state, best))


def offered(state: State, rivals: Iterable[Settings]) -> State:
    """Try each of the maps in turn, and keep whichever the rule prefers."""
    return reduce(_after_trial, rivals, state)


def _after_trial(state: State, settings: Settings) -> State:
    state.problem.progress.show("Comparing maps", detail=f"pilot {state.trials + 1}")
    judge, pool, best = state.judge, state.cover.pool, state.best
    size, growth, sightings = judge.pilot_size(best), judge.growth(best), [state.sightings]

    def tried(setting: Setting) -> Candidate:
        handicap = settings.handicap(setting, not judge.reference.stepped.any(), growth)
        candidate = judge.tried(settings[setting], pool, size, handicap)
        sightings.append(_heaviest(candidate.pilot))
        return candidate

    setting, rival = settings.best(tried)
    state = replace(state, sightings=Draws.joined(sightings), trials=state.trials + 1)
    if best is not None and not settings.is_forced:
        # The holder is judged again, by as long a pilot and by the pool as it is now.
        best.pilot.extend(max(size, best.pilot.n))
        if not rival.beats(best := judge.forecast(best.pilot, pool, best.handicap)):
            return replace(state, best=best)
    return replace(state, settings=settings, setting=setting, best=rival)


def _started(problem: Problem, cover: Cover) -> State:
    """The state with a first map for the cover, and the outputs examined under it."""
    settings = Settings(exploring(cover.mixture), cover.pool.draws, problem.method)
    integrand = problem.integrand(cover)
    reference = look_at_outputs(problem.density, integrand, settings[settings.usual])
    judge = Judge(problem.density, integrand, reference, problem.goal, problem.rng, cover.search)
    cheap = map(_offering, (proposals.alignments, proposals.other_settings))
    stages = _improved, _focused, *cheap, _searched_further, _offering(proposals.flows)
    return State(problem, cover, judge, settings, cover.known, stages)


def _audited(state: State, best: Candidate) -> State:
    """Look for mass that the best map misses; if it matters, offer maps that cover it."""
    problem, pool, transport = state.problem, state.cover.pool, best.transport
    problem.progress.show("Auditing the map", detail=f"audit {state.audits + 1}")
    state = replace(
        state, audits=state.audits + 1, is_audited=True, is_growing=False, audited_at=state.trials
    )
    if not pool.draws.effective_size:
        return replace(state, untried=())
    tolerance = float(np.clip(problem.goal.tightest * max(best.excess, 1), 1e-6, 1))
    size = audit_size(pool.density, 0 if state.untried else best.points)
    particles = audit(pool, transport, state.sightings, size, tolerance, state.cover.search.peaks)
    harmful = max(best.points * tolerance, 10)
    patched = measured(pool, transport, particles, harmful) if len(particles) else None
    widened = defended(pool, transport, state.cover.search, size / 6)
    best = state.judge.forecast(best.pilot, pool, best.handicap)
    # The pool moves on, so later audits start from what this one found.
    found = particles.take(problem.rng.permutation(len(particles))[:8])
    found = replace(found, log_weights=np.full(len(found), -math.log(8)))
    state = replace(state, best=best, sightings=Draws.joined([state.sightings, found]))
    if best.bias < _HARMFUL_BIAS:
        return state
    draws, shapes = pool.draws, state.cover.aims.shapes
    rivals = [transport.mixture]
    if not transport.has_flow:
        rivals = [mixture_fit.refit(transport.mixture, draws, shapes)]
    if problem.method.charts is None:
        # The error bar counts missed mass twice over, so less of it is negligible here.
        peaks, log_negligible = state.cover.search.regular_peaks, state.cover.aims.log_negligible
        with_peaks = state.cover.with_uncovered(peaks, transport, log_negligible - math.log(5))
        rivals += filter(None, (patched, widened, with_peaks))
    after = offered(state, (proposals.with_mixture(state, mixture) for mixture in rivals))
    is_growing = after.settings is not state.settings
    is_audited = not is_growing or after.audits >= _MOST_AUDITS
    return replace(after, is_audited=is_audited, is_growing=is_growing)


def _searched_further(state: State, best: Candidate) -> State:
    """A long run pays for a longer search. A new mode starts the loop again."""
    cover, mixture = state.cover, best.transport.mixture
    wanted = min(best.points / 32, cover.search.effort.rugged)
    if wanted < 2 * cover.search.spent or cover.fit is None:
        return state
    state.problem.progress.show("Finding the mass")
    cover = covered(replace(cover, fit=cover.fit._replace(mixture=mixture)), wanted)
    return (
        replace(state, cover=cover) if cover.mixture is mixture else _started(state.problem, cover)
    )


def _focused(state: State, best: Candidate) -> State:
    """Add components where rare outputs come from, and from then on fit to those outputs too."""
    problem, cover = state.problem, state.cover
    rare = rare_outputs(problem, best.pilot, state.judge.pays(best, 8 * cover.search.effort.usual))
    far = np.setdiff1d(far_outputs(problem, best.pilot, cover.search.tops), rare)
    if not (len(rare) or len(far)):
        return state
    problem.progress.show("Looking for where the integrand is large")
    if (tilted := with_outputs(problem, cover, best.pilot, rare, far)) is None:
        return state
    # With so few hits, the old map's error bar is no basis for a comparison.
    is_forced = bool(np.any(best.pilot.scatter.hits[rare] < 10))
    settings = Settings(
        exploring(tilted.mixture), tilted.pool.draws, problem.method, is_forced=is_forced
    )
    after = offered(replace(state, cover=tilted), [settings])
    # Even if the old map stays, the new pool shows what it misses.
    untried = (_improved, *after.untried) if after.settings is settings else after.untried
    return replace(after, sightings=tilted.known, untried=untried, is_audited=False)


def _heaviest(pilot: Run) -> Draws:
    """Its point of the largest weight, for the next audit to start from."""
    if not pilot.kept:
        return Draws.empty(pilot.transport.dim)
    draws = pilot.draws
    top = draws.take(np.argmax(draws.log_weights, keepdims=True))
    return replace(top, log_weights=np.array([-math.log(16)]))


def _final_run(state: State, stream: tuple[int, ...], replicates: int) -> Run:
    """A run on points that played no part in choosing the map."""
    best, cover, judge, problem = state.best, state.cover, state.judge, state.problem
    transport = best.transport if best else state.settings[state.settings.usual]
    is_at_rest = bool(
        (cover.fit and cover.fit.settled) or (best and is_sound(best.pilot, judge.goal))
    )
    report = report_of(problem, cover, judge.integrand)
    searched, settled = report.searched and state.audits > 0, is_at_rest and not state.is_growing
    report = replace(report, searched=searched, settled=settled and report.settled)
    run = judge.run(replace(transport, report=report), stream, replicates)
    if not state.is_finished:  # a turn was cut short, and may have left its finds in the pool
        with problem.density.budget.phase():
            run.missed = judge.missed(transport, cover.pool)
    elif best:
        run.missed = best.pilot.missed
    if best:
        run.pilot = copy.copy(best.pilot)
        run.pilot.job = replace(best.pilot.job, transport=run.transport)
        run.pilot.missed = run.missed
    return run
