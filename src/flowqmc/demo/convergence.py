"""Error against the number of points, for the paper's four estimators and for `integrate`.

FM-MC and FM-QMC average over the images of independent or Sobol' points, and so keep the error of
the learned map. FM-ISMC and FM-ISQMC weight those same images, and self-normalise.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flowqmc.errors import UnreliableResultWarning
from flowqmc.execution.chunks import chunk_size, in_chunks
from flowqmc.fitting.method import Method
from flowqmc.integration.integrate import integrate
from flowqmc.maps.transport import Transport
from flowqmc.points import PointSet, cube_points
from flowqmc.problems import Problem
from flowqmc.targets.target import Target

PAPER_METHOD = Method.paper(subspace=True, stepper="midpoint", steps=8, training_steps=20_000)
"""The paper's choices, except that above 3-D the flow skips the Gaussian directions: a million
dense 30-D Jacobians would take many minutes."""

_BLOCK = 2**16
_ROUND_OFF = 1e-13


@dataclass(frozen=True, eq=False)
class Curve:
    """The RMSEs of E[x] and E[x²], of shape (2, sizes), from replicates of each size."""

    sizes: np.ndarray
    rmse: np.ndarray

    @property
    def slopes(self) -> np.ndarray:
        """The two fitted slopes of log RMSE against log N; NaN where all is round-off."""
        slopes = np.full(2, np.nan)
        for moment, rmse in enumerate(self.rmse):
            if (kept := rmse > _ROUND_OFF).sum() > 1:
                slopes[moment] = np.polyfit(np.log(self.sizes[kept]), np.log(rmse[kept]), 1)[0]
        return slopes

    def last(self, count: int) -> "Curve":
        """The curve at its largest sizes alone."""
        return Curve(self.sizes[-count:], self.rmse[:, -count:])


def moments(x: Any) -> jax.Array:
    """The paper's integrand: x and x², stacked."""
    return jnp.stack([x, x**2])


def moment_rmse(problem: Problem, estimates: np.ndarray, unit: Any = 1.0) -> np.ndarray:
    """The RMSEs (..., 2) of estimates (replicates, ..., 2, dim) of the `moments` of x / `unit`.

    Each is the root of the mean, over replicates, of the squared Euclidean error.
    """
    errors = estimates - np.stack([problem.mean, problem.second_moment])
    errors /= np.asarray(unit) ** np.array([[1], [2]])
    return np.sqrt(np.square(errors).sum(axis=-1).mean(axis=0))


def paper_curves(
    problem: Problem,
    transport: Transport,
    points: PointSet,
    sizes: Sequence[int],
    replicates: int,
    seed: int,
) -> dict[str, Curve]:
    """The unweighted and the weighted estimator on one kind of points, under the paper's names.

    `transport` has one component, as from `PAPER_METHOD`, and `sizes` increase.
    """
    if len(transport.strata) != 1:
        raise ValueError(f"the paper's estimators need one chart, got {len(transport.strata)}")
    log_density = jax.jit(jax.vmap(problem.log_density))
    estimates = np.array(
        [
            _estimates(problem, log_density, transport, points, sizes, (seed, replicate))
            for replicate in range(replicates)
        ]
    )
    plain, weighted = moment_rmse(problem, estimates).transpose(1, 2, 0)
    kind = "MC" if points == "random" else "QMC"
    return {
        f"FM-{kind}": Curve(np.array(sizes), plain),
        f"FM-IS{kind}": Curve(np.array(sizes), weighted),
    }


def integrate_curve(
    problem: Problem,
    target: Target,
    transport: Transport,
    sizes: Sequence[int],
    replicates: int,
    seed: int,
) -> Curve:
    """The errors of `integrate` with a fitted transport, at each size that it allows."""
    sizes = [n for n in sizes if n >= transport.fewest_points]
    rmse = []
    # The smallest runs may fail the checks, but here the truth is the judge.
    with warnings.catch_warnings(action="ignore", category=UnreliableResultWarning):
        for n in sizes:
            result = integrate(
                target,
                moments,
                seed=seed,
                n=n,
                replicates=replicates,
                transport=transport,
                progress=False,
            )
            rmse.append(moment_rmse(problem, result.replicate_means))
    return Curve(np.array(sizes), np.transpose(rmse))


def _estimates(
    problem: Problem,
    log_density: Callable[[Any], Any],
    transport: Transport,
    points: PointSet,
    sizes: Sequence[int],
    seed: tuple[int, ...],
) -> np.ndarray:
    """One replicate's moments, of shape (sizes, unweighted or weighted, 2, dim)."""
    ends = np.union1d(sizes, np.arange(_BLOCK, sizes[-1], _BLOCK))
    sums = np.zeros((3, 2, problem.dim))  # of x⁰, x¹ and x², without weights and with them
    estimates = []
    for start, stop in zip([0, *ends[:-1]], ends, strict=True):
        mapped = transport.push(0, cube_points(points, problem.dim, start, stop, [seed])[0])
        log_p = in_chunks(log_density, mapped.points, chunk_size(problem.dim))
        weights = mapped.sign * np.exp(mapped.log_weights(log_p) - problem.log_evidence)
        both = np.stack([np.ones_like(weights), weights])
        sums += [both @ mapped.points**power for power in range(3)]
        if stop in sizes:
            estimates.append((sums[1:] / sums[0]).swapaxes(0, 1))
    return np.array(estimates)
