"""A fitted, normalised distribution."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, overload

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.checks import check_count
from flowqmc.density.batches import in_batches
from flowqmc.density.coordinates import Coordinates
from flowqmc.density.solver import Solver
from flowqmc.fields.continuous import solve_to_noise
from flowqmc.fields.descent import History
from flowqmc.fields.steppers import StepperName
from flowqmc.maps.base import Base
from flowqmc.points import PointSet, cube_points
from flowqmc.storage.format import Saveable

# Points farther out than this, in standard deviations, would overflow float32 in the network.
_FARTHEST = 1e4


@dataclass(frozen=True, eq=False, repr=False)
class Flow(Saveable):
    """Normal noise, carried by fixed ODE steps and then mapped into the bounds.

    `log_prob` is the density of exactly the map that `sample` applies. Both take and return NumPy
    arrays in the user's units. Make one with `fit_density` or `ConditionalFlow.given`.
    """

    solver: Solver
    coordinates: Coordinates
    noise_scale: float
    history: History

    @property
    def bounds(self) -> np.ndarray:
        """The (lower, upper) pair of each coordinate, shaped (dim, 2)."""
        return self.coordinates.box.bounds

    @property
    def dim(self) -> int:
        """The length of a point."""
        return len(self.bounds)

    @overload
    def sample(
        self, n: int, *, seed: int = 0, points: PointSet = ..., with_log_prob: Literal[False] = ...
    ) -> np.ndarray: ...
    @overload
    def sample(
        self, n: int, *, seed: int = 0, points: PointSet = ..., with_log_prob: Literal[True]
    ) -> tuple[np.ndarray, np.ndarray]: ...
    def sample(
        self, n: int, *, seed: int = 0, points: PointSet = "random", with_log_prob: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Draws of shape (n, dim), strictly inside the bounds.

        Args:
            points: "random" for independent draws. "sobol" and "lattice" spread them evenly, which
                makes averages more accurate; `n` should then be a power of two.
            with_log_prob: return the pair of the draws and their log densities.
        """
        z, log_base = self._noise(n, seed, points)
        if not with_log_prob:
            return self.coordinates.to_user(self.solver.forward(z))[0]
        y, log_jacobian = self.solver.forward_with_log_jacobian(z)
        x, log_fixed_jacobian = self.coordinates.to_user(y)
        return x, log_base - log_jacobian - log_fixed_jacobian

    def log_prob(self, x: ArrayLike) -> np.ndarray:
        """The log density at points (..., dim); -inf outside the bounds."""
        return self._log_density(x, self.solver.inverse_with_log_jacobian)

    def continuous_log_prob(
        self, x: ArrayLike, *, tolerance: float = 1e-5, probes: int | None = None, seed: int = 0
    ) -> np.ndarray:
        """The log density of the continuous flow, which the fixed steps approximate.

        This is not the density of the draws, so it must not be used in importance weights.

        Args:
            tolerance: the relative and absolute tolerance of the adaptive solver.
            probes: estimate the divergence by Hutchinson's trace with this many random probes
                per point, which is cheaper in high dimensions. By default it is exact.
        """
        if not tolerance > 0:
            raise ValueError(f"tolerance must be positive, got {tolerance}")

        def to_noise(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            signs = None
            if probes is not None:
                shape = (len(y), check_count("probes", probes, 1), y.shape[1])
                signs = np.random.default_rng(seed).choice([-1.0, 1.0], shape)
            problem = self.solver.field, self.solver.context, np.float32(tolerance)
            z, log_volume = in_batches(_solve, problem, (y, signs), 1 + (probes or y.shape[1]))
            return z, -log_volume

        return self._log_density(x, to_noise)

    def trajectories(self, n: int, *, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The times of the steps, and the paths (times, n, dim) that end in `sample(n, seed=)`."""
        z, _ = self._noise(n, seed, "random")
        states = [self.solver.forward(z, taken) for taken in range(self.solver.steps + 1)]
        return self.solver.times, np.stack([self.coordinates.to_user(y)[0] for y in states])

    def with_steps(self, steps: int, stepper: StepperName = "rk4") -> "Flow":
        """The same field under other steps. Too few of them fold the map and spoil `log_prob`."""
        if stepper not in get_args(StepperName):
            raise ValueError(f"stepper must be one of {get_args(StepperName)}, got {stepper!r}")
        solver = replace(self.solver, steps=check_count("steps", steps, 1), stepper=stepper)
        return replace(self, solver=solver)

    def __repr__(self) -> str:
        return f"Flow(dim={self.dim}, {self.solver.steps} {self.solver.stepper} steps)"

    @property
    def _base(self) -> Base:
        return Base.standard("normal", self.coordinates.box.dim).widened(self.noise_scale)

    def _noise(self, n: int, seed: int, points: PointSet) -> tuple[np.ndarray, np.ndarray]:
        stream = [(check_count("seed", seed, 0),)]
        cube = cube_points(points, self.coordinates.box.dim, 0, check_count("n", n, 0), stream)
        return self._base.from_cube(cube[0])

    def _log_density(self, x: ArrayLike, to_noise: Any) -> np.ndarray:
        x = np.asarray(x, float)
        if self.dim == 1 and x.ndim < 2 and x.shape != (1,):
            x = x[..., None]
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"expected points of shape (..., {self.dim}), got {x.shape}")
        if np.isnan(x).any():
            raise ValueError(f"{np.isnan(x).any(axis=-1).sum()} of the points hold NaN")
        inside = self.coordinates.box.contains(x) & np.isfinite(x).all(axis=-1)
        y = np.clip(np.nan_to_num(self.coordinates.from_user(x[inside])), -_FARTHEST, _FARTHEST)
        z, log_jacobian = to_noise(y)
        log_density = np.full(x.shape[:-1], -np.inf)
        log_density[inside] = (
            self._base.log_densities(z).sum(axis=1) - log_jacobian - self.coordinates.to_user(y)[1]
        )
        return log_density[()]


def _solve(problem: tuple[Any, Any, Any], row: tuple[Any, Any]) -> Any:
    (field, context, tolerance), (y, signs) = problem, row
    return solve_to_noise(field, y, context, signs, tolerance)
