"""Comparing the user's gradient with differences of the log density.

Kinks, walls and rounding spoil a difference, but not in the same way at every step and every point.
So a derivative is wrong only if differences agree with each other and not with it, at two points.
"""

from typing import TYPE_CHECKING

import numpy as np

from flowqmc.errors import DensityError
from flowqmc.targets.calls import describe, rows_of
from flowqmc.targets.outputs import Layout

if TYPE_CHECKING:
    from flowqmc.targets.density import Density

_POINTS = 4
_MOST_COORDINATES = 256
_STEPS = np.array([1e-1, 1e-2, 1e-3, 1e-4, 1e-5])  # in standard deviations of the mass
_TOLERANCE = 0.02  # as a share of the slope, or of one nat per standard deviation if that is more
_BUDGET_SHARE = 0.1


def check_gradient(density: "Density", u: np.ndarray) -> bool:
    """Raise if the user's gradient is wrong at some of the points `u`, which lie in the mass.

    Returns False if there are too few points or evaluations left to tell.
    """
    u = np.unique(u, axis=0)
    checked = _coordinates_to_check(density.dim)
    affordable = 2 * _POINTS * len(checked) < _BUDGET_SHARE * density.budget.evaluations_left
    if not affordable or len(u) < 2 or not (spreads := u.std(axis=0)).all():
        return False
    u = u[np.linspace(0, len(u) - 1, min(len(u), _POINTS)).astype(int)]
    comparison = _Comparison(density, u, spreads)
    rows, columns = np.repeat(np.arange(len(u)), len(checked)), np.tile(checked, len(u))
    # One step clears nearly every derivative that is right.
    _, (given,), (found,), _ = comparison.at(rows, columns, _STEPS[[len(_STEPS) // 2]])
    doubtful = ~(np.abs(given - found) <= _TOLERANCE * _size(found))
    if doubtful.any():
        comparison.judge(rows[doubtful], columns[doubtful])
    return True


def _coordinates_to_check(dim: int) -> np.ndarray:
    """All; or in a large model those at both ends, where globals tend to be, and some others."""
    if dim <= _MOST_COORDINATES:
        return np.arange(dim)
    count = _MOST_COORDINATES // 8
    return np.unique(
        np.r_[:count, dim - count : dim, np.linspace(0, dim - 1, 2 * count, dtype=int)]
    )


class _Comparison:
    """The user's slopes at points `u`. Slopes are compared in nats per standard deviation."""

    def __init__(self, density: "Density", u: np.ndarray, spreads: np.ndarray) -> None:
        self._density, self._u, self._spreads = density, u, spreads
        model = density.model
        assert model.user_gradient is not None
        self._values = model.support.constrain(u, density.cuts)[0]
        self._heights = density.evaluate(u).user_log_density
        called = model.user_gradient(self._values, density.budget.deadline)
        density.budget.evaluations += called.calls
        # What raises where the density has a value is the gradient.
        if called.failure is not None and np.any(called.raised & np.isfinite(self._heights)):
            raise called.failure
        self._slopes = model.slopes_in(called, len(u))

    def at(
        self, rows: np.ndarray, columns: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Differences at each of the `steps`, for the points `rows` along the axes `columns`.

        Returns how the user's point moves, the slope that the gradient gives along that, the
        central difference, and the gap between the one-sided ones.
        """
        density, shape = self._density, (2, len(steps), len(rows))
        offsets = (
            steps[:, None, None] * self._spreads * (columns[:, None] == np.arange(density.dim))
        )
        points = (self._u[rows] + np.stack([offsets, -offsets])).reshape(-1, density.dim)
        above, below = density.evaluate(points).user_log_density.reshape(shape)
        values = density.model.support.constrain(points, density.cuts)[0]
        ahead, behind = Layout.of(values).flatten(values).reshape(*shape, -1)
        lengths = 2 * steps[:, None]
        moves = (ahead - behind) / lengths[..., None]
        given = np.where(moves != 0, moves * self._slopes[rows], 0).sum(axis=-1)
        # Rounding counts as a gap, so that no difference is trusted beyond it.
        rounding = 2 * np.maximum(density.resolution, np.spacing(np.abs(self._heights[rows])))
        gaps = np.abs(above + below - 2 * self._heights[rows]) + rounding
        return moves, given, (above - below) / lengths, 2 * gaps / lengths

    def judge(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Raise if some of these derivatives are wrong, by differences at all steps."""
        moves, given, found, gaps = self.at(rows, columns, _STEPS)
        misses = np.where(np.isfinite(given), np.abs(given - found), np.inf)
        # A difference is as uncertain as its gap, and its change from the step before.
        doubts = np.nan_to_num(gaps[1:] + 10 * np.abs(np.diff(found, axis=0)), nan=np.inf)
        best = 1 + doubts.argmin(axis=0), np.arange(len(rows))
        doubt, size, miss = doubts.min(axis=0), _size(found[best]), misses[best]
        is_clear = (doubt < size / 2) & (miss > np.maximum(2 * doubt, _TOLERANCE * size))
        is_wrong = is_clear & ~np.any(misses < miss / 2, axis=0)
        counts = np.bincount(columns[is_wrong], minlength=1)
        if counts.max() < 2:
            return
        case = np.flatnonzero(is_wrong & (columns == counts.argmax()))[0]
        move = moves[best][case]
        element = int(np.abs(move).argmax())
        label = Layout.of(self._values, self._density.target.names).label(element)
        raise DensityError(
            f"the gradient is wrong in {label}: it gives {given[best][case] / move[element]:.6g} "
            f"where differences give {found[best][case] / move[element]:.6g}, at "
            f"{describe(rows_of(self._values, rows[case]))}. It must be the derivative of your own "
            "function by its argument, with nothing added for bounds or for a dict of priors"
        )


def _size(slopes: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(slopes), 1)
