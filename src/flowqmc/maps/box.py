"""The map from R^d onto a box whose sides may be infinite or of zero length."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from numpy.typing import ArrayLike
from scipy import special

LOG_ROOT_TWO_PI = 0.5 * float(np.log(2 * np.pi))


@dataclass(frozen=True, eq=False)
class Box:
    """Intervals go through the normal distribution function and half-lines through `exp`.

    A flat density on an interval thus becomes exactly a standard normal. A coordinate with equal
    bounds is held fixed and takes up no dimension.
    """

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_bounds(cls, bounds: ArrayLike) -> "Box":
        """The box with one (lower, upper) pair per coordinate; `None` leaves a side open."""
        pairs = np.array(bounds, dtype=object)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs):
            raise ValueError(
                f"bounds must hold one (lower, upper) pair per coordinate; got {bounds!r}"
            )
        lower = np.array([-np.inf if a is None else a for a in pairs[:, 0]], dtype=float)
        upper = np.array([np.inf if b is None else b for b in pairs[:, 1]], dtype=float)
        for index, (a, b) in enumerate(zip(lower, upper, strict=True)):
            if not a <= b or a == np.inf or b == -np.inf:
                raise ValueError(f"bounds[{index}] = ({a}, {b}) holds no number")
            if np.isfinite([a, b]).all() and b / 2 - a / 2 > np.finfo(float).max / 2:
                raise ValueError(f"bounds[{index}] = ({a}, {b}) is too wide; use infinite bounds")
        return cls(lower, upper)

    @classmethod
    def unbounded(cls, dim: int) -> "Box":
        """All of R^dim."""
        return cls(np.full(dim, -np.inf), np.full(dim, np.inf))

    @property
    def bounds(self) -> np.ndarray:
        """The (lower, upper) pairs, shaped (coordinates, 2)."""
        return np.column_stack([self.lower, self.upper])

    @property
    def free(self) -> np.ndarray:
        """Which coordinates are not held fixed."""
        return self.lower < self.upper

    @property
    def dim(self) -> int:
        """The number of free coordinates."""
        return int(self.free.sum())

    def contains(self, x: np.ndarray) -> np.ndarray:
        """Which of the points (..., coordinates) lie in the closed box."""
        return np.all((self.lower <= x) & (x <= self.upper), axis=-1)

    def touches(self, x: np.ndarray) -> np.ndarray:
        """Which points (..., coordinates) are about as close to a face as floating point allows."""
        lower, upper, x = self.lower[self.free], self.upper[self.free], x[..., self.free]
        first, last = _nudge(lower, upper, x.dtype), _nudge(upper, lower, x.dtype)
        with np.errstate(invalid="ignore"):
            near = (x <= lower + 64 * (first - lower)) | (x >= upper - 64 * (upper - last))
        return np.any(near | (np.abs(x) > 1e300), axis=-1)

    def constrain(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Points (..., coordinates) strictly inside the box, and the log Jacobian at `u`."""
        interval, half_line, edge, width = self._sides()
        lower, upper = self.lower[self.free], self.upper[self.free]
        x, log_jacobian = u, jnp.zeros_like(u)
        if half_line.any():
            # Masking first keeps overflow in the unused branch out of the gradient.
            log_distance = jnp.where(half_line, u, 0)
            x = jnp.where(half_line, edge + width * jnp.exp(log_distance), x)
            # Once x overflows it stays put, and a Jacobian that kept growing would invent mass.
            top = float(np.log(np.finfo(u.dtype).max))
            log_jacobian += jnp.minimum(log_distance, 2 * top - log_distance)
        if interval.any():
            # Measuring from the nearer end keeps full precision at both.
            side = jnp.where(u > 0, -1, 1)
            nearer = jnp.where(u > 0, np.where(interval, upper, 0), edge)
            x = jnp.where(interval, nearer + side * width * ndtr(side * u), x)
            log_slope = np.log(np.abs(width)) - u**2 / 2 - LOG_ROOT_TWO_PI
            log_jacobian += jnp.where(interval, log_slope, 0)
        if half_line.any() or interval.any():
            x = jnp.clip(x, _nudge(lower, upper, u.dtype), _nudge(upper, lower, u.dtype))
        if not self.free.all():
            x = jnp.where(self.free, x[..., np.maximum(np.cumsum(self.free) - 1, 0)], self.lower)
        return x, log_jacobian.sum(axis=-1)

    def unconstrain(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `constrain`; a point on a face goes to a large finite value."""
        interval, half_line, edge, width = self._sides()
        u = np.array(x, dtype=float)[..., self.free]
        log_distance = np.log(np.maximum((u - edge) / width, np.finfo(float).tiny))
        below, above = (u - edge)[..., interval], (self.upper[self.free] - u)[..., interval]
        share = np.minimum(below, above) / width[interval]
        depth = special.ndtri(np.where(share > 0, share, 1e-16))
        u[..., half_line] = log_distance[..., half_line]
        u[..., interval] = np.where(below < above, depth, -depth)
        return u

    def _sides(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Per free coordinate: its kind, a finite edge, and the signed unit from that edge."""
        lower, upper = self.lower[self.free], self.upper[self.free]
        below, above = np.isfinite(lower), np.isfinite(upper)
        edge = np.where(below, lower, np.where(above, upper, 0.0))
        width = np.where(below & above, upper - lower, np.where(above, -1.0, 1.0))
        return below & above, below ^ above, edge, width


def _nudge(edge: np.ndarray, other: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The number next to `edge` on the side of `other`; not subnormal, which XLA reads as 0."""
    inside = np.nextafter(edge.astype(dtype), other.astype(dtype))
    return np.where(edge == 0, np.sign(other) * np.finfo(dtype).tiny, inside).astype(dtype)
