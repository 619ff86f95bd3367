"""Damped Newton's method on many small systems at once, each of which stops by itself."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_TOLERANCE = 3e-5  # a few hundred roundings of float32
_DAMPING = 0.3


class Roots(NamedTuple):
    """The best points found, log |det J| there, and whether each solves its system."""

    x: np.ndarray
    log_jacobian: np.ndarray
    solved: np.ndarray


def find_preimages(
    function: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    targets: np.ndarray,
    guesses: np.ndarray,
    trials: int,
) -> Roots:
    """Solve function(x) = target for each row, where `function` gives images and Jacobians.

    Only the unsolved rows are evaluated again, so a few hard ones neither slow the rest nor change
    their results.
    """
    n = len(targets)
    x, moves = guesses.copy(), np.zeros_like(guesses)
    log_jacobian, least_miss, solved = np.full(n, np.nan), np.full(n, np.inf), np.zeros(n, bool)
    for _ in range(trials):
        if not len(rows := np.flatnonzero(~solved)):
            break
        images, jacobians = function(x[rows] - moves[rows])
        misses = images - targets[rows]
        sizes, log_determinants = np.abs(misses).sum(axis=1), log_abs_determinants(jacobians)
        closer = (sizes < least_miss[rows]) & np.isfinite(log_determinants)
        moves[rows[~closer]] *= _DAMPING

        rows = rows[closer]
        x[rows] -= moves[rows]
        least_miss[rows], log_jacobian[rows] = sizes[closer], log_determinants[closer]
        moves[rows] = np.linalg.solve(jacobians[closer], misses[closer, :, None])[..., 0]
        allowed = _TOLERANCE * np.maximum(1, np.abs(x[rows]))
        solved[rows] = (np.abs(moves[rows]) <= allowed).all(axis=1)
    # The last move is too small to change the Jacobian, and it squares the error in x.
    return Roots(np.where(solved[:, None], x - moves, x), log_jacobian, solved)


def log_abs_determinants(matrices: np.ndarray) -> np.ndarray:
    """log |det| of each matrix in a stack; not finite for one that is singular or holds NaN."""
    with np.errstate(invalid="ignore"):
        return np.linalg.slogdet(matrices).logabsdet
