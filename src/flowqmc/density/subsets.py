"""Subsets of rows, for statistics that a few thousand of them settle."""

import numpy as np


def some_rows(array: np.ndarray, most: int) -> np.ndarray:
    """At most `most` rows, always the same ones. A stride would alias with rows that alternate."""
    if len(array) <= most:
        return array
    return array[np.sort(np.random.default_rng(0).choice(len(array), most, replace=False))]
