"""The directions in which whitened draws are least like a Gaussian, whatever the user's axes."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from flowqmc.fitting.conditional import SINGLE

_MOST_ITERATIONS = 60
_FUNNEL_SHARE = 0.1  # of the variance of the log of the squared radius
_TANH_VARIANCE, _HYPOT_VARIANCE = 0.06, 0.15  # about those of the two contrasts under a normal


class Directions(NamedTuple):
    """Orthonormal columns, of which the first `active` have marginals that are not normal."""

    axes: np.ndarray
    active: int


def independent_directions(y: np.ndarray, weights: np.ndarray) -> Directions:
    """Independent component analysis, which undoes any rotation of a product of densities."""
    dim, squares = y.shape[1], np.einsum("ij,ij->i", y, y)
    axes = np.linalg.eigh((y.T * (weights * np.log1p(squares))) @ y)[1]
    strengths, y, weights = np.zeros(dim), y.astype(SINGLE), weights.astype(SINGLE)
    weighted = y.T * weights
    for _ in range(_MOST_ITERATIONS):
        scores, slopes, strengths = _scores(y @ axes.astype(SINGLE), weights)
        left, _, right = np.linalg.svd(weighted @ scores - axes * slopes)
        axes, before = left @ right, axes
        if strengths @ (1 - np.abs((axes * before).sum(axis=0))) < 1e-5 * strengths.sum():
            break
    order = np.argsort(-strengths, kind="stable")
    # The search itself finds about this much in the noise of a Gaussian sample.
    active = int(np.sum(strengths > 8 * (dim + 8) * (weights @ weights)))
    return Directions(axes[:, order], active)


def bending_directions(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The principal axes of the third moments, as columns: those of parabolas, for instance.

    A direction that only bends others has a normal marginal, so the analysis above is blind to it.
    """
    gram = np.zeros((y.shape[1], y.shape[1]))
    for column in y.T:
        moments = (y.T * (weights * column)) @ y
        gram += moments @ moments
    return np.linalg.eigh(gram)[1][:, ::-1]


def funnel_directions(y: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """The direction that sets the spread of the others, and then those, the least affected first.

    None if no direction accounts for much of that spread.
    """
    others, axis = y, np.zeros(y.shape[1])
    for _ in range(3):
        sizes = np.log(np.einsum("ij,ij->i", others, others) + 1e-12)
        sizes -= weights @ sizes
        slopes = (weights * sizes) @ y
        if not slopes @ slopes > _FUNNEL_SHARE * (weights @ sizes**2):
            return None
        axis = slopes / np.linalg.norm(slopes)
        others = y - np.outer(y @ axis, axis)
    rest = linalg.null_space(axis[None])
    effects, turn = np.linalg.eigh(rest.T @ (y.T * (weights * np.tanh(y @ axis))) @ y @ rest)
    return np.column_stack([axis, rest @ turn[:, np.argsort(np.abs(effects))]])


def _scores(s: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column, an estimate of its score beyond a normal's, its mean slope, and its size.

    By Stein's identity, E[s g(s) - g'(s)] is the coefficient of a function g in that score.
    """
    odd, even = np.tanh(1.5 * s), np.sqrt(1 + s * s)
    odd_slope, even_slope = 1.5 * (1 - weights @ (odd * odd)), weights @ (s / even)
    a, b = weights @ (s * odd) - odd_slope, weights @ (s * even) - even_slope
    c, d = a / _TANH_VARIANCE, b / _HYPOT_VARIANCE
    return c * odd + d * even, c * odd_slope + d * even_slope, a * c + b * d
