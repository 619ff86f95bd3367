"""From a large model to a run: structure, a map for the locals, and the usual loop on the rest."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import numpy as np

from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.fitting.loop import fit
from flowqmc.fitting.multilevel.choice import Trial, Trials
from flowqmc.fitting.multilevel.marginal import marginal_of
from flowqmc.fitting.multilevel.restarts import has_other_modes
from flowqmc.fitting.multilevel.structure import (
    Structure,
    by_degree,
    dependences,
    scales_among,
    split,
)
from flowqmc.fitting.multilevel.warm_up import CHAINS, Typical, typical_of, warmed_up
from flowqmc.fitting.problem import Problem, Samples
from flowqmc.fitting.report import checked
from flowqmc.fitting.search import Effort
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.maps.transport import MultilevelTransport, Transport
from flowqmc.storage.journal import Journal
from flowqmc.targets.density import Density
from flowqmc.targets.outputs import Integrand
from flowqmc.targets.target import MAX_JOINT_DIMENSION
from flowqmc.weights import systematic_resample

_FEWEST_DIMENSIONS = 31
_TOLERABLE_VARIANCE = 2.0
_MOST_SCALE_CANDIDATES = 512
_GIVEN_DRAWS = 32 * CHAINS
_SEARCH_SECONDS = 20.0


def fit_any(
    problem: Problem,
    samples: Samples | None,
    share: float,
    stream: tuple[int, ...],
    replicates: int,
) -> Run:
    """An empty run of a map with locals, if the model has such; and otherwise of a joint map."""
    density = problem.density
    must_split, found = density.dim > MAX_JOINT_DIMENSION, None
    if must_split or (density.dim >= _FEWEST_DIMENSIONS and _can_split(problem)):
        with density.budget.phase(share / 2):
            found = _local_map(problem, samples, must_split)
    if found is None:
        return fit(problem, samples, share, stream, replicates)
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
        problem, transport.locals, lambda marginal: checked(marginal, of_globals, stream, replicates)
    )


def _can_split(problem: Problem) -> bool:
    model = problem.density.model
    return model.function is not None and model.differentiable and not model.periodic


def _local_map(
    problem: Problem, samples: Samples | None, must_split: bool
) -> tuple[LocalMap, Typical] | None:
    """None if a joint map is likely to do better."""
    density, rng, tolerance = copy.copy(problem.density), problem.rng, problem.goal.tightest
    density.journal = Journal()  # thousands of large gradients are quicker to repeat than to store
    problem.progress.show("Finding the structure")
    known = samples and samples[0][systematic_resample(samples[1], _GIVEN_DRAWS)]
    typical = known is not None and typical_of(density, rng.permutation(known))
    typical = typical or warmed_up(density, known, rng)
    caution = 2.0 if problem.earlier is None else 8.0  # an earlier map met large weights
    trials, best = Trials(density, typical, tolerance, caution, rng), None
    for structure in _structures(density, typical, rng):
        trial = trials.best(structure, math.inf if best is None else best.work)
        best = min(filter(None, (best, trial)), key=lambda trial: trial.work)
    assert isinstance(best, Trial)
    is_multimodal = has_other_modes(density, best.map, typical, tolerance, rng)
    if not must_split and (is_multimodal or best.variance > _TOLERABLE_VARIANCE):
        return None
    return replace(best.map, is_multimodal=is_multimodal), typical


def _structures(density: Density, typical: Typical, rng: np.random.Generator) -> Iterator[Structure]:
    graph, dim = dependences(density, typical), density.dim
    degrees, shared = np.ones(dim), None
    if graph is not None:
        yield (structure := split(graph, dim, shared := by_degree(graph)))
        if structure.band.mask.shape[1] == 1 and len(shared) <= 8:
            return
        degrees = graph.sum(axis=1)
    candidates = np.argsort(-degrees, kind="stable")[:_MOST_SCALE_CANDIDATES]
    if not np.array_equal(scales := scales_among(density, typical, candidates, rng), shared):
        yield split(graph, dim, scales)


def _with_locals(problem: Problem, local_map: LocalMap, fitted: Callable[[Problem], Run]) -> Run:
    """The run of the whole model, from the one that is `fitted` to the marginal of its globals."""
    density = problem.density
    with marginal_of(density, local_map) as marginal:
        search = problem.search
        if search == "normal":
            effort = Effort.of(search, marginal)
            search = int(np.clip(_SEARCH_SECONDS / marginal.seconds, effort.least, effort.usual))
        run = fitted(replace(problem, density=marginal, search=search, earlier=None))
    transport = MultilevelTransport(**_fields_of(run.transport), locals=local_map)
    probes = problem.insist(lambda: density.evaluate(local_map.centre[None].repeat(4, axis=0)))
    integrand = Integrand.examine(density.target, problem.f, probes)
    reference = problem.insist(lambda: look_at_outputs(density, integrand, transport))
    whole = Run(density, integrand, transport, reference, run.job.stream, run.replicates)
    whole.missed = run.missed
    return whole


def _fields_of(transport: Transport) -> dict:
    return {field.name: getattr(transport, field.name) for field in fields(Transport)}
