"""Base distributions: the first map, from the unit cube to R^d."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.hyperbolic import arcsinh

BaseName = Literal["normal", "logistic"]

_LOGISTIC_SCALE = math.sqrt(3) / math.pi


@dataclass(frozen=True, eq=False)
class Base:
    """Independent coordinates y = scale * sinh(tail * b) / tail, for b of unit variance.

    `tail = 0` leaves b normal or logistic. A positive value turns the first into a law with
    log-normal tails, and the second into one with power-law tails.
    """

    kind: BaseName
    scale: np.ndarray
    tail: np.ndarray

    @classmethod
    def standard(cls, kind: BaseName, dim: int) -> "Base":
        """The base with unit variance in every direction."""
        return cls(kind, np.ones(dim), np.zeros(dim))

    def widened(self, factor: float) -> "Base":
        """This base, stretched by `factor`."""
        return replace(self, scale=self.scale * factor)

    def from_cube(self, cube: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images of points (n, dim) of the open unit cube, and their log densities."""
        if self.kind == "normal":
            b = special.ndtri(cube)
            log_density = -0.5 * np.einsum("ij,ij->i", b, b) - len(self.scale) * LOG_ROOT_TWO_PI
        else:
            left, right = np.log(cube), np.log(1 - cube)
            b = _LOGISTIC_SCALE * (left - right)
            log_density = (left + right) @ np.ones_like(self.scale)
            log_density -= len(self.scale) * np.log(_LOGISTIC_SCALE)
        if self.tail.any():
            tail = np.maximum(self.tail, 1e-10)  # gives the limit at zero, without a branch
            b = np.sinh(tail * b)
            log_density -= np.log1p(b * b) @ np.full_like(self.scale, 0.5)
            b /= tail
        return b * self.scale, log_density - np.log(self.scale).sum()

    def log_densities(self, y: np.ndarray) -> np.ndarray:
        """The log density of each coordinate of `y`, in its shape and its precision."""
        scale = self.scale.astype(y.dtype)
        b, log_slope = y / scale, np.log(scale)
        if self.tail.any():
            # The quick arcsinh needs a larger floor, which changes a density by about 1e-8.
            tail = np.maximum(self.tail, 1e-4).astype(y.dtype)
            b *= tail
            log_slope, b = log_slope + 0.5 * np.log(1 + b * b), arcsinh(b) / tail
        if self.kind == "normal":
            return -0.5 * b**2 - LOG_ROOT_TWO_PI - log_slope
        size = np.abs(b) / _LOGISTIC_SCALE
        return -size - 2 * np.log1p(np.exp(-size)) - math.log(_LOGISTIC_SCALE) - log_slope
