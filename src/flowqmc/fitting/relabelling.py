"""The swaps of coordinates under which a model of unlabelled parts, like a mixture, repeats."""

from functools import cache

import numpy as np

_MOST_DIMENSIONS = 40


@cache
def label_swaps(dim: int) -> np.ndarray:
    """Orders (swaps, dim) that exchange two neighbouring parts, and so generate all orders.

    A part's parameters lie side by side, or else one in each of several vectors in a row.
    """
    pairings: set[tuple[tuple[int, ...], int]] = set()
    for start in range(dim if dim <= _MOST_DIMENSIONS else 0):
        for size in range(1, (dim - start) // 2 + 1):
            pairings.add((tuple(range(start, start + size)), size))
            pairings.update((tuple(range(start, dim - 1, step))[:size], 1) for step in range(2, 9))
    orders = np.tile(np.arange(dim), (len(pairings), 1))
    for order, (firsts, offset) in zip(orders, sorted(pairings), strict=True):
        rows = np.array(firsts)
        order[rows], order[rows + offset] = rows + offset, rows
    return orders
