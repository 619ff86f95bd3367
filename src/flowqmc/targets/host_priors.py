"""The priors that JAX cannot evaluate, such as SciPy's, and their gradients by differences."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flowqmc.targets.parameters import PRIOR_CHUNK, Parameter
from flowqmc.targets.support import Support

_STEP = 1e-5  # as a share of the prior's own spread
_SMALLEST_STEP = 1e-13  # as a share of the coordinate, which rounding must not absorb
_BLOCK_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False)
class HostPriors:
    """The part of the log prior that the log factor of `support` leaves out."""

    support: Support

    def log_prob(self, values: Any) -> np.ndarray | float:
        """The sum of those priors at a batch of values."""
        return sum(_terms(p, values[name]).sum(axis=1) for name, p in self._parameters.items())

    def gradient(self, u: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values at points (n, dim), and their central differences on R^dim."""
        rows = max(_BLOCK_ELEMENTS // self._moves.size, 1)
        blocks = [self._differences(u[i : i + rows], cuts) for i in range(0, len(u), rows)]
        log_prior, gradient = map(np.concatenate, zip(*blocks, strict=True))
        return log_prior, gradient

    def _differences(self, u: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One call of each prior, at all points and their neighbours."""
        steps = np.maximum(_STEP * self._spreads, _SMALLEST_STEP * np.abs(u))
        offsets = self._moves[:, None] * steps
        points = np.concatenate([u[None], u + offsets, u - offsets])
        values = self.support.constrain(points.reshape(-1, u.shape[1]), cuts)[0]
        log_prior, rises = np.zeros(len(u)), np.zeros(u.shape)
        with np.errstate(all="ignore"):
            for name, parameter in self._parameters.items():
                terms = _terms(parameter, values[name]).reshape(len(points), len(u), -1)
                above, below = terms[1:].reshape(2, len(offsets), len(u), -1)
                rise = (above - below)[: parameter.dim if parameter.joint else 1]
                columns = self.support.space.coordinates[name]
                rises[:, columns] = rise[:, :, 0].T if parameter.joint else rise[0]
                log_prior += terms[0].sum(axis=1)
            return log_prior, rises / ((u + steps) - (u - steps))

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        return {name: p for name, p in self.support.space.parameters.items() if p.host_log_prior}

    @cached_property
    def _moves(self) -> np.ndarray:
        """Which coordinates each difference moves. Independent ones can all move at once."""
        count = max(p.dim if p.joint else 1 for p in self._parameters.values())
        moves = np.zeros((count, self.support.space.dim))
        for name, parameter in self._parameters.items():
            own = np.eye(parameter.dim) if parameter.joint else np.ones((1, parameter.dim))
            moves[: len(own), self.support.space.coordinates[name]] = own
        return moves

    @cached_property
    def _spreads(self) -> np.ndarray:
        """The prior's interquartile range in each coordinate; at most 1 in transformed ones."""
        spreads, rng = np.ones(self.support.space.dim), np.random.default_rng(0)
        for name, parameter in self._parameters.items():
            with np.errstate(all="ignore"):
                draws = parameter.unconstrain(parameter.draw(PRIOR_CHUNK // 8, rng))
                spread = np.ptp(np.percentile(draws, [25, 75], axis=0), axis=0)
            most = np.inf if np.isinf(parameter.box.bounds).all() else 1.0
            is_usable = (spread > 0) & (spread < most)
            spreads[self.support.space.coordinates[name]] = np.where(is_usable, spread, 1.0)
        return spreads


def _terms(parameter: Parameter, values: np.ndarray) -> np.ndarray:
    """The log prior of each value: one column if it is joint, and else one for each element."""
    assert parameter.host_log_prior is not None
    with np.errstate(all="ignore"):
        return np.reshape(parameter.host_log_prior(values), (len(values), -1))
