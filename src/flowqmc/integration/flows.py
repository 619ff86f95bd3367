"""The ladder's top rung: a flow in each chart that can use one."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from flowqmc.fields.descent import Callback
from flowqmc.integration import flow_fit
from flowqmc.integration.flow_plan import (
    SCORE_POINTS,
    TUNING_BATCH,
    tuning_steps,
    uses_gradients,
    worthy_charts,
)
from flowqmc.integration.method import Method
from flowqmc.integration.pieces import ExactPiece, Piece, SurrogatePiece
from flowqmc.maps.draws import Draws
from flowqmc.maps.latent_flow import LatentFlow
from flowqmc.maps.transport import Transport
from flowqmc.progress import Progress
from flowqmc.targets.density import Density


def with_flows(
    density: Density,
    transport: Transport,
    draws: Draws,
    method: Method,
    rng: np.random.Generator,
    progress: Progress,
) -> Transport:
    """`transport` with flows that are fitted to `draws` of the density, and tuned on it."""
    charts = list(transport.charts)
    shares = transport.mixture.log_responsibilities(draws.points)
    for index in worthy_charts(transport.mixture, method):
        seed = int(rng.integers(2**31))
        piece = draws.times(shares[index])
        inputs = transport, index, piece.points, piece.log_density, piece.log_weights, seed
        fit = partial(_chart_flow, density, transport, index, piece, method, seed, progress)
        flow = density.journal.recall("flow", inputs, density.budget, fit)
        charts[index] = replace(charts[index], flow=flow)
    return replace(transport, charts=tuple(charts))


def _chart_flow(
    density: Density,
    transport: Transport,
    index: int,
    piece: Draws,
    method: Method,
    seed: int,
    progress: Progress,
) -> LatentFlow:
    mixture, budget = transport.mixture, density.budget
    with np.errstate(all="ignore"):
        z, log_jacobian = mixture.components[index].inverse(piece.points)
    near = np.abs(z).max(axis=1) < 30
    latent = Draws(
        z[near], (piece.log_density + log_jacobian - piece.log_mass)[near], piece.log_weights[near]
    )
    exact = uses_gradients(density, method)

    def watch(phase: str, steps: int | None, evaluations_per_step: int = 0) -> Callback:
        start = budget.evaluations

        def callback(done: int, loss: float) -> None:
            budget.evaluations = start + done * evaluations_per_step
            progress.show(f"{phase} chart {index + 1} of {len(mixture)}", done, steps)
            budget.require(100 * evaluations_per_step if done != steps else 0)

        return callback

    @cache
    def target() -> Piece:
        if not exact:
            return SurrogatePiece.fit(latent, seed, watch("Modelling", None))
        log_offset = np.asarray(mixture.log_masses[index] - piece.log_mass)
        others = mixture if len(mixture) > 1 else None
        model = density.model
        return ExactPiece(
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
