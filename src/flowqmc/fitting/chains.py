"""A population of short Markov chains, which move together in batches.

They only show the fit where to look, so their step sizes adapt all the time, and they need not
converge for an estimate to be right.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.targets.density import LogDensity
from flowqmc.weights import log_sum_exp

Constraint = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Says which points are allowed, given them and their log densities."""

_LEAPFROG_STEPS = 8


class _Proposal(NamedTuple):
    points: np.ndarray
    log_density: np.ndarray
    log_correction: np.ndarray | float  # the Hastings term


class Chains:
    """One chain from each of `points`, under `density`."""

    def __init__(
        self,
        density: LogDensity,
        points: np.ndarray,
        rng: np.random.Generator,
        with_gradients: bool,
    ) -> None:
        self.density, self.rng = density, rng
        self.points, self.log_density = points.copy(), density.log_prob(points)
        self.log_weights = np.full(len(points), -np.log(len(points)))
        self._kernels = [
            (self._autoregressive, 0.3),
            (self._differential, 0.3),
            (self._along_axis, 0.3),
        ]
        if not density.unit_box.is_unbounded:
            self._kernels.append((self._differential_in_box, 0.3))
        if with_gradients and density.differentiable:
            self._kernels.append((self._hamiltonian, 0.7))
        self._log_steps = np.full((len(self._kernels), len(points)), -0.7)
        self._log_steps[1:] -= np.log(density.dim) / 2

    @property
    def draws(self) -> Draws:
        """The present states."""
        return Draws(self.points.copy(), self.log_density.copy(), self.log_weights)

    def restart_at(self, rows: np.ndarray) -> None:
        """Replace the chains by copies of some of them, which share the weight of each."""
        self.log_weights = self.log_weights[rows] - np.log(np.bincount(rows)[rows])
        self.points, self.log_density = self.points[rows], self.log_density[rows]
        self._log_steps = self._log_steps[:, rows]

    def move(self, guide: Mixture, sweeps: int, allowed: Constraint | None = None) -> None:
        """Take `sweeps` Metropolis steps of each kind. `guide` is a fit to the density so far."""
        count = len(self.points)
        for _ in range(sweeps):
            for (propose, rate), log_steps in zip(self._kernels, self._log_steps, strict=True):
                # Varied sizes let a chain enter and leave places of another scale.
                steps = np.exp(log_steps + 0.5 * self.rng.normal(size=count))[:, None]
                new = propose(guide, steps)
                log_ratio = new.log_density - self.log_density + new.log_correction
                accepted = -self.rng.exponential(size=count) < log_ratio
                if allowed is not None and accepted.any():
                    accepted[accepted] = allowed(new.points[accepted], new.log_density[accepted])
                self.points[accepted] = new.points[accepted]
                self.log_density[accepted] = new.log_density[accepted]
                log_steps += 0.5 * (accepted - rate) + (accepted.mean() - rate)
                np.minimum(log_steps, 0.5, out=log_steps)

    def _autoregressive(self, guide: Mixture, steps: np.ndarray) -> _Proposal:
        """Preconditioned Crank-Nicolson in a component's own coordinates, which keeps the guide."""
        terms, steps = guide.log_terms(self.points), np.minimum(steps, 1)
        owners = np.argmax(terms + self.rng.gumbel(size=terms.shape), axis=0)
        noise, points = steps * self.rng.normal(size=self.points.shape), self.points.copy()
        for index in np.unique(owners):
            component, rows = guide.components[index], owners == index
            z = component.inverse(points[rows])[0]
            points[rows] = component.forward(np.sqrt(1 - steps[rows] ** 2) * z + noise[rows])[0]
        return self._at(points, log_sum_exp(terms) - guide.log_prob(points))

    def _differential(self, guide: Mixture, steps: np.ndarray) -> _Proposal:
        """A step along the difference of two chains, which needs no guide."""
        a, b = self.points[self.rng.integers(len(self.points), size=(2, len(self.points)))]
        return self._at(self.points + steps * (a - b), 0.0)

    def _differential_in_box(self, guide: Mixture, steps: np.ndarray) -> _Proposal:
        """The same in the user's coordinates, where a thin ridge may be straight."""
        box = self.density.unit_box
        x, log_slopes = box.constrain(self.points)
        a, b = x[self.rng.integers(len(x), size=(2, len(x)))]
        points = _finite(box.unconstrain(x + steps * (a - b)), self.points)
        has_moved = (points != self.points).any(axis=1)
        log_correction = (log_slopes - box.constrain(points)[1]).sum(axis=1)
        return self._at(points, np.where(has_moved, log_correction, -np.inf))

    def _along_axis(self, guide: Mixture, steps: np.ndarray) -> _Proposal:
        """A step in one coordinate, which can be long where a parameter has ceased to matter."""
        count, dim = self.points.shape
        spreads = np.linalg.norm(guide.components[int(np.argmax(guide.log_masses))].factor, axis=1)
        lengths = self.rng.normal(size=(count, 1)) * np.maximum(steps, self.rng.random((count, 1)))
        axes = np.eye(dim)[self.rng.integers(dim, size=count)]
        return self._at(self.points + 2 * lengths * spreads * axes, 0.0)

    def _hamiltonian(self, guide: Mixture, steps: np.ndarray) -> _Proposal:
        factor = guide.components[int(np.argmax(guide.log_masses))].factor
        gradients = self.density.gradient(self.points)[1]
        end = leapfrog(
            self.density, self.points, gradients, factor, steps, _LEAPFROG_STEPS, self.rng
        )
        return _Proposal(end.points, end.log_density, end.log_correction)

    def _at(self, points: np.ndarray, log_correction: np.ndarray | float) -> _Proposal:
        points = _finite(points, self.points)
        return _Proposal(points, self.density.log_prob(points), log_correction)


class Trajectory(NamedTuple):
    """The end of a Hamiltonian path. `log_correction` is the kinetic energy that it lost."""

    points: np.ndarray
    log_density: np.ndarray
    gradients: np.ndarray
    log_correction: np.ndarray


def leapfrog(
    density: LogDensity,
    starts: np.ndarray,
    gradients: np.ndarray,
    factor: Any,
    steps: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> Trajectory:
    """Take `count` steps from fresh momenta. `factor` is a root of the covariance, maybe sparse."""
    points, log_density = starts, np.empty(0)
    momentum = first = rng.normal(size=starts.shape)
    for _ in range(count):
        momentum = momentum + steps / 2 * (gradients @ factor)
        points = _finite(points + steps * (momentum @ factor.T), starts)
        log_density, gradients = density.gradient(points)
        momentum = momentum + steps / 2 * (gradients @ factor)
    return Trajectory(points, log_density, gradients, (first**2 - momentum**2).sum(axis=1) / 2)


def _finite(points: np.ndarray, before: np.ndarray) -> np.ndarray:
    """A chain whose proposal has overflowed stays where it is."""
    return np.where((np.abs(points) < 1e100).all(axis=1, keepdims=True), points, before)
