"""Looking for mass of the locals that their map would never reach: other modes, and wide bases."""

import math
from dataclasses import replace

import numpy as np

from flowqmc.fitting.multilevel.warm_up import CHAINS, Typical
from flowqmc.maps.conditional.laplace import Gaussians
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.targets.density import Density

# Distances are in conditional standard deviations.
_APART = 4.0
_OUT_OF_REACH = 10.0
_DISTANCES = 1.5 ** np.arange(22)
_MOST_RAYS = 16
_TRIED = 8
_LOWEST_RIVAL = 30.0  # in nats below the map's mode: at other globals it may be the higher one
_HESSIAN_GRADIENTS = 2048


def misses_mass(
    density: Density,
    local_map: LocalMap,
    typical: Typical,
    tolerance: float,
    rng: np.random.Generator,
) -> bool:
    """By rays from the mode, and by Newton's method from far away, at the globals of each chain."""
    newton, local = replace(local_map, factor=None), local_map.local
    count = max(_HESSIAN_GRADIENTS // len(local_map.band.directions), 1)
    pairs = zip(typical.states[-1][:count], density.scatter(CHAINS, rng), strict=False)
    for turn, (point, far) in enumerate(pairs):
        shared = point[None, local_map.shared]
        own = newton.gaussians(density.gradient, shared)
        centre, scales = own.centres[0], 1 / own.factors[0, :, 0]
        noise = 8 * scales * rng.normal(size=len(local))
        starts = np.array([point[local], far[local], -centre, centre + noise])
        if turn < 2:
            suspects = _along_rays(own, local_map.band.colours % _MOST_RAYS, tolerance)
            if _hold_mass(own, suspects, tolerance):
                return True
            starts = np.vstack([starts, suspects])
        ends = newton.gaussians(density.gradient, shared.repeat(len(starts), axis=0), starts)
        if any(_is_rival(own, end, local_map.band.blocks, tolerance) for end in ends.centres):
            return True
    return False


def _along_rays(own: Gaussians, groups: np.ndarray, tolerance: float) -> np.ndarray:
    """The mode with one local moved far, for those whose scores suggest that mass may lie there.

    Locals of one group move together, since they do not affect each other's scores.
    """
    centre, scales = own.centres[0], 1 / own.factors[0, :, 0]
    offsets = np.multiply.outer([[-1.0], [1.0]] * _DISTANCES, scales)
    rises = np.empty(offsets.shape)
    for group in np.unique(groups):
        is_moved = groups == group
        slopes = own.conditionals((centre + offsets * is_moved)[:, :, None])[1][:, :, 0]
        rises[..., is_moved] = (slopes * offsets / _DISTANCES[:, None])[..., is_moved]
    # The steeper rise at either end of each step, so that a valley between them errs upwards.
    steps = np.fmax(rises[:, :-1], rises[:, 1:]) * np.diff(_DISTANCES)[:, None]
    heights = np.cumsum(np.where(np.isnan(steps), -np.inf, steps), axis=1)
    distances = _DISTANCES[1:, None]
    scores = np.where(distances > _OUT_OF_REACH, _log_shift(heights, distances), -np.inf)
    scores = np.nan_to_num(scores, nan=-np.inf).reshape(-1, len(centre))
    best = scores.max(axis=0)
    columns = np.argsort(-best)[: min(np.sum(best > math.log(tolerance)), _TRIED)]
    moves = offsets[:, 1:].reshape(scores.shape)[scores.argmax(axis=0)[columns], columns]
    return centre + moves[:, None] * (columns[:, None] == np.arange(len(centre)))


def _hold_mass(own: Gaussians, points: np.ndarray, tolerance: float) -> bool:
    if not len(points):
        return False
    heights = own.conditionals(np.vstack([own.centres, points])[:, None])[0][:, 0]
    distances = np.abs((points - own.centres) * own.factors[0, :, 0]).max(axis=1)
    return bool(np.any(_log_shift(heights[1:] - heights[0], distances) > math.log(tolerance)))


def _log_shift(heights: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Roughly how far the mass around a point, at this height over the mode's, moves a mean."""
    return heights + 2 * np.log(distances) - 2


def _is_rival(own: Gaussians, other: np.ndarray, blocks: np.ndarray, tolerance: float) -> bool:
    """Whether `other` lies beyond a valley, and is high.

    Each of many independent blocks may have a lesser mode, so some are also tried one by one.
    """
    centre = own.centres[0]
    distances = np.abs(other - centre) * own.factors[0, :, 0]
    if not len(farthest := np.argsort(-distances)[: min(np.sum(distances > _APART), _TRIED)]):
        return False
    swaps = [other, *(np.where(blocks == block, other, centre) for block in set(blocks[farthest]))]
    offsets, top = np.array(swaps)[:, None] - centre, own.conditionals(own.centres)[0][0]
    ends, middles = (own.conditionals(centre + s * offsets)[0][:, 0] - top for s in (1, 0.5))
    floor = -_LOWEST_RIVAL if len(set(blocks)) == 1 else math.log(tolerance / 10)
    return bool(np.any((ends > floor) & (middles < np.minimum(ends, 0))))
