"""Looking for arms: tails that bend to follow an axis, where a parameter ceases to matter.

A posterior that reaches a bound has one, since the log of the distance runs on while all the other
parameters stand still. A map that is fitted to the bulk carries straight on past the bend, finds
nothing there, and never meets the large weights that would give it away.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowqmc.fitting.mixture_fit import covering, pieces_of
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Transport
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import LogDensity
from flowqmc.weights import weighted_quantile

_DISTANCES = np.array([0.0, 1.0, 2.0, 4.0, 8.0])  # past the edge, in standard deviations
_EDGE = 0.05  # the share of the mass beyond it
_EDGE_DENSITY = 0.1  # a normal's, per standard deviation, at that quantile
_FLANK = 0.4  # the share of the mass that shows where the tail is heading
_LOG_MISSED_WEIGHT = np.log(5.0)  # over that at the edge
_SMALLEST_PIECE = 0.01


class Arm(NamedTuple):
    """A Gaussian to start covering an arm from, and a rough share of the mass that lies there."""

    gaussian: Triangular
    mass: float


def missed_arms(
    density: LogDensity, transport: Transport, draws: Draws, negligible_mass: float
) -> list[Arm]:
    """The arms of `density` that `transport` does not reach, the heaviest first."""
    mixture, arms = transport.mixture, []
    for piece, share in zip(pieces_of(mixture, draws), np.exp(mixture.log_masses), strict=True):
        if share < _SMALLEST_PIECE or not piece.effective_size:
            continue
        piece = piece.thinned(4096)
        frame = covering(piece).frame
        lines = np.array(list(_centre_lines(piece, np.linalg.norm(frame, axis=1))))
        points = lines.reshape(-1, density.dim)
        heights = density.log_prob(points).reshape(len(lines), -1)
        reach = transport.log_point_density(points).reshape(heights.shape)
        log_weights = heights - draws.log_mass - reach
        # As if the arm kept the thickness that it has at the edge.
        falls = np.nan_to_num(np.exp(np.minimum(heights[:, 1:] - heights[:, :1], 0)))
        masses = share * _EDGE_DENSITY * falls * np.diff(_DISTANCES)
        excesses = log_weights[:, 1:] - np.maximum(log_weights[:, :1], 0)
        masses *= (excesses > _LOG_MISSED_WEIGHT) & (heights[:, :1] > -np.inf)
        for row in np.flatnonzero(masses.sum(axis=1) > negligible_mass).tolist():
            step, axis = 1 + int(np.argmax(masses[row] > 0)), row // 2
            gaussian = _along(axis, lines[row, step], frame, _DISTANCES[step] / 2)
            arms.append(Arm(gaussian, float(masses[row].sum())))
    return sorted(arms, key=lambda arm: -arm.mass)


def _centre_lines(draws: Draws, spreads: np.ndarray) -> Iterator[np.ndarray]:
    """For each axis and side, points on the way out, while the other coordinates level off.

    They follow a regression on exp(-distance), which is exact if the coordinate is a logarithm
    and the density is Gaussian in the parameter itself.
    """
    levels = [_EDGE, _FLANK, 1 - _EDGE, 1 - _FLANK]
    quantiles = weighted_quantile(draws.points, draws.weights, levels).T.reshape(-1, 2, 2)
    for axis, spread in enumerate(spreads):
        for side, (edge, flank) in zip((-1, 1), quantiles[axis], strict=True):
            rows = side * (draws.points[:, axis] - flank) >= 0
            points, weights = draws.points[rows], draws.weights[rows] / draws.weights[rows].sum()
            nearness = np.expm1(np.minimum(side * (edge - points[:, axis]), 3.0))
            offsets = nearness - (mean := weights @ nearness)
            centre = weights @ points
            slopes = (weights * offsets) @ (points - centre) / (weights @ offsets**2 + 1e-300)
            line = centre + np.outer(np.expm1(-spread * _DISTANCES) - mean, slopes)
            line[:, axis] = edge + side * spread * _DISTANCES
            yield line


def _along(axis: int, centre: np.ndarray, frame: np.ndarray, stretch: float) -> Triangular:
    """A Gaussian parallel to an axis, as thick as that of `frame` is at fixed values on it."""
    spread = np.linalg.norm(frame[axis])
    direction = frame[axis] / spread
    root = frame - np.outer(frame @ direction, direction)
    root[axis] = max(stretch, 1.0) * spread * direction
    return Triangular.affine(centre, root)
