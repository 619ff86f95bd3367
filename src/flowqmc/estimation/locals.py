"""Completing points of the globals with their locals, which takes gradients of the model."""

import math

import numpy as np
from scipy import special

from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.maps.conditional.shapes import NODES
from flowqmc.maps.transport import Mapped, MultilevelTransport, Transport
from flowqmc.points import cube_points
from flowqmc.points.sequence import Seed
from flowqmc.targets.model import Model

_EVEN_COORDINATES = 1024  # later ones are independent, since Sobol' points gain little there
_GRADIENT_COST = 2.0  # in evaluations
_SECONDS_PER_PAIR = 6e-5
_SECONDS_PER_ENTRY = 2e-8
_SECONDS_PER_NODE = 1e-7


class Gradients:
    """A model's log densities and gradients at batches of points, with a count of the `calls`."""

    def __init__(self, model: Model, deadline: float) -> None:
        self._model, self._deadline, self.calls = model, deadline, 0

    def __call__(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self._model.differentiate(u, np.empty(0), self._deadline)
        self.calls += found.calls
        return found.log_density, found.derived["gradient"]


def seconds_per_pair(model: Model, local_map: LocalMap) -> float:
    """The modelled cost of the two points that share one value of the globals."""
    each = _GRADIENT_COST * model.seconds + _SECONDS_PER_ENTRY * len(local_map.local)
    each += _SECONDS_PER_ENTRY / 8 * local_map.band.mask.size
    shapes = _SECONDS_PER_NODE * len(NODES) * len(local_map.local) * local_map.is_shaped
    return _SECONDS_PER_PAIR + local_map.gradients * each + shapes


def seconds_per_point(model: Model, transport: Transport) -> float:
    """The modelled cost of mapping one point and taking its density."""
    if not isinstance(transport, MultilevelTransport):
        return model.seconds + transport.seconds
    return (seconds_per_pair(model, transport.locals) + transport.seconds) / 2


def completed(
    model: Model,
    transport: Transport,
    mapped: Mapped,
    indices: range,
    seeds: list[Seed],
    deadline: float = math.inf,
) -> tuple[Mapped, int]:
    """The whole points for the `mapped` ones of these indices and seeds, and the gradients taken.

    If the transport has locals, each gives two points in a row, with mirror-image locals. Their
    errors cancel to first order, and they share the work of finding the conditional mode.
    """
    if not isinstance(transport, MultilevelTransport):
        return mapped, 0
    local_map, gradients = transport.locals, Gradients(model, deadline)
    dim, span = len(local_map.centre), (indices.start, indices.stop)
    cube = cube_points("sobol", min(dim, _EVEN_COORDINATES), *span, seeds)[..., transport.dim :]
    if dim > _EVEN_COORDINATES:
        others = cube_points("random", dim - _EVEN_COORDINATES, *span, [(*s, 2) for s in seeds])
        cube = np.concatenate([cube, others], axis=2)
    z = special.ndtri(cube.reshape(len(mapped.points), -1))
    with np.errstate(all="ignore"):
        points, log_factors = local_map.pairs(gradients, mapped.points, z)
    pairs = Mapped._make(a.repeat(2, axis=0) if isinstance(a, np.ndarray) else a for a in mapped)
    return pairs._replace(
        points=points.transpose(1, 0, 2).reshape(-1, dim),
        log_factor=pairs.log_factor + log_factors.T.ravel(),
    ), gradients.calls
