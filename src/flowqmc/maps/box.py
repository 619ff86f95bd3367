"""The map from R^d onto a box whose sides may be infinite or of zero length."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax.scipy import special as jax_special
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

    @cached_property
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

    def constrain(self, u: Any) -> tuple[Any, Any]:
        """Points (..., coordinates) strictly inside the box, and the log Jacobian at `u`.

        In NumPy or in JAX.
        """
        xp, normal = u.__array_namespace__(), special if isinstance(u, np.ndarray) else jax_special
        interval, half_line, edge, width = self._sides
        lower, upper = self.lower[self.free], self.upper[self.free]
        first, last = _nudge(lower, upper, u.dtype), _nudge(upper, lower, u.dtype)
        rays, spans = np.flatnonzero(half_line), np.flatnonzero(interval)
        parts, log_jacobian = [u], xp.zeros(u.shape[:-1], u.dtype)
        if len(rays):
            logs = _columns(u, rays)
            parts.append((edge[rays] + width[rays] * xp.exp(logs)).clip(first[rays], last[rays]))
            # Once x overflows it stays put, and a Jacobian that kept growing would invent mass.
            top = float(np.log(np.finfo(u.dtype).max))
            log_jacobian += xp.minimum(logs, 2 * top - logs).sum(axis=-1)
        if len(spans):
            # Measuring from the nearer end keeps full precision at both.
            probits, widths = _columns(u, spans), width[spans]
            side = 1 - 2 * (probits > 0).astype(u.dtype)
            nearer = xp.where(probits > 0, upper[spans], lower[spans])
            inside = nearer + side * widths * normal.ndtr(side * probits)
            parts.append(inside.clip(first[spans], last[spans]))
            log_jacobian += (np.log(widths) - LOG_ROOT_TWO_PI - probits * probits / 2).sum(axis=-1)
        if len(fixed := self.lower[~self.free]):
            parts.append(xp.broadcast_to(fixed, (*u.shape[:-1], len(fixed))))
        return _columns(xp.concatenate(parts, axis=-1), self._sources), log_jacobian

    def unconstrain(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `constrain`; a point on a face goes to a large finite value."""
        interval, half_line, edge, width = self._sides
        u = np.array(x, dtype=float)[..., self.free]
        log_distance = np.log(np.maximum((u - edge) / width, np.finfo(float).tiny))
        below, above = (u - edge)[..., interval], (self.upper[self.free] - u)[..., interval]
        share = np.minimum(below, above) / width[interval]
        depth = special.ndtri(np.where(share > 0, share, 1e-16))
        u[..., half_line] = log_distance[..., half_line]
        u[..., interval] = np.where(below < above, depth, -depth)
        return u

    @cached_property
    def _sources(self) -> np.ndarray:
        """Where each coordinate lies among all the free ones, half-lines, intervals, fixed ones."""
        free, (interval, half_line, *_) = np.flatnonzero(self.free), self._sides
        moved = np.concatenate([free[half_line], free[interval], np.flatnonzero(~self.free)])
        sources = np.cumsum(self.free) - 1
        sources[moved] = self.dim + np.arange(len(moved))
        return sources

    @cached_property
    def _sides(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Per free coordinate: its kind, a finite edge, and the signed unit from that edge."""
        lower, upper = self.lower[self.free], self.upper[self.free]
        below, above = np.isfinite(lower), np.isfinite(upper)
        edge = np.where(below, lower, np.where(above, upper, 0.0))
        width = np.where(below & above, upper - lower, np.where(above, -1.0, 1.0))
        return below & above, below ^ above, edge, width


def _columns(x: Any, index: np.ndarray) -> Any:
    """By a slice where that will do, since a gather takes far longer to compile."""
    if len(index) and np.all(np.diff(index) == 1):
        return x[..., index[0] : index[-1] + 1]
    return x.take(index, axis=-1, mode="clip")


def _nudge(edge: np.ndarray, other: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The number next to `edge` on the side of `other`; not subnormal, which XLA reads as 0."""
    inside = np.nextafter(edge.astype(dtype), other.astype(dtype))
    return np.where(edge == 0, np.sign(other) * np.finfo(dtype).tiny, inside).astype(dtype)
