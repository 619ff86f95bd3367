"""The Gaussian that fits the locals at their mode, for each of a batch of globals."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from flowqmc.maps.conditional.band import Band, SketchedBand, cholesky, solve

Gradient = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Log densities and their gradients at points (n, dim)."""

_MOST_STEPS = 24
_SKETCH_ERROR = 0.5  # about twice the variance that it adds to the log weights
_DIFFERENCE = 1e-6  # in conditional standard deviations
_FIRST_REACH = 8.0  # the longest first step, in the same


@dataclass(frozen=True, eq=False)
class Conditionals:
    """The density as a function of the `local` coordinates of each of some `points`."""

    gradient: Gradient
    points: np.ndarray
    local: np.ndarray

    def take(self, rows: np.ndarray) -> "Conditionals":
        return replace(self, points=self.points[rows])

    def filled(self, x: np.ndarray) -> np.ndarray:
        """The points with locals `x` (..., n, locals)."""
        points = np.empty((*x.shape[:-1], self.points.shape[1]))
        points[:] = self.points
        points[..., self.local] = x
        return points

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities and their gradients by the locals."""
        values, gradients = self.gradient(self.filled(x).reshape(-1, self.points.shape[1]))
        return values.reshape(x.shape[:-1]), gradients.take(self.local, axis=1).reshape(x.shape)

    def curvatures(self, x: np.ndarray, slopes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Minus the Hessians at `x`, where the gradients are `slopes`, times some `vectors`."""
        return (slopes - self(x + _DIFFERENCE * vectors)[1]) / _DIFFERENCE


@dataclass(frozen=True, eq=False)
class Gaussians:
    """Centres, and Cholesky factors of the precisions, for each of the `conditionals`."""

    conditionals: Conditionals
    centres: np.ndarray
    factors: np.ndarray

    @property
    def log_volumes(self) -> np.ndarray:
        return -np.log(self.factors[:, :, 0]).sum(axis=1)

    def locals(self, whitened: np.ndarray) -> np.ndarray:
        return self.centres + solve(self.factors, whitened, transposed=True)

    def residual(self, whitened: np.ndarray) -> np.ndarray:
        """The density's score in whitened coordinates, less that of the Gaussian."""
        return solve(self.factors, self.conditionals(self.locals(whitened))[1]) + whitened


def laplace(
    conditionals: Conditionals, starts: np.ndarray, band: Band, scales: np.ndarray, slack: float
) -> Gaussians:
    """The Gaussians at the modes. A sketch is tested, since far out it may fail without a sign.

    Args:
        scales: the usual conditional standard deviations.
        slack: how far below its top the log density may be left.
    """
    if not isinstance(band, SketchedBand):
        return _newton(conditionals, starts, band, scales, slack, _MOST_STEPS)
    found = _newton(conditionals, starts, band, scales, slack, _MOST_STEPS // 3)
    signs = np.broadcast_to(np.sign(band.probes[0]), starts.shape)
    centres, factors, slopes = found.centres, found.factors, conditionals(found.centres)[1]
    products = conditionals.curvatures(centres, slopes, solve(factors, signs, transposed=True))
    errors = (solve(factors, products) - signs) ** 2 + solve(factors, slopes) ** 2
    if len(rows := np.flatnonzero(~(errors.sum(axis=1) < _SKETCH_ERROR))):
        whole = Band(band.mask, band.colours)
        again = laplace(conditionals.take(rows), centres[rows], whole, scales, slack)
        centres[rows], factors[rows] = again.centres, again.factors
    return found


def _newton(
    conditionals: Conditionals,
    starts: np.ndarray,
    band: Band,
    scales: np.ndarray,
    slack: float,
    most_steps: int,
) -> Gaussians:
    """Each row stops by itself, so that its Gaussian depends on its own globals alone.

    Where the search fails, the last Gaussian will do: that costs variance, and no bias.
    """
    x, usual = starts.copy(), scales**-2.0
    heights, slopes = conditionals(x)
    factors = np.zeros((len(x), *band.mask.shape))
    factors[:, :, 0] = 1 / scales
    steps = np.zeros(x.shape)
    # Each independent local's step may be cut by itself; otherwise that would turn the step.
    reach = np.full(len(x), _FIRST_REACH if band.mask.shape[1] == 1 else np.inf)
    moved = active = np.flatnonzero(np.isfinite(slopes).all(axis=1))
    for _ in range(most_steps):
        if not len(active):
            break
        if len(moved):
            own = conditionals.take(moved)
            products = own.curvatures(x[moved], slopes[moved], (band.directions * scales)[:, None])
            factors[moved] = cholesky(band.matrices(products, scales), usual)
            steps[moved] = solve(factors[moved], solve(factors[moved], slopes[moved]), True)
        limits = reach[active, None] * scales
        tried = steps[active].clip(-limits, limits)
        new_heights, new_slopes = conditionals.take(active)(x[active] + tried)
        is_better = (new_heights > heights[active] - slack) & np.isfinite(new_slopes).all(axis=1)
        moved, failed = active[is_better], active[~is_better]
        reach[moved] *= 4
        steps[failed] = tried[~is_better] / 3
        if len(moved):
            x[moved] += tried[is_better]
            heights[moved], slopes[moved] = new_heights[is_better], new_slopes[is_better]
            whitened = solve(factors[moved], slopes[moved])
            is_done = (whitened**2).sum(axis=1) < 2 * slack
            x[moved[is_done]] += solve(factors[moved], whitened, True)[is_done]
            moved = moved[~is_done]
        active = np.union1d(moved, failed)
    return Gaussians(conditionals, x, factors)
