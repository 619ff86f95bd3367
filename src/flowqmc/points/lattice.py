"""A randomly shifted, embedded rank-1 lattice in radical-inverse order.

Point i is φ(i) z + shift modulo 1, where φ mirrors the bits of i about the binary point. The first
2^m points are then the lattice {k z / 2^m}, for every m. `benchmarks/lattice_search.py` finds z.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import resources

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


def lattice_words(dim: int, start: int, stop: int, seeds: Sequence[Seed]) -> Words:
    """Return points `start` to `stop - 1` for each seed, of shape (seeds, points, dim)."""
    shifts = np.stack([_shift(seed, dim) for seed in seeds])
    return expand(np.add, shifts, _generators()[None, :, :dim], start, stop)


@cache
def generating_vector() -> Words:
    """Return z, whose length is the largest dimension."""
    table = resources.files("flowqmc.points").joinpath("generating_vector.txt")
    return np.loadtxt(table.read_text(encoding="utf-8").splitlines(), dtype=np.uint64)


@cache
def _generators() -> Words:
    """Return z / 2^(k+1) modulo 1 for each bit k of the index."""
    places = WORD_BITS - 1 - np.arange(INDEX_BITS, dtype=np.uint64)
    return generating_vector() << places[:, None]


@lru_cache(maxsize=CACHED_SEEDS)
def _shift(seed: Seed, dim: int) -> Words:
    return word_stream(seed).random_raw(dim)
