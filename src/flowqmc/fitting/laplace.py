"""One mode, and the Gaussian that fits the density there."""

from typing import NamedTuple

import numpy as np

from flowqmc.fitting.ascent import ascend, axis_factors
from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import LogDensity

_STEP = 0.5  # in standard deviations: wide enough to see past rounding and small ripples


class Peak(NamedTuple):
    """A local maximum of the log density, with Laplace's approximation there.

    Attributes:
        is_regular: its curvature is well defined. On a ridge or in a funnel, every ascent ends at
            another such point, and the Gaussian is a poor guide.
        on_wall: the density is zero close by.
    """

    gaussian: Triangular
    height: float
    is_regular: bool = True
    on_wall: bool = False

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the mass under the peak."""
        dim = len(self.gaussian.centre)
        return self.height + float(self.gaussian.log_volume) + dim * LOG_ROOT_TWO_PI


def laplace(density: LogDensity, point: np.ndarray, height: float) -> Peak:
    """Finish an ascent by Newton's method, whatever the scales of the coordinates."""
    points, heights = point[None], np.array([height])
    factor, gain, on_wall = np.eye(density.dim), np.inf, False
    # On a flat top, whole steps make each width swing between too wide and too narrow.
    for power in (0.5,) * 5 + (0.25,):
        if gain > 100:
            factor = axis_factors(density, points, heights)[0]
        matrix = _curvature(density, points[0], heights[0], factor)
        on_wall = not np.isfinite(matrix).all()
        curvatures, axes = np.linalg.eigh(np.where(np.isfinite(matrix), matrix, np.eye(len(point))))
        factor = factor @ axes / np.maximum(np.abs(curvatures), 1e-3) ** power
        top = ascend(density, points, heights, factor[None], 20)
        gain, points, heights = top.heights[0] - heights[0], top.points, top.heights
        if gain < 0.05 and (on_wall or np.all((curvatures > 0.3) & (curvatures < 3))):
            break
    gaussian = Triangular.affine(points[0], factor)
    peak = Peak(gaussian, float(heights[0]), False, on_wall)
    is_regular = not on_wall and is_resolved(gaussian) and _is_isolated(density, peak, factor)
    return peak._replace(is_regular=is_regular)


def _is_isolated(density: LogDensity, peak: Peak, factor: np.ndarray) -> bool:
    """Whether the density has fallen, but not vanished, two widths out, and leads back from there.

    It also falls along the tangent of a curved ridge, though faster than a parabola does.
    """
    centre, offsets = peak.gaussian.centre, np.vstack([factor.T, -factor.T])
    falls = peak.height - density.log_prob(centre + 2 * offsets)
    if not np.all((falls > 0.3) & (falls < 100)):
        return False
    flatness = (peak.height - density.log_prob(centre + _STEP * offsets)) / falls
    if flatness[row := int(np.argmin(flatness))] > (_STEP / 2) ** 3:
        return True
    # The peak's own widths would steer the ascent back along the tangent.
    start, height = centre + 2 * offsets[[row]], peak.height - falls[[row]]
    end = ascend(density, start, height, axis_factors(density, start, height), 20)
    is_level = abs(end.heights[0] - peak.height) < 0.05
    return not (is_level and np.linalg.norm(peak.gaussian.whiten(end.points)) > 1.5)


def is_resolved(gaussian: Triangular) -> bool:
    """Whether it is far wider than float64's spacing, which makes peaks without number."""
    spacings = np.abs(gaussian.inverse_factor) @ np.spacing(np.abs(gaussian.centre))
    return bool(np.all(spacings < 1e-3))


def _curvature(
    density: LogDensity, point: np.ndarray, height: float, factor: np.ndarray
) -> np.ndarray:
    """Minus the Hessian in whitened coordinates; not finite where it cannot be measured."""
    dim, offsets = density.dim, _STEP * factor.T
    if density.differentiable:
        heights, gradients = density.gradient(point + np.vstack([offsets, -offsets]))
        matrix = (gradients[dim:] - gradients[:dim]) @ factor / (2 * _STEP)
        # A wall or a step is invisible to gradients, so the heights have to agree with them.
        bends = (2 * height - heights[:dim] - heights[dim:]) / _STEP**2
        if np.isfinite(matrix).all() and np.allclose(np.diag(matrix), bends, rtol=2, atol=0.1):
            return (matrix + matrix.T) / 2
    first, second = np.triu_indices(dim, 1)
    offsets = np.vstack([offsets, offsets[first] + offsets[second]])
    sides = density.log_prob(point + np.vstack([offsets, -offsets])).reshape(2, -1)
    bends = (2 * height - sides.sum(axis=0)) / _STEP**2
    bends[bends > 1e6] = np.nan  # some write a huge negative number for zero
    matrix = np.diag(bends[:dim])
    matrix[first, second] = matrix[second, first] = (bends[dim:] - bends[first] - bends[second]) / 2
    return matrix
