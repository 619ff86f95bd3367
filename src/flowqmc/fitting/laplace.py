"""The top of one peak, and a Gaussian that fits it."""

from typing import NamedTuple

import numpy as np

from flowqmc.fitting.climb import Climbers, climb
from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import LogDensity

_STEP = 0.5  # in standard deviations: wide enough to see past rounding and small ripples


class Peak(NamedTuple):
    """A local maximum of the log density, with Laplace's approximation there."""

    gaussian: Triangular
    height: float

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the mass under the peak."""
        dim = len(self.gaussian.centre)
        return self.height + float(self.gaussian.log_volume) + dim * LOG_ROOT_TWO_PI


def summit(density: LogDensity, point: np.ndarray, height: float) -> Peak:
    """Finish a climb by Newton's method, whatever the scales of the coordinates."""
    frame, gain = np.eye(density.dim), np.inf
    for _ in range(6):
        if gain > 100:
            frame = np.diag(_axis_scales(density, point, height))
        curvatures, axes = np.linalg.eigh(_curvature(density, point, height, frame))
        frame = frame @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-3))
        top = climb(density, Climbers(point[None], np.array([height]), frame[None]), 20)
        gain, point, height = top.heights[0] - height, top.points[0], float(top.heights[0])
        if gain < 0.05 and np.all((curvatures > 0.3) & (curvatures < 3)):
            break
    return Peak(Triangular.affine(point, frame), height)


def _axis_scales(density: LogDensity, point: np.ndarray, height: float) -> np.ndarray:
    """Along each axis, the distance over which the log density bends by about one half."""
    scales, pending = np.full(density.dim, 0.3), np.arange(density.dim)
    rounding = 1e-12 * abs(height)
    for _ in range(14):
        offsets = np.diag(scales)[pending]
        sides = density.log_prob(point + np.vstack([offsets, -offsets])).reshape(2, -1)
        # At the edge of the support, the side that is left has to tell.
        mean = np.where(np.isfinite(sides).all(axis=0), sides.mean(axis=0), sides.max(axis=0))
        bend = np.abs(height - mean) / max(1.0, rounding)
        factor = np.sqrt(0.5 / np.maximum(bend, 1e-300)).clip(1e-3, 30)
        scales[pending] *= np.where(np.isfinite(bend), factor, 0.2)
        if not len(pending := pending[(bend < 0.1) | (bend > 2.5)]):
            break
    return np.maximum(scales, 1e-14 * np.abs(point))


def _curvature(
    density: LogDensity, point: np.ndarray, height: float, frame: np.ndarray
) -> np.ndarray:
    """Minus the Hessian in the frame's coordinates; the identity where it cannot be measured."""
    dim, offsets = density.dim, _STEP * frame.T
    if density.differentiable:
        heights, gradients = density.gradient(point + np.vstack([offsets, -offsets]))
        matrix = (gradients[dim:] - gradients[:dim]) @ frame / (2 * _STEP)
        # A wall or a step is invisible to gradients, so the heights have to agree with them.
        bends = (2 * height - heights[:dim] - heights[dim:]) / _STEP**2
        if np.isfinite(matrix).all() and np.allclose(np.diag(matrix), bends, rtol=2, atol=0.1):
            return (matrix + matrix.T) / 2
    first, second = np.triu_indices(dim, 1)
    offsets = np.vstack([offsets, offsets[first] + offsets[second]])
    sides = density.log_prob(point + np.vstack([offsets, -offsets])).reshape(2, -1)
    bends = (2 * height - sides.sum(axis=0)) / _STEP**2
    bends[np.isinf(bends)] = np.nan
    matrix = np.diag(bends[:dim])
    matrix[first, second] = matrix[second, first] = (bends[dim:] - bends[first] - bends[second]) / 2
    return np.where(np.isfinite(matrix), matrix, np.eye(dim))
