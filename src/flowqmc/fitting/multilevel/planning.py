"""Whether a model is to be mapped as globals and locals, and if so by which map of the locals."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowqmc.errors import BudgetError
from flowqmc.fitting.multilevel.audit import misses_mass
from flowqmc.fitting.multilevel.choice import LARGEST_SHAPED_BLOCK, Trials
from flowqmc.fitting.multilevel.gaussians import gaussian_maps
from flowqmc.fitting.multilevel.structure import (
    MOST_SCALES,
    Structure,
    by_degree,
    constrained_scalars,
    dependences,
    is_hierarchy,
    scales_among,
    split,
)
from flowqmc.fitting.multilevel.warm_up import CHAINS, Typical, starts, typical_of, warmed_up
from flowqmc.fitting.problem import Problem, Samples
from flowqmc.fitting.search import NoSupport
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.storage.journal import Journal
from flowqmc.targets.density import Density
from flowqmc.targets.target import MAX_JOINT_DIMENSION
from flowqmc.weights import systematic_resample

# The sizes from which it pays to look: in a plain hierarchy, given bounded scalars, and anyway.
_SMALLEST_HIERARCHY, _SMALLEST_WITH_SCALES, _SMALLEST_LARGE = 8, 16, 31
_TOLERABLE_VARIANCE = {False: 0.1, True: 2.0}  # by whether the model is large
_FEWEST_EVALUATIONS = 50_000
_MOST_SCALE_CANDIDATES = 512
_GIVEN_DRAWS = 32 * CHAINS


class Plan(NamedTuple):
    """A map of the locals, and points from which to fit the globals."""

    local_map: LocalMap
    typical: Typical


def planned(problem: Problem, samples: Samples | None, share: float) -> Plan | None:
    """The plan that a `share` of the budget finds; None if a joint map is likely to do better."""
    budget, plan = problem.density.budget, None
    if not _must_split(problem):
        with budget.phase(share), suppress(NoSupport):
            plan = _plan(problem, samples) if _may_split(problem) else None
        return plan
    with budget.phase(share):
        plan = _plan(problem, samples)
    if plan is None and budget.interrupted:
        raise KeyboardInterrupt
    if plan is None:
        raise BudgetError(
            f"the budget ran out after {budget.evaluations:,} evaluations, before the model's "
            f"structure was found; allow more time, and {_FEWEST_EVALUATIONS:,} evaluations"
        )
    return plan


def _must_split(problem: Problem) -> bool:
    """Raises if it must and cannot."""
    dim = problem.density.dim
    if dim <= MAX_JOINT_DIMENSION and not problem.method.multilevel:
        return False
    if obstacle := _obstacle(problem):
        cause = f"a target of {dim:,} coordinates, or any over {MAX_JOINT_DIMENSION},"
        cause = cause if dim > MAX_JOINT_DIMENSION else "multilevel=True"
        raise ValueError(f"{cause} needs {obstacle}")
    return True


def _obstacle(problem: Problem) -> str | None:
    """What a map of the locals needs, and this problem lacks."""
    model = problem.density.model
    if model.function is None:
        return "a log density"
    if problem.method.multilevel is False:
        return "a Method without multilevel=False"
    if model.periodic or problem.density.dim == 1:
        return "two parameters or more, none of them periodic"
    return None if model.differentiable else "gradients, from JAX code, a model or gradient="


def _may_split(problem: Problem) -> bool:
    density, dim = _unrecorded(problem.density), problem.density.dim
    # Only a joint map follows an f that may be rare in any direction.
    may_be_rare = problem.f is not None and problem.goal.rtol is not None
    is_short = density.budget.granted < _FEWEST_EVALUATIONS
    if dim < _SMALLEST_HIERARCHY or may_be_rare or is_short or _obstacle(problem):
        return False
    if dim >= _SMALLEST_LARGE:
        return True
    if dim >= _SMALLEST_WITH_SCALES and 0 < len(constrained_scalars(density)) <= dim / 4:
        return True
    points = starts(density, None, np.random.default_rng(0))[:2]
    graph = dependences(density, Typical(points[None], np.ones(dim)))
    return graph is not None and is_hierarchy(graph, by_degree(graph))


def _plan(problem: Problem, samples: Samples | None) -> Plan | None:
    density, rng, tolerance = _unrecorded(problem.density), problem.rng, problem.goal.tightest
    must_split = _must_split(problem)
    problem.progress.show("Finding the structure")
    known = samples and samples[0][systematic_resample(samples[1], _GIVEN_DRAWS)]
    typical = known is not None and typical_of(density, rng.permutation(known))
    typical = typical or warmed_up(density, known, rng)
    if not problem.density.check_at_mass(typical.states[-1])[1]:
        # Its trace was wrong, so what the chains have learned is of another function.
        return _plan(problem, samples) if _must_split(problem) or not _obstacle(problem) else None
    caution = 2.0 if problem.earlier is None else 8.0  # an earlier map met large weights
    trials = Trials(density, typical, tolerance, caution, rng)
    with density.budget.phase(0.7):
        for structure, is_plain in _structures(density, typical, rng):
            for gaussian in gaussian_maps(density, structure, typical, rng):
                trials.offer(gaussian)
                # One Gaussian nearly fits, and a joint map's search for modes goes further.
                if trials.has_close_gaussian and not (must_split or is_plain):
                    return None
        trials.refine()
    if not trials.made:
        return None
    best = trials.best
    if best.variance > _TOLERABLE_VARIANCE[density.dim >= _SMALLEST_LARGE] and not must_split:
        return None
    is_incomplete = misses_mass(density, best.map, typical, tolerance, rng)
    if is_incomplete and not must_split:
        return None
    return Plan(replace(best.map, misses_mass=is_incomplete), typical)


def _structures(
    density: Density, typical: Typical, rng: np.random.Generator
) -> Iterator[tuple[Structure, bool]]:
    """By the Hessian's graph; and unless that leaves nothing to gain, with scales as globals.

    With each comes whether the graph is plainly that of a hierarchy.
    """
    graph, dim = dependences(density, typical), density.dim
    degrees, seen, is_plain = np.ones(dim), [[]], False
    if graph is not None:
        shared, degrees = by_degree(graph), graph.sum(axis=1)
        if len(shared) < dim / 2:
            structure, is_plain = split(graph, dim, shared), is_hierarchy(graph, shared)
            yield structure, is_plain
            if structure.band.ranks.max() < LARGEST_SHAPED_BLOCK and len(shared) <= MOST_SCALES:
                return
            seen.append(shared.tolist())
    candidates = np.argsort(-degrees, kind="stable")[:_MOST_SCALE_CANDIDATES]
    for shared in constrained_scalars(density), scales_among(density, typical, candidates, rng):
        if shared.tolist() not in seen and len(shared) < dim:
            seen.append(shared.tolist())
            yield split(graph, dim, shared), is_plain


def _unrecorded(density: Density) -> Density:
    """Thousands of large gradients are quicker to repeat than to store in a checkpoint."""
    density = copy.copy(density)
    density.journal = Journal()
    return density
