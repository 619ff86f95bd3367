"""Looking for other modes of the locals, which their map would never reach."""

import math

import numpy as np

from flowqmc.fitting.multilevel.warm_up import CHAINS, Typical
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.targets.density import Density

_APART = 4.0  # in conditional standard deviations
_BLOCKS_TRIED = 8


def has_other_modes(
    density: Density,
    local_map: LocalMap,
    typical: Typical,
    tolerance: float,
    rng: np.random.Generator,
) -> bool:
    """Whether Newton's method, from the chains' points or from far away, ends on another mode.

    Each of many independent blocks may have a lesser mode, so some are also tried one by one.
    """
    local, blocks = local_map.local, local_map.band.blocks
    for point, far in zip(typical.states[-1], density.scatter(CHAINS, rng), strict=True):
        shared = np.tile(point[local_map.shared], (4, 1))
        own = local_map.gaussians(density.gradient, shared[:1])
        centre, scales = own.centres[0], 1 / own.factors[0, :, 0]
        starts = [
            point[local],
            far[local],
            -centre,
            centre + 8 * scales * rng.normal(size=len(local)),
        ]
        others = local_map.gaussians(density.gradient, shared, np.array(starts))
        floor = own.conditionals(own.centres)[0][0] + math.log(tolerance / 10)
        for other in others.centres:
            distances = np.abs(other - centre) / scales
            farthest = np.argsort(-distances)[: min(np.sum(distances > _APART), _BLOCKS_TRIED)]
            if not len(farthest):
                continue
            swaps = [other, *(np.where(blocks == b, other, centre) for b in set(blocks[farthest]))]
            tops, middles = (
                own.conditionals(centre + share * (np.array(swaps)[:, None] - centre))[0]
                for share in (1, 0.5)
            )
            if np.any(
                (tops > floor) & (middles < np.minimum(tops, floor - math.log(tolerance / 10)))
            ):
                return True
    return False
