"""Fitting a flow to samples, with or without a context."""

from dataclasses import replace
from typing import Any, overload

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowqmc.checks import check_count
from flowqmc.density.conditional import ConditionalFlow, ContextNetwork
from flowqmc.density.coordinates import Coordinates
from flowqmc.density.flow import Flow
from flowqmc.density.gaussian_fit import embedded_size, fit_gaussian
from flowqmc.density.inputs import Dataset, read_dataset
from flowqmc.density.likelihood import likelihood_loss
from flowqmc.density.method import DensityMethod, Plan
from flowqmc.density.novelty import NoveltyCheck
from flowqmc.density.regression import ENOUGH_ROWS, Regression
from flowqmc.density.solver import Solver, fewest_steps
from flowqmc.density.subsets import some_rows
from flowqmc.density.trainer import Trainer
from flowqmc.fields.descent import History, Model
from flowqmc.fields.gated import Encoder, GatedNetwork
from flowqmc.fields.paths import as_path
from flowqmc.fields.training import FlowMatchingLoss
from flowqmc.progress import Progress
from flowqmc.weights import effective_size, systematic_resample

_DRAWS_PER_CONTEXT = 2
_PROBED_CONTEXTS = 8
_FEWEST_CALIBRATING_ROWS, _CALIBRATING_SHARE = 256, 0.025
_NOVELTY_ROWS = 3072
_TYPICAL_ROWS = 2**14


