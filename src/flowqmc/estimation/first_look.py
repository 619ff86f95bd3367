"""A first look at the outputs: their centres and units, and which of them have steps."""

from collections.abc import Iterator

import numpy as np

from flowqmc.estimation.locals import completed
from flowqmc.estimation.tasks import Reference, finite_outputs
from flowqmc.maps.transport import Mapped, Transport
from flowqmc.points import cube_points
from flowqmc.targets.density import Density, is_costly
from flowqmc.targets.model import Evaluation
from flowqmc.targets.outputs import Integrand
from flowqmc.weights import from_logs

_FAR_WIDENING = 3.0


def look_at_outputs(density: Density, integrand: Integrand, transport: Transport) -> Reference:
    """The reference for sums of `integrand`, from a few points of each stratum."""
    size = integrand.layout.size
    outputs, log_weights, values = [], [], []
    for mapped, evaluation in _glances(density, transport, size):
        # Far out, bounds and underflow make ties that are no steps.
        rows = np.flatnonzero((evaluation.log_density > -np.inf) & (mapped.core_weights > 1e-2))
        rows = rows[rows % transport.copies == 0]  # mirror images may tie too
        if len(rows):
            outputs.append(finite_outputs(integrand, evaluation, mapped, rows)[0])
            log_weights.append(mapped.log_weights(evaluation.log_density)[rows])
            values.append(evaluation.user_log_density[rows])
    if not outputs:
        return Reference(np.zeros(size), np.ones(size), np.ones(size, bool), True)
    table, own = np.vstack(outputs), np.concatenate(values)
    weights = from_logs(np.concatenate(log_weights))
    centre = _medians(table, weights) if integrand.log_volume is None else np.zeros(size)
    units = weights @ np.abs(table - centre)
    if np.any((units == 0) & ~integrand.fixed):
        units = np.where(units > 0, units, _far_deviations(density, integrand, transport, centre))
    return Reference(
        centre=centre,
        units=np.where(units > 0, units, np.where(centre == 0, 1.0, np.abs(centre))),
        stepped=_has_ties(table),
        stepped_density=bool(_has_ties(own) and np.ptp(own)),
        exact=integrand.fixed,
        varies=units > 0,
    )


def _glances(
    density: Density, transport: Transport, outputs: int
) -> Iterator[tuple[Mapped, Evaluation]]:
    n = 16 if outputs > 100_000 else 64 if is_costly(density) or outputs > 1000 else 512
    n = min(n, 64) if transport.copies > 1 else n
    for index, stratum in enumerate(transport.strata):
        if count := n >> stratum.depth:
            cube = cube_points("random", transport.dim, 0, count, [(index,)])[0]
            mapped, gradients = completed(
                density.model, transport, transport.push(index, cube), range(count), [(index,)]
            )
            density.budget.evaluations += gradients
            yield mapped, density.evaluate(mapped.points)


def _far_deviations(
    density: Density, integrand: Integrand, transport: Transport, centre: np.ndarray
) -> np.ndarray:
    """How far each output strays from `centre` in the far tails, where a rare event shows."""
    wide = transport.with_bases(
        [stratum.base.widened(_FAR_WIDENING) for stratum in transport.strata]
    )
    largest = np.zeros_like(centre)
    with density.budget.phase(0.25):
        for _, evaluation in _glances(density, wide, len(centre)):
            # What lies beyond any float64 probability cannot matter.
            rows = np.flatnonzero(evaluation.log_density > evaluation.log_density.max() - 700)
            if len(rows):
                deviations = np.abs(integrand(evaluation, rows).outputs - centre)
                largest = np.maximum(largest, np.nan_to_num(deviations, posinf=0).max(axis=0))
    return np.where(largest > 1e-9 * np.abs(centre), largest, 0.0)


def _medians(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted medians of the columns; NumPy's own would loop over them in Python."""
    order, columns = np.argsort(table, axis=0), np.arange(table.shape[1])
    middle = np.argmax(weights[order].cumsum(axis=0) >= 0.5, axis=0)
    return table[order[middle, columns], columns]


def _has_ties(values: np.ndarray) -> np.ndarray:
    """Whether many of the values repeat; rounding to float32 makes only a few do so."""
    if len(values) < 2:
        return np.ones(values.shape[1:], bool)
    return (np.diff(np.sort(values, axis=0), axis=0) == 0).mean(axis=0) > 0.03
