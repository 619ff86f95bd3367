"""Sobol' points, with a digital shift and an optional linear matrix scramble (Matoušek, 1998)."""

from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from importlib import resources
from operator import xor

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

MAX_DIMENSION = 4096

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
    directions = _direction_numbers(dim)[:bits]
    if scramble:
        # Column j of a random unit lower triangular matrix: digit j, then random digits.
        digits = _DIGITS[:bits, None]
        columns = digits | (noise[1 : 1 + bits] & (digits - np.uint64(1)))
        has_digit = (directions[:, None] & digits) != 0
        directions = np.bitwise_xor.reduce(has_digit * columns, axis=1)
    return np.concatenate([noise[:1], directions])


@lru_cache(maxsize=64)
def _direction_numbers(dim: int) -> Words:
    """Return the direction numbers of each coordinate, as (INDEX_BITS, dim).

    SciPy has the same ones, but importing `scipy.stats` takes longer than most integrals.
    """
    columns = [[1] * INDEX_BITS, *map(_odd_numbers, _polynomials()[: dim - 1])]
    return np.array(columns, np.uint64).T * _DIGITS[:, None]


def _odd_numbers(line: str) -> list[int]:
    """Continue a coordinate's initial numbers by the recurrence of its polynomial."""
    polynomial, *numbers = map(int, line.split())
    degree = len(numbers)
    lags = [lag for lag in range(1, degree + 1) if polynomial >> (degree - lag) & 1]
    while len(numbers) < INDEX_BITS:
        numbers.append(reduce(xor, (numbers[-lag] << lag for lag in lags), numbers[-degree]))
    return numbers


@cache
def _polynomials() -> list[str]:
    table = resources.files("flowqmc.points").joinpath("sobol_polynomials.txt")
    return [line for line in table.read_text(encoding="utf-8").splitlines() if line[0] != "#"]
