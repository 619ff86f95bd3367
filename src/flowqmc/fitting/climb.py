"""Quasi-Newton ascent from many starts at once.

SciPy's optimisers take one point at a time. Here every iteration is a single batch of density
calls, which is what compiled, vectorized and remote densities need.
"""

from typing import NamedTuple

import numpy as np

from flowqmc.targets.density import LogDensity

_DIFFERENCE_STEP = 1e-3
_NEGLIGIBLE_GAIN = 2e-3


class Climbers(NamedTuple):
    """Positions, log densities, and frames F such that F Fᵀ estimates the local covariance."""

    points: np.ndarray
    heights: np.ndarray
    frames: np.ndarray


def climb(density: LogDensity, start: Climbers, iterations: int) -> Climbers:
    """BFGS in product form, so that differences are always taken in whitened directions."""
    points, heights, frames = (np.array(array) for array in start)
    gradients = density.gradient(points)[1] if density.differentiable else np.nan * points
    slopes = _slopes(density, points, heights, frames, gradients)
    reach = np.full(len(points), 3.0)  # the longest whitened step to try
    quiet = np.zeros(len(points), int)
    for _ in range(iterations):
        sizes = np.linalg.norm(slopes, axis=1)
        active = np.flatnonzero((quiet < 2) & (reach > 1e-10) & (sizes > 1e-8) & (sizes < np.inf))
        if not len(active):
            break
        lengths = np.minimum(sizes[active], reach[active])
        steps = slopes[active] * (lengths / sizes[active])[:, None]
        trials = points[active] + np.einsum("kij,kj->ki", frames[active], steps)
        trial_heights, gradients = _probe(density, trials)
        gains, promised = trial_heights - heights[active], lengths * sizes[active]
        good = gains > 1e-4 * promised

        # A failed step shrinks towards the top of the parabola through what we have seen.
        shrink = promised / np.maximum(2 * (promised - gains), promised)
        reach[active] = np.where(good, np.maximum(4 * lengths, 3), lengths * shrink.clip(0.1, 0.5))
        quiet[active] = np.where(promised < _NEGLIGIBLE_GAIN, quiet[active] + 1, 0)
        moved, steps = active[good], steps[good]
        if len(moved):
            points[moved], heights[moved] = trials[good], trial_heights[good]
            new_slopes = _slopes(
                density, points[moved], heights[moved], frames[moved], gradients[good]
            )
            frames[moved], slopes[moved] = _update(frames[moved], steps, slopes[moved], new_slopes)
    return Climbers(points, heights, frames)


def _probe(density: LogDensity, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log densities and gradients in one call; NaN for gradients that JAX cannot give."""
    if density.differentiable:
        return density.gradient(points)
    return density.log_prob(points), np.nan * points


def _slopes(
    density: LogDensity,
    points: np.ndarray,
    heights: np.ndarray,
    frames: np.ndarray,
    gradients: np.ndarray,
) -> np.ndarray:
    """The derivatives along the columns of each frame; by differences where JAX gave none."""
    slopes = np.einsum("kij,ki->kj", frames, gradients)
    if len(lacking := np.flatnonzero(~np.isfinite(slopes).all(axis=1))):
        neighbours = points[lacking, None] + _DIFFERENCE_STEP * frames[lacking].transpose(0, 2, 1)
        values = density.log_prob(neighbours.reshape(-1, density.dim)).reshape(len(lacking), -1)
        differences = (values - heights[lacking, None]) / _DIFFERENCE_STEP
        slopes[lacking] = np.where(np.isfinite(differences), differences, 0.0)
    return slopes


def _update(
    frames: np.ndarray, steps: np.ndarray, before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The frames that account for the curvature along `steps`, and the slopes in them."""
    change = before - after
    square = np.sum(steps * steps, axis=1, keepdims=True)
    curvature = np.sum(steps * change, axis=1, keepdims=True)
    # Where the density is flat or convex along the step, just lengthen that direction.
    flat = curvature < 0.05 * square
    change = np.where(flat, 0.05 * steps, change)
    curvature = np.where(flat, 0.05 * square, curvature)
    correction = steps / np.sqrt(curvature * square) - change / curvature
    frames = frames + np.einsum("kij,kj->ki", frames, steps)[:, :, None] * correction[:, None, :]
    return frames, after + correction * np.sum(steps * after, axis=1, keepdims=True)
