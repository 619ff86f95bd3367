"""The ladder's top rung: a flow in each chart that can use one."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from flowqmc.fields.descent import Callback
from flowqmc.integration import flow_fit
from flowqmc.integration.method import Method
from flowqmc.integration.pieces import ExactPiece, Piece, SurrogatePiece
from flowqmc.progress import Progress
from flowqmc.targets.density import Density, is_costly
from flowqmc.transport.draws import Draws
from flowqmc.transport.latent_flow import LatentFlow
from flowqmc.transport.mixture import Mixture
from flowqmc.transport.transport import Transport

_COMPILING_SECONDS = 4.0
_SECONDS_PER_STEP = 1e-3
_GRADIENT_FACTOR = 3
_SMALLEST_MASS = 0.01


def flow_seconds(density: Density, mixture: Mixture, method: Method) -> float:
    """The modelled cost of `with_flows`."""
    per_step = _SECONDS_PER_STEP * (1 + min(mixture.dim, 12) ** 2 / 100)
    if _uses_gradients(density, method):
        per_step += _GRADIENT_FACTOR * flow_fit.TUNING_BATCH * density.seconds
    charts = len(_worthy_charts(mixture, method))
    return _COMPILING_SECONDS + charts * per_step * (
        method.training_steps / 2 + method.tuning_steps
    )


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
    for index in _worthy_charts(transport.mixture, method):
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
    exact = _uses_gradients(density, method)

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
        budget.evaluations += flow_fit.SCORE_POINTS
    flow = flow_fit.matched_flow(
        latent, target, method, seed, watch("Training", method.training_steps)
    )
    if not method.tuning_steps:
        return flow
    callback = watch("Tuning", method.tuning_steps, flow_fit.TUNING_BATCH * exact)
    return flow_fit.tuned_flow(flow, target(), method.tuning_steps, seed, callback)


def _uses_gradients(density: Density, method: Method) -> bool:
    needed = method.tuning_steps * flow_fit.TUNING_BATCH + flow_fit.SCORE_POINTS
    affordable = not is_costly(density) and density.budget.evaluations_left > 2 * needed
    return affordable and density.differentiable


def _worthy_charts(mixture: Mixture, method: Method) -> list[int]:
    masses = np.exp(mixture.log_masses)
    return np.flatnonzero(masses > (1e-6 if method.flow else _SMALLEST_MASS)).tolist()
