"""A triangular map in the user's own bounded coordinates, where a ridge may be straight.

The probit and the log bend such a ridge everywhere, and draw each of its ends out into a funnel.
"""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy import special

from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.triangular import Triangular, row_sums

_FAR = -30.0  # below this, the softplus is the exponential to rounding


@dataclass(frozen=True, eq=False)
class SoftWalls:
    """Flat coordinates y, which are those of the unit box except within about `widths` of a wall.

    There they go on to infinity: the box's coordinate is w softplus(y / w), and for an interval
    that less w softplus((y - 1) / w). Logs keep points that are very close to a wall apart.
    """

    intervals: np.ndarray
    half_lines: np.ndarray
    widths: np.ndarray

    def to_flat(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The y of points on R^dim, and the log Jacobian of the way back."""
        y, probits = u.copy(), u[:, self.intervals]
        t = _inverse_softplus(u[:, self.half_lines] - np.log(self.widths[self.half_lines]))
        y[:, self.half_lines] = t * self.widths[self.half_lines]
        widths, log_v = self.widths[self.intervals], special.log_ndtr(-np.abs(probits))
        t = _inverse_softplus(log_v - np.log(widths)) - np.log(-np.expm1(np.expm1(log_v) / widths))
        y[:, self.intervals] = np.where(probits > 0, 1 - widths * t, widths * t)
        return y, self._log_jacobian(y, u)

    def from_flat(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse, with its log Jacobian."""
        u, widths = y.copy(), self.widths[self.half_lines]
        u[:, self.half_lines] = _log_softplus(y[:, self.half_lines] / widths) + np.log(widths)
        widths, own = self.widths[self.intervals], y[:, self.intervals]
        t = np.minimum(own, 1 - own) / widths
        t += np.log(-np.expm1(-1 / widths)) - np.log1p(np.exp(t - 1 / widths))
        depths = special.ndtri_exp(_log_softplus(t) + np.log(widths))
        u[:, self.intervals] = np.where(own > 0.5, -depths, depths)
        return u, self._log_jacobian(y, u)

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        """The log Jacobian of the step into the box: 0 well inside it, and far less outside."""
        t, lengths = y / self.widths, 1 / self.widths[self.intervals]
        lower = special.log_expit(t[:, self.intervals | self.half_lines])
        upper = special.log_expit(lengths - t[:, self.intervals]) + np.log(-np.expm1(-lengths))
        return row_sums(lower) + row_sums(upper)

    def _log_jacobian(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        probits = u[:, self.intervals] ** 2 / 2 + LOG_ROOT_TWO_PI
        return self.log_slope(y) + row_sums(probits) - row_sums(u[:, self.half_lines])


@dataclass(frozen=True, eq=False)
class Flattened(Triangular):
    """`inner` maps to the flat coordinates of `walls`; in NumPy only.

    The inherited fields just outline the image with a Gaussian, for steps and distances.
    """

    inner: Triangular = field(kw_only=True)
    walls: SoftWalls = field(kw_only=True)

    @classmethod
    def of(cls, outline: Triangular, inner: Triangular, walls: SoftWalls) -> "Flattened":
        inherited = {own.name: getattr(outline, own.name) for own in fields(Triangular)}
        return cls(**inherited, inner=inner, walls=walls)

    @property
    def is_affine(self) -> bool:
        return False

    def forward(self, z: Any) -> tuple[Any, Any]:
        y, log_jacobian = self.inner.forward(z)
        x, outer = self.walls.from_flat(y)
        return x, log_jacobian + outer

    def inverse(self, x: Any) -> tuple[Any, Any]:
        y, outer = self.walls.to_flat(x)
        z, log_jacobian = self.inner.inverse(y)
        return z, log_jacobian + outer


def _log_softplus(t: np.ndarray) -> np.ndarray:
    return np.where(t < _FAR, t, np.log(np.logaddexp(0, np.maximum(t, _FAR))))


def _inverse_softplus(log_value: np.ndarray) -> np.ndarray:
    value = np.exp(np.maximum(log_value, _FAR))
    return np.where(log_value < _FAR, log_value, value + np.log(-np.expm1(-value)))
