"""What Sobol' and lattice sequences share.

A coordinate is held as a *word*: a 64-bit binary fraction. Point i of either sequence is a random
shift combined with generator k for every bit k that is set in i. Sobol' points combine by
exclusive or, and lattice points by addition, which wraps around just as addition modulo 1 does.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Seed = tuple[int, ...]

WORD_BITS = 64
INDEX_BITS = 30
MAX_POINTS = 2**INDEX_BITS
"""The number of points in one replicate."""

CACHED_SEEDS = 1024


def word_stream(seed: Seed) -> np.random.PCG64DXSM:
    """Return the seed's stream of random words, which can jump to any position."""
    # SeedSequence pads with zeros, so without the length (1,) and (1, 0) would be one seed.
    return np.random.PCG64DXSM(np.random.SeedSequence([len(seed), *seed]))


def expand(combine: np.ufunc, shifts: Words, generators: Words, start: int, stop: int) -> Words:
    """Return points `start` to `stop - 1` of several sequences, at one operation a coordinate.

    Args:
        combine: The group operation.
        shifts: Point 0 of each sequence, of shape (sequences, dim).
        generators: Of shape (sequences or 1, bits, dim), with a row for each bit of `stop - 1`.
        start: The first index.
        stop: One past the last index.
    """
    words = np.empty((len(shifts), stop - start, shifts.shape[1]), dtype=np.uint64)
    for first, log_size in _aligned_blocks(start, stop):
        block = words[:, first - start :]
        block[:, 0] = shifts
        for k in range(log_size, first.bit_length()):
            if first >> k & 1:
                combine(block[:, 0], generators[:, k], out=block[:, 0])
        for k in range(log_size):
            half = 1 << k
            combine(block[:, :half], generators[:, k, None], out=block[:, half : 2 * half])
    return words


def _aligned_blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a range into blocks (first, k) of 2^k indices, where 2^k divides `first`."""
    while start < stop:
        size = min(start & -start or MAX_POINTS, stop - start)
        log_size = size.bit_length() - 1
        yield start, log_size
        start += 1 << log_size
