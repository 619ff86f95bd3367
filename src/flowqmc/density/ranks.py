"""Tests of dependence by rank correlation, which heavy tails and outliers do not disturb."""

import numpy as np
from scipy import special

ENOUGH_TO_TEST = 20_000
_FALSE_ALARM = 1e-3


def centred_ranks(table: np.ndarray) -> np.ndarray:
    """The ranks within each column, less their mean. Tied values share a rank."""

    def of(column: np.ndarray) -> np.ndarray:
        _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        return (np.cumsum(counts) - counts / 2 - len(column) / 2)[which]

    return np.apply_along_axis(of, 0, table)


def levels_and_spreads(table: np.ndarray) -> np.ndarray:
    """(rows, columns, 2): how high each value ranks in its column, and how far from the middle."""
    ranks = centred_ranks(table)
    return np.stack([ranks, ranks**2], axis=-1)


def z_scores(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The size of the correlation of each series in `a` with each in `b`, in standard errors."""

    def unit(series: np.ndarray) -> np.ndarray:
        series = series - series.mean(axis=0)
        return series / np.maximum(np.linalg.norm(series, axis=0), 1e-3)

    return np.sqrt(len(a)) * np.abs(np.tensordot(unit(a), unit(b), (0, 0)))


def critical_z(tests: int) -> float:
    """What the largest of so many z-scores exceeds by chance one time in a thousand."""
    return -special.ndtri(_FALSE_ALARM / (2 * tests))


def relevant_columns(table: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The columns whose level or spread is correlated with the level or spread of `y`.

    A column that matters only together with others is missed, so the choice must be validated.
    """
    z = z_scores(levels_and_spreads(table), levels_and_spreads(y))
    return np.flatnonzero(z.max(axis=(1, 2, 3)) > critical_z(z[0].size))