@overload
def fit_density(
    samples: ArrayLike,
    *,
    context: None = None,
    weights: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
    method: DensityMethod | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Flow: ...
@overload
def fit_density(
    samples: ArrayLike,
    *,
    context: ArrayLike,
    weights: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
    embedding: Any = None,
    method: DensityMethod | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> ConditionalFlow: ...
def fit_density(
    samples: ArrayLike,
    *,
    context: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
    embedding: Any = None,
    method: DensityMethod | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Flow | ConditionalFlow:
    """Learn the distribution of `samples`, or with a `context` their conditional distribution.

    Rows that are not finite are dropped with a warning, and a constant column is held fixed.

    Args:
        samples: an array (n, dim). Without a context, (chains, n, dim) is accepted too.
        context: what each sample is conditioned on, an array (n, ...).
        weights: a non-negative weight for each sample.
        bounds: a (lower, upper) pair for each coordinate. Draws never leave them.
        embedding: an Equinox module that maps one context to a vector. It is trained with the
            flow, and sees the context standardised by one centre and scale for all its elements.
        method: expert choices, each automatic by default.
        progress: show a progress bar; by default, only on a terminal.
    """
    method = DensityMethod() if method is None else method
    if not isinstance(method, DensityMethod):
        raise TypeError(f"method must be a DensityMethod, got {method!r}")
    if embedding is not None and context is None:
        raise ValueError("an embedding compresses the context, so it needs context=")
    seed = check_count("seed", seed, 0)
    data = read_dataset(samples, context, weights, bounds)
    if data.weights is None:
        rows, typical = len(data.x), some_rows(data.x, _TYPICAL_ROWS)
    else:
        rows = effective_size(data.weights)
        typical = data.x[systematic_resample(data.weights, min(len(data.x), _TYPICAL_ROWS))]
    coordinates = Coordinates.fit(data.box, typical)
    plan = Plan.of(method, rows, data.box.dim)
    with jax.enable_x64(False), Progress(progress) as bar:
        trainer = Trainer.split(
            data.x, data.weights, plan.validation_share, plan.batch_size, seed, bar
        )
        if data.context is None:
            return _fit_flow(data, coordinates, method, plan, trainer)
        return _fit_conditional(data, coordinates, embedding, method, plan, trainer)


def _fit_flow(
    data: Dataset, coordinates: Coordinates, method: DensityMethod, plan: Plan, trainer: Trainer
) -> Flow:
    rng, kept = np.random.default_rng([trainer.seed, 2]), some_rows(trainer.kept, ENOUGH_ROWS)
    y = coordinates.from_user(data.x[kept])
    whitening = Regression.fit(y[:, :0], y, trainer.weights_of(kept), method.decorrelate)
    coordinates = coordinates.refined(whitening.intercept, whitening.factor)
    y = coordinates.from_user(data.x)

    field = _field(method, plan, data.box.dim, False, rng)
    field, history = _train(field, y, None, method, plan, trainer)
    return Flow(_solver(field, [None], data.box.dim, method, rng), coordinates, 1.0, history)


def _fit_conditional(
    data: Dataset,
    coordinates: Coordinates,
    embedding: Any,
    method: DensityMethod,
    plan: Plan,
    trainer: Trainer,
) -> ConditionalFlow:
    assert data.context is not None
    rng = np.random.default_rng([trainer.seed, 2])
    y = coordinates.from_user(data.x)
    fit = fit_gaussian(y, data.context, embedding, method, plan, trainer)
    gaussian, inputs, trainer = fit.gaussian, fit.inputs, fit.trainer
    y, summaries = gaussian.standardise(inputs, fit.y)
    if len(y) > len(data.x):  # emulated rows allow less decay, but earn no more time
        plan = replace(plan, weight_decays=Plan.of(method, len(y), data.box.dim).weight_decays)

    # The flow carries on training its own copy of the embedding, as the Gaussian left it.
    embedding, encoder = gaussian.network.embedding, None
    if method.network is None:
        size = embedded_size(embedding, inputs) + summaries.shape[1]
        encoder = Encoder(size, plan.width, plan.blocks - 2 if plan.blocks > 2 else 1, rng)
    field = _field(method, plan, data.box.dim, True, rng)
    joint = _ConditionedField(ContextNetwork(embedding, encoder), field)
    joint, history = _train(joint, y, (inputs, summaries), method, plan, trainer)

    some = rng.permutation(len(data.x))[:_NOVELTY_ROWS]
    novelty = NoveltyCheck.fit(inputs[some], gaussian.embedded(inputs[some]))
    # A larger fit is held to a finer standard: more rows reveal a smaller overconfidence.
    count = max(_FEWEST_CALIBRATING_ROWS, int(_CALIBRATING_SHARE * len(data.x)))
    rows = np.concatenate([trainer.held, some])[:count]
    contexts = joint.network.features(inputs[rows], summaries[rows])
    solver = _solver(joint.field, [*contexts[:_PROBED_CONTEXTS]], data.box.dim, method, rng)
    held = rows[: len(trainer.held)]
    scale = _noise_scale(solver, y[held], contexts, trainer.weights_of(held))
    template = Flow(solver, coordinates, scale, history)
    return ConditionalFlow(template, gaussian, joint.network, novelty, data.dropped)


def _solver(
    field: Any, contexts: list[Any], dim: int, method: DensityMethod, rng: np.random.Generator
) -> Solver:
    steps = method.ode_steps or fewest_steps(field, method.stepper, contexts, dim, rng)
    return Solver(field, steps, method.stepper)


def _noise_scale(
    solver: Solver, y: np.ndarray, contexts: np.ndarray, weights: np.ndarray | None
) -> float:
    """The widening that held-out rows clearly ask for. A fit to few rows is too sure of itself."""
    if len(y) < 2:
        return 1.0
    z = solver.backward_under(contexts[: len(y)], y)
    squares = np.mean(np.clip(z, -3, 3) ** 2, axis=1)
    count = len(y) if weights is None else effective_size(weights)
    lowest = np.average(squares, weights=weights) - 2 * squares.std() / np.sqrt(count)
    return float(np.sqrt(max(lowest, 1.0)))


class _ConditionedField(eqx.Module):
    network: ContextNetwork
    field: Any

    def __call__(self, t: Array, x: Array, context: tuple[Array, Array]) -> Array:
        return self.field(t, x, self.network(*context))


def _field(
    method: DensityMethod, plan: Plan, dim: int, conditional: bool, rng: np.random.Generator
) -> Any:
    if method.network is not None:
        return method.network
    return GatedNetwork(dim, plan.width, plan.blocks, conditional, rng)


def _train(
    field: Model, y: np.ndarray, context: Any, method: DensityMethod, plan: Plan, trainer: Trainer
) -> tuple[Model, History]:
    _check_field(field, y, context)
    draws = 1 if context is None else _DRAWS_PER_CONTEXT
    matching = FlowMatchingLoss(as_path(method.path), method.time_power, draws=draws)
    return trainer.train(
        "Training the flow",
        field,
        matching if method.objective == "flow_matching" else likelihood_loss,
        y,
        context,
        steps=plan.steps,
        learning_rate=plan.learning_rate,
        weight_decays=plan.weight_decays,
        clip=True,
    )


def _check_field(field: Any, y: np.ndarray, context: Any) -> None:
    point, context = jax.tree.map(lambda a: a[0].astype(np.float32), (y, context))
    expected = f"network(t, x, context) must map x of shape {point.shape} to the same shape"
    try:
        velocity = eqx.filter_eval_shape(field, np.zeros((), np.float32), point, context)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}: {error}") from error
    if velocity.shape != point.shape:
        raise ValueError(f"{expected}, but returned {velocity.shape}")
