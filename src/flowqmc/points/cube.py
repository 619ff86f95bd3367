"""The one entry point to every kind of point set."""

import sys
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from flowqmc.points import lattice, sobol
from flowqmc.points.sequence import MAX_POINTS, WORD_BITS, Seed, Words, word_stream

PointSet = Literal["sobol", "shifted_sobol", "lattice", "random"]

_MANTISSA_BITS = 52
_BITS_OF_ONE = np.float64(1.0).view(np.uint64)


def max_dimension(kind: PointSet) -> int:
    """Return the largest dimension that this kind of point set has."""
    match kind:
        case "sobol" | "shifted_sobol":
            return sobol.MAX_DIMENSION
        case "lattice":
            return len(lattice.generating_vector())
        case "random":
            return sys.maxsize
    raise ValueError(f"Unknown point set {kind!r}; choose from {', '.join(get_args(PointSet))}.")


def cube_points(
    kind: PointSet, dim: int, start: int, stop: int, seeds: Sequence[Sequence[int]]
) -> NDArray[np.float64]:
    """Return points `start` to `stop - 1` of one independent randomization for each seed.

    A range equals that slice of a full run, and costs only its own length. Every point is uniform
    on the cube, and the first 2^m points are a whole net or lattice. Safe to call from threads.

    Args:
        kind: "sobol" has a linear matrix scramble and a digital shift, "shifted_sobol" only the
            shift, "lattice" is a shifted rank-1 lattice, and "random" points are independent.
        dim: The number of coordinates, at most `max_dimension(kind)`.
        start: The first index.
        stop: One past the last index, at most `MAX_POINTS`.
        seeds: A tuple of non-negative integers for each randomization.

    Returns:
        An array of shape (len(seeds), stop - start, dim). Neither u nor 1 - u is below 2^-53.
    """
    if not 1 <= dim <= max_dimension(kind):
        raise ValueError(f"{kind!r} points have 1 to {max_dimension(kind)} dimensions; got {dim}.")
    if not 0 <= start <= stop <= MAX_POINTS:
        raise ValueError(f"Expected 0 <= start <= stop <= {MAX_POINTS}; got {start} and {stop}.")
    if len(seeds) == 0:
        return np.empty((0, stop - start, dim))

    request = int(dim), int(start), int(stop), [tuple(seed) for seed in seeds]
    match kind:
        case "sobol" | "shifted_sobol":
            words = sobol.sobol_words(*request, scramble=kind == "sobol")
        case "lattice":
            words = lattice.lattice_words(*request)
        case "random":
            words = _random_words(*request)
    return _cell_centres(words)


def _random_words(dim: int, start: int, stop: int, seeds: Sequence[Seed]) -> Words:
    streams = (word_stream(seed).advance(start * dim) for seed in seeds)
    return np.stack([stream.random_raw((stop - start, dim)) for stream in streams])


def _cell_centres(words: Words) -> NDArray[np.float64]:
    """Turn words, in place, into (k + 1/2) / 2^52, where k is their leading 52 bits."""
    words >>= np.uint64(WORD_BITS - _MANTISSA_BITS)
    words |= _BITS_OF_ONE  # now the bit pattern of 1 + k / 2^52
    points = words.view(np.float64)
    points -= 1 - 2.0 ** -(_MANTISSA_BITS + 1)  # exact
    return points
