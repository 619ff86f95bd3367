"""Monotone maps from a standard normal to one-dimensional densities that are known by their scores.

One gradient gives the score of every independent local at once, so a few give all their shapes.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.conditional.laplace import Gaussians
from flowqmc.maps.hyperbolic import arcsinh, sinh

NODES = 7.0 * np.sinh(1.5 * np.linspace(-1, 1, 11)) / np.sinh(1.5)

_LARGEST_RESIDUAL = 300.0
_TAIL_GROWTH = 0.15, 1.5  # of the log slope beyond the last node, so that no tail is too light
_CACHED_LOCALS = 2048


def shaped(gaussians: Gaussians, z: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whitened locals for standard normals `z` (copies, n, locals), and the log Jacobians.

    The members of a block go in the order of their `ranks`, each with the later ones at the mode.
    """
    whitened, log_jacobian = np.zeros((1, *z.shape[1:])), np.zeros(z.shape[:2])
    for rank in range(ranks.max() + 1):
        own = np.flatnonzero(ranks == rank)
        residuals = gaussians.residual(whitened + NODES[:, None, None, None] * (ranks == rank))
        shape = len(z) // len(whitened), -1
        t, log_slopes = to_shapes(
            residuals[..., own].reshape(len(NODES), -1), z[..., own].reshape(shape)
        )
        whitened = np.broadcast_to(whitened, z.shape).copy()
        whitened[..., own] = t.reshape(*z.shape[:2], -1)
        log_jacobian += log_slopes.reshape(*z.shape[:2], -1).sum(axis=2)
    return whitened, log_jacobian


def to_shapes(residuals: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images of `z` (copies, count) and the exact log slopes of the maps there.

    Args:
        residuals: (nodes, count), each density's score at the `NODES` less the standard normal's.
    """
    pieces = [
        _spline(*_knots(residuals[:, i : i + _CACHED_LOCALS]), z[:, i : i + _CACHED_LOCALS])
        for i in range(0, z.shape[1], _CACHED_LOCALS)
    ]
    t, log_slopes = np.concatenate(pieces, axis=2)
    return t, log_slopes


class _Quadrature(NamedTuple):
    """Three Gauss points between each two nodes, and matrices that act on values at them."""

    points: np.ndarray
    from_nodes: np.ndarray  # interpolates
    integrals: np.ndarray  # from 0 to each point, and then to each node
    masses: np.ndarray  # over each interval


@cache
def _quadrature() -> _Quadrature:
    from scipy.interpolate import CubicSpline

    roots, weights = np.polynomial.legendre.leggauss(3)
    halves = np.diff(NODES) / 2
    points = (NODES[:-1, None] + halves[:, None] * (roots + 1)).ravel()
    antiderivative = CubicSpline(points, np.eye(len(points))).antiderivative()
    return _Quadrature(
        points,
        CubicSpline(NODES, np.eye(len(NODES)))(points),
        antiderivative(np.append(points, NODES)) - antiderivative(0.0),
        np.kron(np.diag(halves), weights),
    )


def _knots(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal quantile that belongs to each node, and the log density there."""
    rule, nodes = _quadrature(), NODES[:, None]
    # Beyond a wall there is no score, and the density must fall steeply.
    residuals = np.where(np.isnan(residuals), -_LARGEST_RESIDUAL * np.sign(nodes), residuals)
    residuals = residuals.clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    # A score that grows exponentially on one side would make a plain spline swing.
    between = 4 * sinh(rule.from_nodes @ arcsinh(residuals / 4))
    log_density = rule.integrals @ between - np.append(rule.points, NODES)[:, None] ** 2 / 2
    log_density = np.maximum(log_density - log_density.max(axis=0), -300)
    density, count = np.exp(log_density), len(rule.points)
    falls = np.maximum((nodes - residuals)[[0, -1]] * [[-1], [1]], 0.5)
    tails = density[[count, -1]] / falls
    masses = np.vstack([tails[:1], rule.masses @ density[:count], tails[1:]])
    ones = np.tri(len(NODES))
    below, above = ones @ masses[:-1], ones.T @ masses[1:]
    total = below[0] + above[0]
    knots = np.copysign(special.ndtri(np.minimum(below, above) / total), below - above)
    return knots, log_density[count:] - np.log(total)


def _spline(knots: np.ndarray, log_density: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Gregory and Delbourgo's (1982) rational quadratic through the knots, which is monotone."""
    inside = z.clip(knots[0], knots[-1])
    left = (inside[:, None] >= knots[1:-1]).sum(axis=1)
    ends = left, left + 1
    z0, z1 = (np.take_along_axis(knots, end, 0) for end in ends)
    width = np.maximum(z1 - z0, 1e-12)
    secant, share = np.diff(NODES)[left] / width, (inside - z0) / width
    # Bounds on the slopes keep the map fair where the knots are of no use.
    slope0, slope1 = (
        np.exp(-(at**2) / 2 - LOG_ROOT_TWO_PI - np.take_along_axis(log_density, end, 0)).clip(
            secant / 8, secant * 8
        )
        for at, end in zip((z0, z1), ends, strict=True)
    )
    mixed = share * (1 - share)
    denominator = secant + (slope0 + slope1 - 2 * secant) * mixed
    t = NODES[left] + secant * width * (secant * share**2 + slope0 * mixed) / denominator
    slope = slope1 * share**2 + 2 * secant * mixed + slope0 * (1 - share) ** 2
    slope *= (secant / denominator) ** 2
    side = np.sign(z - inside)
    rate = (1.5 * side * np.log(slope1 / slope0) / width).clip(*_TAIL_GROWTH)
    growth = rate * np.abs(z - inside)
    return np.array([t + side * slope * np.expm1(growth) / rate, np.log(slope) + growth])
