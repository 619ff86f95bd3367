"""Quasi-Newton ascent from many starts at once.

SciPy's optimisers take one point at a time. Here every iteration is a single batch of density
calls, which is what compiled, vectorized and remote densities need.
"""

from typing import NamedTuple

import numpy as np

from flowqmc.maps.transport import RUNAWAY
from flowqmc.targets.density import LogDensity

_DIFFERENCE_STEP = 1e-3
_NEGLIGIBLE_GAIN = 2e-3


class Ascents(NamedTuple):
    """Positions, log densities, and factors F such that F Fᵀ estimates the local covariance."""

    points: np.ndarray
    heights: np.ndarray
    factors: np.ndarray
    converged: np.ndarray


def ascend(
    density: LogDensity,
    points: np.ndarray,
    heights: np.ndarray,
    factors: np.ndarray,
    iterations: int,
) -> Ascents:
    """BFGS in product form, so that differences are always taken in whitened directions."""
    points, heights, factors = np.array(points), np.array(heights), np.array(factors)
    gradients = density.gradient(points)[1] if density.differentiable else np.nan * points
    slopes = _slopes(density, points, heights, factors, gradients)
    reach = np.full(len(points), 3.0)  # the longest whitened step to try
    quiet = np.zeros(len(points), int)
    for _ in range(iterations):
        sizes = np.linalg.norm(slopes, axis=1)
        quiet[sizes < 1e-8] = 2
        if not len(active := np.flatnonzero((quiet < 2) & (reach > 1e-10) & (sizes < np.inf))):
            break
        lengths = np.minimum(sizes[active], reach[active])
        steps = slopes[active] * (lengths / sizes[active])[:, None]
        trials = points[active] + np.einsum("kij,kj->ki", factors[active], steps)
        trial_heights, gradients = _probe(density, trials)
        gains, promised = trial_heights - heights[active], lengths * sizes[active]
        good = (gains > 1e-4 * promised) & (np.abs(trials).max(axis=1) < RUNAWAY)

        # A failed step shrinks towards the top of the parabola through what we have seen.
        shrink = promised / np.maximum(2 * (promised - gains), promised)
        reach[active] = np.where(good, np.maximum(4 * lengths, 3), lengths * shrink.clip(0.1, 0.5))
        quiet[active] = np.where(promised < _NEGLIGIBLE_GAIN, quiet[active] + 1, 0)
        moved, steps = active[good], steps[good]
        if len(moved):
            points[moved], heights[moved] = trials[good], trial_heights[good]
            after = _slopes(density, points[moved], heights[moved], factors[moved], gradients[good])
            factors[moved], slopes[moved] = _update(factors[moved], steps, slopes[moved], after)
    return Ascents(points, heights, factors, (quiet >= 2) & (np.linalg.norm(slopes, axis=1) < 0.3))


def axis_factors(density: LogDensity, points: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Diagonal factors to start from: the distances over which the log density bends by a half."""
    scales, axes = np.full(points.shape, 0.3), np.eye(density.dim)
    rows, columns = np.nonzero(scales)
    for _ in range(14):
        centres, offsets = points[rows], scales[rows, columns, None] * axes[columns]
        sides = density.log_prob(np.vstack([centres + offsets, centres - offsets])).reshape(2, -1)
        # At the edge of the support, the side that is left has to tell.
        mean = np.where(np.isfinite(sides).all(axis=0), sides.mean(axis=0), sides.max(axis=0))
        bend = np.abs(heights[rows] - mean) / np.maximum(1.0, 1e-12 * np.abs(heights[rows]))
        factor = np.sqrt(0.5 / np.maximum(bend, 1e-300)).clip(1e-3, 30)
        scales[rows, columns] *= np.where(np.isfinite(bend), factor, 0.2)
        pending = (bend < 0.05) | (bend > 5)
        if not pending.any():
            break
        rows, columns = rows[pending], columns[pending]
    return np.maximum(scales, 1e-14 * np.abs(points))[:, :, None] * axes


def _probe(density: LogDensity, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log densities and gradients in one call; NaN for gradients that the density lacks."""
    if density.differentiable:
        return density.gradient(points)
    return density.log_prob(points), np.nan * points


def _slopes(
    density: LogDensity,
    points: np.ndarray,
    heights: np.ndarray,
    factors: np.ndarray,
    gradients: np.ndarray,
) -> np.ndarray:
    """The derivatives along the columns of each factor; by differences if there is no gradient."""
    slopes = np.einsum("kij,ki->kj", factors, gradients)
    if len(lacking := np.flatnonzero(~np.isfinite(slopes).all(axis=1))):
        neighbours = points[lacking, None] + _DIFFERENCE_STEP * factors[lacking].transpose(0, 2, 1)
        values = density.log_prob(neighbours.reshape(-1, density.dim)).reshape(len(lacking), -1)
        differences = (values - heights[lacking, None]) / _DIFFERENCE_STEP
        slopes[lacking] = np.where(np.isfinite(differences), differences, 0.0)
    return slopes


def _update(
    factors: np.ndarray, steps: np.ndarray, before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The factors that account for the curvature along `steps`, and the slopes in them."""
    change = before - after
    square = np.sum(steps * steps, axis=1, keepdims=True)
    curvature = np.sum(steps * change, axis=1, keepdims=True)
    # Where the density is flat or convex along the step, just lengthen that direction.
    flat = curvature < 0.05 * square
    change = np.where(flat, 0.05 * steps, change)
    curvature = np.where(flat, 0.05 * square, curvature)
    correction = steps / np.sqrt(curvature * square) - change / curvature
    factors = factors + np.einsum("kij,kj->ki", factors, steps)[:, :, None] * correction[:, None, :]
    return factors, after + correction * np.sum(steps * after, axis=1, keepdims=True)
