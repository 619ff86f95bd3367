"""A box's transform in NumPy, for steps and distances in the user's own coordinates.

Ridges and peaks that are straight or round there are bent by the probit and the log.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from flowqmc.maps.box import LOG_ROOT_TWO_PI


class UnitBox(NamedTuple):
    """Which coordinates map to (0, 1) and which to (0, inf); the others stay as they are."""

    intervals: np.ndarray
    half_lines: np.ndarray

    @property
    def is_unbounded(self) -> bool:
        return not (self.intervals.any() or self.half_lines.any())

    def constrain(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points (n, dim) in the box, and the log of each coordinate's derivative."""
        x, log_slopes = u.copy(), np.zeros(u.shape)
        probits, logs = u[:, self.intervals], u[:, self.half_lines]
        x[:, self.intervals], x[:, self.half_lines] = special.ndtr(probits), np.exp(logs)
        log_slopes[:, self.intervals] = -(probits**2) / 2 - LOG_ROOT_TWO_PI
        log_slopes[:, self.half_lines] = logs
        return x, log_slopes

    def unconstrain(self, x: np.ndarray) -> np.ndarray:
        """The inverse, which is not finite outside the box."""
        u = x.copy()
        u[:, self.intervals] = special.ndtri(x[:, self.intervals])
        u[:, self.half_lines] = np.log(x[:, self.half_lines])
        return u
