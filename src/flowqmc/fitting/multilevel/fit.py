"""From a large model to a run: structure, a map for the locals, and the usual loop on the rest."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np

from flowqmc.errors import BudgetError
from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.fitting.loop import fit
from flowqmc.fitting.multilevel.choice import LARGEST_SHAPED_BLOCK, Trials
from flowqmc.fitting.multilevel.gaussians import gaussian_maps
from flowqmc.fitting.multilevel.marginal import marginal_of
from flowqmc.fitting.multilevel.restarts import has_other_modes
from flowqmc.fitting.multilevel.structure import (
    MOST_SCALES,
    Structure,
    by_degree,
    dependences,
    scales_among,
    split,
)
from flowqmc.fitting.multilevel.warm_up import CHAINS, Typical, typical_of, warmed_up
from flowqmc.fitting.problem import Problem, Samples
from flowqmc.fitting.report import checked
from flowqmc.fitting.search import NoSupport
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.maps.transport import MultilevelTransport, Transport
from flowqmc.storage.journal import Journal
from flowqmc.targets.density import Density
from flowqmc.targets.outputs import Integrand
from flowqmc.targets.target import MAX_JOINT_DIMENSION
from flowqmc.weights import systematic_resample

_FEWEST_DIMENSIONS = 31
_FEWEST_EVALUATIONS = 50_000
_TOLERABLE_VARIANCE = 2.0
_MOST_SCALE_CANDIDATES = 512
_GIVEN_DRAWS = 32 * CHAINS


def fit_any(
    problem: Problem,
    samples: Samples | None,
    share: float,
    stream: tuple[int, ...],
    replicates: int,
) -> Run:
    """An empty run of a map with locals, if the model has such; and otherwise of a joint map."""
    density, found = problem.density, None
    must_split = density.dim > MAX_JOINT_DIMENSION or problem.method.multilevel is True
    if must_split:
        _check_can_split(problem)
    if must_split or _may_split(problem):
        with density.budget.phase(share / 2), suppress(*[NoSupport] * (not must_split)):
            found = _local_map(problem, samples, must_split)
    if found is None and not must_split:
        return fit(problem, samples, share, stream, replicates)
    if found is None:
        if density.budget.interrupted:
            raise KeyboardInterrupt
        raise BudgetError(
            f"the budget ran out after {density.budget.evaluations:,} evaluations, before the "
            f"model's structure was found; allow more time, and {_FEWEST_EVALUATIONS:,} evaluations"
        )
    local_map, typical = found
    points = typical.points[:, local_map.shared]
    known = points, np.full(len(points), 1 / len(points))
    if samples is not None:
        known = samples[0][:, local_map.shared], samples[1]
    return _with_locals(
        problem, local_map, lambda marginal: fit(marginal, known, share, stream, replicates)
    )


def checked_any(
    problem: Problem, transport: Transport, stream: tuple[int, ...], replicates: int
) -> Run:
    """An empty run of a given map, of either kind, once it has been audited."""
    if not isinstance(transport, MultilevelTransport):
        return checked(problem, transport, stream, replicates)
    of_globals = Transport(**_fields_of(transport))
    return _with_locals(
        problem,
        transport.locals,
        lambda marginal: checked(marginal, of_globals, stream, replicates),
    )


def _obstacle(problem: Problem) -> str | None:
    """What a map of the locals needs, and this problem lacks."""
    model = problem.density.model
    needs = {
        "a log density": model.function is not None,
        "gradients, from JAX code, a model or gradient=": model.differentiable,
        "parameters that are not periodic": not model.periodic,
        "two parameters or more": problem.density.dim > 1,
        "a Method without multilevel=False": problem.method.multilevel is not False,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def _check_can_split(problem: Problem) -> None:
    if obstacle := _obstacle(problem):
        dim = problem.density.dim
        cause = f"a target of {dim:,} coordinates, or any over {MAX_JOINT_DIMENSION},"
        raise ValueError(
            f"{cause if dim > MAX_JOINT_DIMENSION else 'multilevel=True'} needs {obstacle}"
        )


def _may_split(problem: Problem) -> bool:
    """Only a joint map follows an f that may be rare in any direction."""
    density, may_be_rare = problem.density, problem.f is not None and problem.goal.rtol is not None
    is_large = density.dim >= _FEWEST_DIMENSIONS and density.budget.granted >= _FEWEST_EVALUATIONS
    return is_large and not may_be_rare and not _obstacle(problem)


def _local_map(
    problem: Problem, samples: Samples | None, must_split: bool
) -> tuple[LocalMap, Typical] | None:
    """None if a joint map is likely to do better, or if nothing could be tried."""
    density, rng, tolerance = copy.copy(problem.density), problem.rng, problem.goal.tightest
    density.journal = Journal()  # thousands of large gradients are quicker to repeat than to store
    problem.progress.show("Finding the structure")
    known = samples and samples[0][systematic_resample(samples[1], _GIVEN_DRAWS)]
    typical = known is not None and typical_of(density, rng.permutation(known))
    typical = typical or warmed_up(density, known, rng)
    if not problem.density.check_at_mass(typical.states[-1])[1]:
        # Its trace was wrong, so what the chains have learned is of another function.
        if must_split:
            _check_can_split(problem)
        return None if _obstacle(problem) else _local_map(problem, samples, must_split)
    caution = 2.0 if problem.earlier is None else 8.0  # an earlier map met large weights
    trials = Trials(density, typical, tolerance, caution, rng)
    with density.budget.phase(0.7):
        for structure, is_hierarchy in _structures(density, typical, rng):
            for gaussian in gaussian_maps(density, structure, typical, rng):
                trials.offer(gaussian)
                # One Gaussian nearly fits, and a joint map's search for modes goes further.
                if trials.has_close_gaussian and not (must_split or is_hierarchy):
                    return None
        trials.refine()
    if not trials.made:
        return None
    best = trials.best
    is_multimodal = has_other_modes(density, best.map, typical, tolerance, rng)
    if not must_split and (is_multimodal or best.variance > _TOLERABLE_VARIANCE):
        return None
    return replace(best.map, is_multimodal=is_multimodal), typical


def _structures(
    density: Density, typical: Typical, rng: np.random.Generator
) -> Iterator[tuple[Structure, bool]]:
    """By the Hessian's graph; and unless that leaves nothing to gain, with scales as globals.

    With each comes whether the graph is plainly that of a hierarchy.
    """
    graph, dim = dependences(density, typical), density.dim
    degrees, seen, is_hierarchy = np.ones(dim), [[]], False
    if graph is not None:
        shared, degrees = by_degree(graph), graph.sum(axis=1)
        if len(shared) < dim / 2:
            is_hierarchy = bool(degrees.max() > dim / 4)
            yield (structure := split(graph, dim, shared)), is_hierarchy
            if structure.band.ranks.max() < LARGEST_SHAPED_BLOCK and len(shared) <= MOST_SCALES:
                return
            seen.append(shared.tolist())
    candidates = np.argsort(-degrees, kind="stable")[:_MOST_SCALE_CANDIDATES]
    for shared in _constrained(density), scales_among(density, typical, candidates, rng):
        if shared.tolist() not in seen:
            seen.append(shared.tolist())
            yield split(graph, dim, shared), is_hierarchy


def _constrained(density: Density) -> np.ndarray:
    """The coordinates of the smallest parameters that have bounds, as most scales do."""
    groups = sorted(density.model.space.constrained_coordinates, key=len)
    count = np.searchsorted(np.cumsum([len(group) for group in groups]), MOST_SCALES, "right")
    return np.sort(np.concatenate([np.empty(0, int), *groups[:count]]))


def _with_locals(problem: Problem, local_map: LocalMap, fitted: Callable[[Problem], Run]) -> Run:
    """The run of the whole model, from the one that is `fitted` to the marginal of its globals."""
    density = problem.density
    with marginal_of(density, local_map, problem.goal.tightest) as marginal:
        run = fitted(replace(problem, density=marginal, earlier=None))
    transport = MultilevelTransport(**_fields_of(run.transport), locals=local_map)
    probes = problem.insist(lambda: density.evaluate(local_map.centre[None].repeat(4, axis=0)))
    integrand = Integrand.examine(density.target, problem.f, probes)
    reference = problem.insist(lambda: look_at_outputs(density, integrand, transport))
    whole = Run(density, integrand, transport, reference, run.job.stream, run.replicates)
    whole.missed = run.missed
    return whole


def _fields_of(transport: Transport) -> dict[str, Any]:
    return {field.name: getattr(transport, field.name) for field in fields(Transport)}
