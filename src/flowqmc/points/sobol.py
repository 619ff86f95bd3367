"""Sobol' points, with a digital shift and an optional linear matrix scramble (Matoušek, 1998)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from flowqmc.points.sequence import (
    CACHED_SEEDS,
    INDEX_BITS,
    WORD_BITS,
    Seed,
    Words,
    expand,
    word_stream,
)

MAX_DIMENSION = 21201  # the size of Joe and Kuo's table, which SciPy ships

_FEWEST_BITS = 14  # short runs share one cache entry, however often they double
_DIGITS = np.uint64(1 << (WORD_BITS - 1)) >> np.arange(INDEX_BITS, dtype=np.uint64)  # 1/2, 1/4, …


def sobol_words(dim: int, start: int, stop: int, seeds: Sequence[Seed], *, scramble: bool) -> Words:
    """Return points `start` to `stop - 1` for each seed, of shape (seeds, points, dim)."""
    bits = max((stop - 1).bit_length(), _FEWEST_BITS)
    tables = np.stack([_randomization(seed, dim, bits, scramble) for seed in seeds])
    return expand(np.bitwise_xor, tables[:, 0], tables[:, 1:], start, stop)


@lru_cache(maxsize=CACHED_SEEDS)
def _randomization(seed: Seed, dim: int, bits: int, scramble: bool) -> Words:
    """Return the shift followed by the first `bits` direction numbers, as (1 + bits, dim)."""
    # The same words are drawn whatever `bits` is, so a longer run extends a shorter one.
    noise = word_stream(seed).random_raw((dim, 1 + INDEX_BITS)).T
    directions = direction_numbers(dim, bits)
    if scramble:
        # Column j of a random unit lower triangular matrix: digit j, then random digits.
        digits = _DIGITS[:bits, None]
        columns = digits | (noise[1 : 1 + bits] & (digits - np.uint64(1)))
        has_digit = (directions[:, None] & digits) != 0
        directions = np.bitwise_xor.reduce(has_digit * columns, axis=1)
    return np.concatenate([noise[:1], directions])


@lru_cache(maxsize=64)
def direction_numbers(dim: int, bits: int) -> Words:
    """Return the first `bits` direction numbers of each coordinate, as (bits, dim).

    SciPy does not publish its table, but it runs in Gray-code order, where point 2^(k+1) - 1 is
    direction number k. Walking there costs about a nanosecond a coordinate, once.
    """
    from scipy.stats import qmc  # takes a second to import

    engine = qmc.Sobol(dim, scramble=False, bits=INDEX_BITS)
    points = np.empty((bits, dim))
    for k in range(bits):
        engine.fast_forward(2 ** (k + 1) - 1 - engine.num_generated)
        points[k] = engine.random(1)[0]
    return np.ldexp(points, WORD_BITS).astype(np.uint64)
