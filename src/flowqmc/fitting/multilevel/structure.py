"""Which parameters are global, judged by differences of gradients alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from flowqmc.fitting.multilevel.warm_up import CHAINS, Typical
from flowqmc.maps.conditional.band import Band
from flowqmc.targets.density import Density, LogDensity

MOST_SCALES = 12

_MOST_GLOBALS = 96
_PRIMES = 4
_ROUNDING = 1e-10
_MOST_ENTRIES = 2**22  # of a Hessian, or of its band
_LEFT_BY_SCALES = 0.05  # as a share of the largest change
_NEGLIGIBLE_CHANGE = 1e-3
_DIFFERENCE = 1e-4
_POINTS = 3
_ROWS = 256


class Structure(NamedTuple):
    """The positions of the globals; and those of the locals, in the order of their `band`."""

    shared: np.ndarray
    local: np.ndarray
    band: Band


def dependences(density: LogDensity, typical: Typical) -> sparse.csr_array | None:
    """Where the Hessian is not zero, or None if that is in too many places.

    Coordinates are moved in groups, by their remainders modulo a few primes. Two depend on each
    other if every group of either moved the slope of the other, which takes about 4 √dim gradients.
    """
    dim = density.dim
    moduli = [dim] if dim <= 512 else _primes_above(math.isqrt(dim) + 32)
    steps = 0.1 * typical.scales * (1.5 + np.sin(np.arange(dim)))  # unequal, so none cancel
    groups = [np.arange(dim) % modulus for modulus in moduli]
    moved = [np.zeros((dim, modulus), bool) for modulus in moduli]
    # At one point, a term may have underflowed. Large models cannot afford to look at many.
    for point in typical.states[-1][: CHAINS if dim <= 128 else 2]:
        (here,) = density.gradient(point[None])[1]
        noise = _ROUNDING * (np.abs(here) + 1 / typical.scales)
        for own, group in zip(moved, groups, strict=True):
            shifted = point + steps * (group == np.arange(group.max() + 1)[:, None])
            own |= (np.abs(density.gradient(shifted)[1] - here) > noise).T
    pieces = []
    for rows in _in_pieces(dim):
        tests = (own[rows][:, group] for own, group in zip(moved, groups, strict=True))
        pieces.append(sparse.csr_array(np.logical_and.reduce(list(tests))))
        if sum(piece.nnz for piece in pieces) > _MOST_ENTRIES:
            return None
    graph = sparse.vstack(pieces, format="csr")
    return sparse.csr_array(graph.multiply(graph.T) + sparse.eye_array(dim, dtype=bool))


def by_degree(graph: sparse.csr_array) -> np.ndarray:
    """The best connected coordinates: as many as leave the rest in a narrow band."""
    dim = len(graph.indptr) - 1
    is_local, removed, costs = np.ones(dim, bool), [], []
    while len(removed) < min(_MOST_GLOBALS, dim - 1, min(costs, default=math.inf)):
        removed.append(int(np.argmax((graph @ is_local.astype(int)) * is_local)))
        is_local[removed[-1]] = False
        costs.append(len(removed) + 2 * _in_band_order(graph, np.flatnonzero(is_local))[1])
    return np.sort(removed[: int(np.argmin(costs)) + 1])


def is_hierarchy(graph: sparse.csr_array, shared: np.ndarray) -> bool:
    """Whether a few coordinates reach most others, which have few neighbours but for those."""
    dim = len(graph.indptr) - 1
    local = np.setdiff1d(np.arange(dim), shared)
    is_narrow = len(shared) + _in_band_order(graph, local)[1] <= dim / 3
    return is_narrow and bool(graph.sum(axis=1).max() > dim / 2)


def constrained_scalars(density: Density) -> np.ndarray:
    """The coordinates of the smallest parameters that have bounds, as most scales do."""
    groups = sorted(density.model.space.constrained_coordinates, key=len)
    count = np.searchsorted(np.cumsum([len(group) for group in groups]), MOST_SCALES, "right")
    return np.sort(np.concatenate([np.empty(0, int), *groups[:count]]))


def scales_among(
    density: LogDensity, typical: Typical, candidates: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The `candidates` on which the Hessian of the others depends most.

    Given such scales, the rest of a hierarchy or a Gaussian process is nearly Gaussian.
    """
    is_local, chosen, first = np.ones(density.dim, bool), [], 0.0
    while len(chosen) < min(MOST_SCALES, len(candidates), density.dim - 1):
        rest = candidates[is_local[candidates]]
        changes = np.median(
            [
                _changes(density, point, typical.scales * is_local, rest, rng)
                for point in typical.states[-1][:_POINTS]
            ],
            axis=0,
        )
        first = max(first, changes.max())
        if chosen and changes.max() < max(_LEFT_BY_SCALES * first, _NEGLIGIBLE_CHANGE):
            break
        chosen.append(rest[np.argmax(changes)])
        is_local[chosen[-1]] = False
    return np.sort(chosen)


