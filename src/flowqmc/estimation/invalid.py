"""Deciding whether points at which the density is not a number matter."""

import math

import numpy as np

from flowqmc.estimation.sums import Tally
from flowqmc.maps.draws import Draws
from flowqmc.targets.density import Density
from flowqmc.weights import weighted_quantile

_TOLERATED_MASS = 1e-4
_BISECTIONS = 10


def lost_mass(density: Density, tally: Tally, points: int, draws: Draws, earlier: float) -> float:
    """The share of the mass that may lie where the density is NaN; raises if it is not tiny.

    The map's own mass there is an upper estimate. It is scaled down if the density has already
    fallen away on the path to the worst such point, as it does before an ODE blows up. With no
    budget left to look, the `earlier` answer stands.
    """
    mass, bad = tally.invalid_mass / points, tally.worst_invalid_point
    can_look = density.budget.evaluations_left > _BISECTIONS
    if earlier and not can_look:
        return earlier
    if mass > 1e-12 and can_look:
        draws = draws.thinned(4096)
        low = float(weighted_quantile(draws.log_density, draws.weights, 1e-4))
        typical = draws.log_density >= low
        offsets = (draws.points[typical] - bad) / draws.points[typical].std(axis=0).clip(1e-300)
        nearest = int(np.argmin(np.einsum("ij,ij->i", offsets, offsets)))
        good, height = draws.points[typical][nearest], draws.log_density[typical][nearest]
        # A poor map's point may lie decades away, so long distances are halved in their log.
        distance = float(np.clip(np.abs(offsets[nearest]).max(), 1e-300, 1e300))
        inner, outer = 0.0, math.asinh(distance)
        with density.budget.phase():
            for _ in range(_BISECTIONS):
                middle = (inner + outer) / 2
                found = density.evaluate((good + math.sinh(middle) / distance * (bad - good))[None])
                if found.invalid[0]:
                    outer = middle
                else:
                    inner, height = middle, found.log_density[0]
        mass *= math.exp(min(height - low, 0.0))
    if mass > _TOLERATED_MASS:
        raise density.invalid_error(tally.worst_invalid_point, density.invalid_count)
    return mass
