"""Covering the places that rare outputs come from, such as the failure regions of an event."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowqmc.estimation.run import Run
from flowqmc.estimation.verdict import FAR_OUTPUT
from flowqmc.fitting.adaptation import Adapted, round_size
from flowqmc.fitting.audit import subset_simulation
from flowqmc.fitting.chains import Chains
from flowqmc.fitting.cover import Cover, covered
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.problem import Problem
from flowqmc.fitting.search import Effort, NoSupport
from flowqmc.fitting.tilted import Tilted
from flowqmc.fitting.widening import exploring
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.targets.batches import outputs_in_tasks
from flowqmc.targets.outputs import Integrand
from flowqmc.weights import weighted_quantile

_MOST_GROUPS = 4
_MOST_LEVELS = 100  # a probability of about 1e-70


@dataclass(frozen=True)
class Exceedance:
    """The event g(x) > above, as an integrand whose `g` shows the way to it."""

    g: Callable[[Any], Any]
    above: float

    def __call__(self, point: Any) -> Any:
        value = self.g(point)
        # NaN would compare as False, and so pass for a point that is safe.
        return (value > self.above) + np.float64(0) / (value == value)


def rare_outputs(problem: Problem, pilot: Run, is_long: bool) -> np.ndarray:
    """Which outputs rest on too few of the pilot's points; a long run pays for a closer look."""
    estimate, integrand = pilot.scatter, pilot.job.integrand
    if integrand.function is None or not _can_focus(problem, integrand):
        return np.empty(0, int)
    wanted = (problem.goal.excesses(estimate)[:-1] > 1) | (estimate.hits == 0)
    return np.flatnonzero(
        wanted & (estimate.hits < estimate.effective_size / (30 if is_long else 100))
    )