def _changes(
    density: LogDensity,
    point: np.ndarray,
    scales: np.ndarray,
    moved: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The squared change of the Hessian times a random vector, as each coordinate is `moved`."""
    points = np.tile(point, (len(moved) + 1, 1))
    points[np.arange(len(moved)), moved] += scales[moved] / 2
    probe = _DIFFERENCE * scales * rng.choice([-1.0, 1.0], len(point))
    products = (density.gradient(points + probe)[1] - density.gradient(points)[1]) * scales
    return np.nan_to_num(((products[:-1] - products[-1]) ** 2).sum(axis=1)) / _DIFFERENCE**2


def split(graph: sparse.csr_array | None, dim: int, shared: np.ndarray) -> Structure:
    """With the locals taken to be independent if their band would be too large to hold."""
    local = np.setdiff1d(np.arange(dim), shared)
    if graph is not None:
        ordered, width = _in_band_order(graph, local)
        if len(local) * width <= _MOST_ENTRIES:
            return Structure(shared, ordered, _band(graph[ordered][:, ordered], width))
    return Structure(shared, local, Band(np.ones((len(local), 1), bool), np.zeros(len(local), int)))


def _in_band_order(graph: sparse.csr_array, local: np.ndarray) -> tuple[np.ndarray, int]:
    """The `local` coordinates by reverse Cuthill-McKee, and the width of the band in that order."""
    own = graph[local][:, local]
    order = csgraph.reverse_cuthill_mckee(own, symmetric_mode=True)
    positions, (rows, columns) = np.argsort(order), own.nonzero()
    return local[order], int(np.abs(positions[rows] - positions[columns]).max()) + 1


def _band(graph: sparse.csr_array, width: int) -> Band:
    if graph.nnz > (size := len(graph.indptr) - 1) ** 2 / 2:
        return Band(np.tri(size, dtype=bool)[::-1], np.arange(size))
    rows, columns = sparse.tril(graph).nonzero()
    mask = np.zeros((size, width), bool)
    mask[columns, rows - columns] = True
    return Band(mask, _coloured(graph))


def _coloured(graph: sparse.csr_array) -> np.ndarray:
    """Greedily, so that no two coordinates within two steps of each other share a colour."""
    near, colours = sparse.csr_array(graph @ graph), np.full(len(graph.indptr) - 1, -1)
    for row, (start, stop) in enumerate(zip(near.indptr, near.indptr[1:], strict=False)):
        taken = set(colours[near.indices[start:stop]].tolist())
        colours[row] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    return colours


def _primes_above(least: int) -> list[int]:
    numbers = range(least + 1, 2 * least)
    return [n for n in numbers if all(n % k for k in range(2, math.isqrt(n) + 1))][:_PRIMES]


def _in_pieces(count: int) -> Iterator[slice]:
    return (slice(start, start + _ROWS) for start in range(0, count, _ROWS))
