"""Short Hamiltonian chains that find typical points of a large model, whose mode may be far off."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowqmc.fitting.chains import leapfrog
from flowqmc.fitting.search import NoSupport
from flowqmc.targets.density import Density

CHAINS = 8

_WINDOWS = 6, 8, 12, 16, 24  # iterations between changes of the mass matrix
_LEAPFROG_STEPS = 12
_ACCEPTANCE = 0.75
_STARTS_TRIED = 256


class Typical(NamedTuple):
    """Points (states, chains, dim) where the mass is, and each coordinate's conditional scale."""

    states: np.ndarray
    scales: np.ndarray

    @property
    def points(self) -> np.ndarray:
        return self.states.reshape(-1, self.states.shape[-1])

    @property
    def spreads(self) -> np.ndarray:
        return np.maximum(self.points.std(axis=0), self.scales)


def typical_of(density: Density, draws: np.ndarray) -> Typical | None:
    """From draws that the user has; None if they are too few to tell the scales."""
    heights, gradients = density.gradient(draws)
    rows = np.flatnonzero(heights > -np.inf)
    if len(np.unique(heights[rows])) < 4 * CHAINS:
        return None
    rows = rows[: len(rows) // CHAINS * CHAINS].reshape(-1, CHAINS)
    return Typical(draws[rows], _conditional_scales(gradients[rows]))


def warmed_up(density: Density, known: np.ndarray | None, rng: np.random.Generator) -> Typical:
    """By chains from the `known` points, or else from around the centre of the prior."""
    points = starts(density, known, rng)
    heights, gradients = density.gradient(points)
    metric = 1 / np.maximum(np.sqrt(np.median(np.abs(gradients), axis=0)), 1)
    log_steps, states, slopes = np.full(CHAINS, -2.5), [], []
    for iterations in _WINDOWS:
        states, slopes, factor = [], [], sparse.diags_array(metric).tocsr()
        for turn in range(iterations):
            steps = np.exp(log_steps + 0.3 * rng.normal(size=CHAINS))[:, None]
            new = leapfrog(density, points, gradients, factor, steps, _LEAPFROG_STEPS, rng)
            log_ratios = np.nan_to_num(new.log_density - heights + new.log_correction, nan=-np.inf)
            moves = -rng.exponential(size=CHAINS) < log_ratios
            points = np.where(moves[:, None], new.points, points)
            heights = np.where(moves, new.log_density, heights)
            gradients = np.where(moves[:, None], new.gradients, gradients)
            log_steps += (np.exp(log_ratios.clip(max=0)) - _ACCEPTANCE) * 2 / (1 + turn / 4) ** 0.5
            states.append(points)
            slopes.append(gradients)
        # The geometric mean of the marginal and the conditional scale settles within a few draws.
        later = slice(iterations // 3, None)
        spreads = np.median(np.std(states[later], axis=0), axis=0)
        found = np.sqrt(spreads * _conditional_scales(np.array(slopes[later])))
        log_steps += np.log(np.median(metric / np.where(found > 0, found, metric))).clip(-1, 1)
        metric = np.where(found > 0, found, metric)
    later = slice(len(states) // 3, None)
    return Typical(np.array(states[later]), _conditional_scales(np.array(slopes[later])))


def _conditional_scales(gradients: np.ndarray) -> np.ndarray:
    """A chain that is stuck in the neck of a funnel must not set them."""
    return 1 / np.median(gradients.std(axis=0), axis=0).clip(1e-6, 1e12)


def starts(density: Density, known: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """One point of the support for each chain."""
    for _ in range(_STARTS_TRIED // (2 * CHAINS)):
        points = density.scatter(2 * CHAINS, rng) if known is None else known
        if known is None:  # a vague prior's draws lie where no chain could move
            centre = np.median(points, axis=0)
            points = np.tanh(centre / 2) * (np.abs(centre) < 4) + np.tanh(points - centre) / 2
        is_usable = np.isfinite(density.gradient(points)[1]).all(axis=1)
        if is_usable.any():
            return np.resize(points[is_usable], (CHAINS, density.dim))
        known = None
    raise density.failure or NoSupport(
        f"the density is zero or undefined at all {_STARTS_TRIED} points tried; pass a few points "
        "of its support as samples="
    )
