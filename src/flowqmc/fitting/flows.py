"""A flow in each mixture component that can use one."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from flowqmc.fields.descent import Callback
from flowqmc.fitting import flow_fit
from flowqmc.fitting.flow_plan import (
    SCORE_POINTS,
    TUNING_BATCH,
    tuning_steps,
    uses_gradients,
    worthy_components,
)
from flowqmc.fitting.flow_targets import ExactPart, Part, SurrogatePart
from flowqmc.fitting.method import Method
from flowqmc.fitting.mixture_fit import parts_of
from flowqmc.fitting.problem import Problem
from flowqmc.maps.draws import Draws
from flowqmc.maps.flattened import Flattened
from flowqmc.maps.latent_flow import LatentFlow
from flowqmc.maps.transport import Transport
from flowqmc.progress import Progress
from flowqmc.targets.density import Density


def with_flows(problem: Problem, transport: Transport, draws: Draws, method: Method) -> Transport:
    """`transport` with flows that are fitted to `draws` of the density, and tuned on it."""
    density, strata = problem.density, list(transport.strata)
    parts = parts_of(transport.mixture, draws)
    for index in worthy_components(transport.mixture, method):
        seed, part = int(problem.rng.integers(2**31)), parts[index]
        inputs = transport, index, part.points, part.log_density, part.log_weights, seed
        fit = partial(
            _component_flow, density, transport, index, part, method, seed, problem.progress
        )
        flow = density.journal.recall("flow", inputs, density.budget, fit)
        strata[index] = replace(strata[index], flow=flow)
    return replace(transport, strata=tuple(strata))


def _component_flow(
    density: Density,
    transport: Transport,
    index: int,
    part: Draws,
    method: Method,
    seed: int,
    progress: Progress,
) -> LatentFlow:
    mixture, budget = transport.mixture, density.budget
    with np.errstate(all="ignore"):
        z, log_jacobian = mixture.components[index].inverse(part.points)
    near = np.abs(z).max(axis=1) < 30
    latent = Draws(
        z[near], (part.log_density + log_jacobian - part.log_mass)[near], part.log_weights[near]
    )
    is_traceable = not any(isinstance(component, Flattened) for component in mixture.components)
    exact = is_traceable and uses_gradients(density, method)

    def watch(phase: str, steps: int | None, evaluations_per_step: int = 0) -> Callback:
        start = budget.evaluations

        def callback(done: int, loss: float) -> None:
            budget.evaluations = start + done * evaluations_per_step
            progress.show(f"{phase} component {index + 1} of {len(mixture)}", done, steps)
            budget.require(100 * evaluations_per_step if done != steps else 0)

        return callback

    @cache
    def target() -> Part:
        if not exact:
            return SurrogatePart.fit(latent, seed, watch("Modelling", None))
        log_offset = np.asarray(mixture.log_masses[index] - part.log_mass)
        others = mixture if len(mixture) > 1 else None
        model = density.model
        return ExactPart(
            model, model.constants, density.cuts, mixture.components[index], others, log_offset
        )

    if exact and method.subspace and transport.dim > flow_fit.ALWAYS_DENSE:
        budget.evaluations += SCORE_POINTS
    flow = flow_fit.matched_flow(
        latent, target, method, seed, watch("Training", method.training_steps)
    )
    if not method.tuning_steps:
        return flow
    steps = tuning_steps(density, method)
    callback = watch("Tuning", steps, TUNING_BATCH * exact)
    return flow_fit.tuned_flow(flow, target(), steps, seed, callback)
