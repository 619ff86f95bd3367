"""From any model to a run. If it has locals, the usual loop runs on the marginal of its globals."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.fitting.loop import fit
from flowqmc.fitting.multilevel.marginal import marginal_of
from flowqmc.fitting.multilevel.planning import planned
from flowqmc.fitting.problem import Problem, Samples
from flowqmc.fitting.report import checked
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.maps.transport import MultilevelTransport, Transport
from flowqmc.targets.outputs import Integrand


def fit_any(
    problem: Problem,
    samples: Samples | None,
    share: float,
    stream: tuple[int, ...],
    replicates: int,
) -> Run:
    """An empty run of a map with locals, if the model has such; and otherwise of a joint map."""
    if (plan := planned(problem, samples, share / 2)) is None:
        if problem.earlier is not None and problem.earlier.dim != problem.density.dim:
            problem = replace(problem, earlier=None)
        return fit(problem, samples, share, stream, replicates)
    count = len(plan.typical.points)
    points, weights = samples or (plan.typical.points, np.full(count, 1 / count))
    known = points[:, plan.local_map.shared], weights
    return _with_locals(
        problem, plan.local_map, lambda marginal: fit(marginal, known, share, stream, replicates)
    )


def checked_any(
    problem: Problem, transport: Transport, stream: tuple[int, ...], replicates: int
) -> Run:
    """An empty run of a given map, of either kind, once it has been audited."""
    if not isinstance(transport, MultilevelTransport):
        return checked(problem, transport, stream, replicates)
    if not problem.density.differentiable:
        raise ValueError("this transport has locals, so its target needs gradients")
    shared = Transport(**_fields_of(transport))
    return _with_locals(
        problem, transport.locals, lambda marginal: checked(marginal, shared, stream, replicates)
    )


def _with_locals(problem: Problem, local_map: LocalMap, fitted: Callable[[Problem], Run]) -> Run:
    """The run of the whole model, from the one that is `fitted` to the marginal of its globals."""
    density = problem.density
    with marginal_of(density, local_map, problem.goal.tightest) as marginal:
        run = fitted(replace(problem, density=marginal, earlier=None))
    transport = MultilevelTransport(**_fields_of(run.transport), locals=local_map)
    probes = problem.insist(lambda: density.evaluate(_probes(local_map)))
    integrand = Integrand.examine(density.target, problem.f, probes)
    reference = problem.insist(lambda: look_at_outputs(density, integrand, transport))
    whole = Run(density, integrand, transport, reference, run.job.stream, run.replicates)
    whole.missed = run.missed
    return whole


def _probes(local_map: LocalMap) -> np.ndarray:
    """A few different points near the mode, at which f is compared with its trace."""
    scales = np.empty(len(local_map.centre))
    scales[local_map.local], scales[local_map.shared] = local_map.scales, local_map.spreads / 8
    return local_map.centre + scales * np.random.default_rng(0).normal(0, 0.5, (16, len(scales)))


def _fields_of(transport: Transport) -> dict[str, Any]:
    return {field.name: getattr(transport, field.name) for field in fields(Transport)}