def far_outputs(problem: Problem, pilot: Run, tops: Draws) -> np.ndarray:
    """Which outputs are moved by light modes that lie far out, given the `tops` of all modes.

    By its mass such a mode is worth neither a close fit nor an audit, so half of it may be missed.
    """
    density, integrand, reference = problem.density, pilot.job.integrand, pilot.job.reference
    light = tops.take(tops.weights < 1 / FAR_OUTPUT).thinned(max(2**21 // integrand.layout.size, 4))
    if not len(light) or not _can_focus(problem, integrand):
        return np.empty(0, int)
    evaluation = density.evaluate(light.points)
    outputs = outputs_in_tasks(density, integrand, evaluation, np.arange(len(light)))
    distances = np.nan_to_num(np.abs(outputs - reference.centre), posinf=0)
    distances[distances < FAR_OUTPUT * reference.units] = 0
    shifts = np.exp(light.log_weights - tops.log_mass) @ distances
    final_errors = pilot.scatter.stderr / np.maximum(problem.goal.excesses(pilot.scatter)[:-1], 1)
    return np.flatnonzero(shifts > final_errors / 4)


def _can_focus(problem: Problem, integrand: Integrand) -> bool:
    """A plain integral is fitted to its integrand from the start."""
    return integrand.log_volume is None and not problem.method.charts


def with_outputs(
    problem: Problem, cover: Cover, pilot: Run, rare: np.ndarray, far: np.ndarray
) -> Cover | None:
    """A cover of π max(1, |f - centre| / its mean), with components for these outputs.

    The modes behind the `far` ones have been searched for already, so those get one short search.
    """
    density, reference = problem.density, pilot.job.reference
    whole = Tilted(density, pilot.job.integrand, reference.centre, reference.units + np.inf, 1.0)
    groups = list(rare[:, None]) if len(rare) <= _MOST_GROUPS else [rare]
    groups += [far] if len(far) else []
    mixture, scales, found, was_cut = pilot.transport.mixture, whole.scales.copy(), [], False
    for index, group in enumerate(groups):
        units = whole.scales.copy()
        units[group] = reference.units[group]
        with density.budget.phase(0.8 / (len(groups) - index)):
            part = _cover_of(problem, replace(whole, scales=units, floor=0.0), cover, group is far)
            if part is not None:
                log_ratio = part.pool.draws.log_mass - cover.pool.draws.log_mass
                scales[group] = units[group] * np.exp(log_ratio)
                mixture = mixture.joined(part.mixture, -np.log(len(found) + 1))
                found.append(part)
                was_cut |= not (part.searched or group is far)
    if not found:
        return None
    pool = Pool(replace(whole, scales=scales), problem.rng)
    pool.sample(exploring(mixture), round_size(pool.density, mixture))
    fit = Adapted(mixture, settled=cover.fit is not None and cover.fit.settled)
    # The searches may have hit a region that the fit then lost, and no chain could cross to it.
    hits = np.vstack(
        [Draws.joined([part.search.highest_starts, part.known]).points for part in found]
    )
    known = Draws(hits, pool.density.log_prob(hits), np.full(len(hits), -math.log(len(hits))))
    return replace(cover, pool=pool, known=known, fit=fit, has_loose_ends=was_cut)


def _cover_of(problem: Problem, tilted: Tilted, of_density: Cover, is_short: bool) -> Cover | None:
    """None if the outputs never vary, or if what was found is a pole."""
    mixture, effort = of_density.mixture, Effort.of(problem.search, tilted)
    effort = effort._replace(rugged=effort.usual)  # walls make for endless false peaks
    effort = effort._replace(most=effort.usual) if is_short else effort
    cover = problem.blank_cover(tilted, lambda n, rng: _far_points(mixture, n, rng), effort)
    # This mass is itself what is integrated, so a share of it moves the output by just that share.
    log_negligible = math.log(min(problem.goal.tightest, 0.03) / 30)
    aims = cover.aims._replace(
        variance=0.3, points=min(cover.aims.points, 1e4), log_negligible=log_negligible
    )
    if isinstance(problem.f, Exceedance):
        points = _exceeding(problem, problem.f, of_density)
        known = Draws(points, tilted.log_prob(points), np.zeros(len(points)))
        cover = replace(cover, known=known.take(known.log_density > -np.inf))
    try:
        cover = covered(replace(cover, aims=aims))
    except NoSupport:
        return None
    draws = cover.pool.draws
    return cover if cover.fit and not _is_at_a_pole(draws, of_density.pool.draws) else None


def _exceeding(problem: Problem, event: Exceedance, cover: Cover) -> np.ndarray:
    """Points in the failure regions, by subset simulation on g; or as near to them as it gets."""
    density = problem.density
    starts = cover.pool.draws.resampled(max(256, 16 * density.dim), problem.rng).points
    g = Integrand.examine(density.target, event.g, density.evaluate(starts[:4]))

    def score(points: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        values = outputs_in_tasks(density, g, density.evaluate(points), np.arange(len(points)))
        return np.nan_to_num(values.max(axis=1), nan=-np.inf)

    chains, before = Chains(density, starts, problem.rng, with_gradients=False), -np.inf
    levels = subset_simulation(chains, cover.mixture, score, 3, event.above)
    for _, level in zip(range(_MOST_LEVELS), levels, strict=False):
        if level >= event.above or not level > before:
            break
        before = level
    return chains.points


def _far_points(mixture: Mixture, n: int, rng: np.random.Generator) -> np.ndarray:
    """Points of the components, spread several times as wide."""
    noise = rng.normal(size=(n, mixture.dim)) * np.resize([1.5, 2.5, 4.0], (n, 1))
    owners = rng.integers(len(mixture), size=n)
    return np.vstack([c.forward(noise[owners == k])[0] for k, c in enumerate(mixture.components)])


def _is_at_a_pole(draws: Draws, of_density: Draws) -> bool:
    """Whether a tenth of the mass has all but one value, as at a pole of the integrand.

    A component there would turn a divergence into a finite sum over what float64 can resolve.
    """
    middles = (weighted_quantile(d.points, d.weights, [0.45, 0.55]) for d in (draws, of_density))
    (lower, upper), usual = middles
    limit = np.minimum(1e-8 * np.abs(upper), 1e-4 * (usual[1] - usual[0]))
    return bool(np.any(upper - lower < limit))
