"""A triangular map from a standard normal: whitening, plus the curvature that comes cheaply."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.hyperbolic import arcsinh, sinh

_KNOTS = (-1.8, -0.6, 0.6, 1.8)
_SHARPNESS = 1.8
_LARGEST_EXPONENT = 60.0  # keeps the far tails finite; no mass is left out there


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Triangular:
    """x = centre + factor y, where each y_i is given by those before it and by a residual e_i:

        y_i = offset_i + coupling_i·y + exp(log_scale_i·ψ) (shift_i·ψ + e_i)

    ψ holds 1 and a few smooth features of the first coordinates, the drivers. One driver is enough
    for a funnel, or for a regression whose noise is unknown. The residuals are standard normal
    unless they are reshaped, in one of two ways:

    - one by one, as e = sinh((asinh z + skew) / power);
    - along the radius, as 1 + radial |e|² = exp(radial |z|²), for tails like Student's t with
      1 / radial degrees of freedom.

    Methods take batches (n, dim), in NumPy or in JAX.
    """

    centre: np.ndarray
    factor: np.ndarray
    inverse_factor: np.ndarray
    log_volume: np.ndarray
    offset: np.ndarray
    coupling: np.ndarray
    uncoupling: np.ndarray  # the inverse of (identity - coupling)
    log_scale: np.ndarray
    shift: np.ndarray
    skew: np.ndarray | None = None
    power: np.ndarray | None = None
    radial: np.ndarray | None = None

    @classmethod
    def affine(
        cls, centre: np.ndarray, root: np.ndarray, order: np.ndarray | None = None
    ) -> "Triangular":
        """The map onto N(centre, root rootᵀ) that takes the coordinates in the given order."""
        dim = len(centre)
        order = np.arange(dim) if order is None else order
        # Factorising rows of unit length keeps scales that differ by 1e16 from interfering.
        scales = np.linalg.norm(root, axis=1)
        lower = np.linalg.qr((root / scales[:, None])[order].T).R.T
        lower *= np.where(np.diag(lower) < 0, -1.0, 1.0)
        lower[np.diag_indices(dim)] = np.maximum(np.diag(lower), 1e-12)
        back = np.argsort(order)
        return cls(
            centre=centre,
            factor=lower[back] * scales[:, None],
            inverse_factor=np.linalg.inv(lower)[:, back] / scales,
            log_volume=np.asarray(np.log(np.diag(lower)).sum() + np.log(scales).sum()),
            offset=np.zeros(dim),
            coupling=np.zeros((dim, dim)),
            uncoupling=np.eye(dim),
            log_scale=np.zeros((1, dim)),
            shift=np.zeros((1, dim)),
        )

    @cached_property
    def drivers(self) -> int:
        """How many leading coordinates bend and scale the later ones."""
        return next(m for m in itertools.count() if feature_count(m) == len(self.shift))

    @property
    def is_affine(self) -> bool:
        """Whether the image of a standard normal is Gaussian."""
        return not self.drivers and self.power is None and self.radial is None

    @cached_property
    def as_gaussian(self) -> "Triangular":
        """The same map with all of it in `centre` and `factor`; only for one that `is_affine`."""
        return self.turned(np.eye(len(self.centre)))

    def turned(self, rotation: np.ndarray) -> "Triangular":
        """The map z → forward(rotation z), of the same density; only for one that `is_affine`."""
        dim, scales = len(self.centre), np.exp(self.log_scale[0])
        centre, log_volume = self.forward(np.zeros((1, dim)))
        unmixing = (np.eye(dim) - self.coupling) @ self.inverse_factor / scales[:, None]
        return replace(
            self.affine(centre[0], np.eye(dim)),
            factor=(self.factor @ self.uncoupling * scales) @ rotation,
            inverse_factor=rotation.T @ unmixing,
            log_volume=np.asarray(log_volume[0]),
        )

    def forward(self, z: Any) -> tuple[Any, Any]:
        """The images of `z`, and the log of the Jacobian determinant's size."""
        xp = z.__array_namespace__()
        e = z
        if self.radial is not None:
            exponent = self.radial * row_sums(z * z) + 1e-300
            e = z * xp.sqrt(xp.expm1(exponent.clip(max=500)) / exponent)[:, None]
        elif self.skew is not None and self.power is not None:
            e = sinh(_bounded((arcsinh(z) + self.skew) / self.power))
        psi, drivers, gates = xp.ones((1, len(z) if self.drivers else 1)), [], []
        for i in range(self.drivers):
            scale = xp.exp(_bounded(self.log_scale[: len(psi), i] @ psi))
            mean = self.offset[i] + sum(self.coupling[i, j] * y for j, y in enumerate(drivers))
            drivers.append(mean + scale * (self.shift[: len(psi), i] @ psi + e[:, i]))
            gates = _gates(drivers[0]) if i == 1 else gates
            psi = xp.vstack([psi, *_features(drivers[i], gates)])
        psi = psi.T
        log_scale = _bounded(psi @ self.log_scale)
        uncoupled = self.offset + xp.exp(log_scale) * (psi @ self.shift + e)
        x = self.centre + uncoupled @ (self.factor @ self.uncoupling).T
        return x, self._log_jacobian(z, e, log_scale)

    def inverse(self, x: Any) -> tuple[Any, Any]:
        """The preimages of `x`, and the log of the forward Jacobian determinant's size there."""
        xp = x.__array_namespace__()
        y = self.whiten(x)
        psi = driver_features(y, self.drivers)
        log_scale = _bounded(psi @ self.log_scale)
        z = e = (y - y @ self.coupling.T - self.offset) * xp.exp(-log_scale) - psi @ self.shift
        if self.radial is not None:
            growth = self.radial * row_sums(e * e) + 1e-300
            z = e * xp.sqrt(xp.log1p(growth) / growth)[:, None]
        elif self.skew is not None and self.power is not None:
            z = sinh(_bounded(self.power * arcsinh(e) - self.skew))
        return z, self._log_jacobian(z, e, log_scale)

    def log_prob(self, x: Any) -> Any:
        """The log density of the image of a standard normal."""
        z, log_jacobian = self.inverse(x)
        return standard_log_prob(z) - log_jacobian

    def whiten(self, x: Any) -> Any:
        """The coordinates y of `x`."""
        return (x - self.centre) @ self.inverse_factor.T

    def _log_jacobian(self, z: Any, e: Any, log_scale: Any) -> Any:
        xp = z.__array_namespace__()
        reshaping = xp.zeros(len(z))
        if self.radial is not None:
            inner, outer = row_sums(z * z) + 1e-300, row_sums(e * e) + 1e-300
            reshaping = (z.shape[1] / 2 - 1) * xp.log(outer / inner) + self.radial * inner
        elif self.power is not None:
            reshaping = row_sums(xp.log((1 + e * e) / (1 + z * z))) / 2 - xp.log(self.power).sum()
        return reshaping + row_sums(log_scale) + self.log_volume


def standard_log_prob(z: Any) -> Any:
    """The log density of a standard normal at points (n, dim)."""
    return -row_sums(z * z) / 2 - z.shape[1] * LOG_ROOT_TWO_PI


def feature_count(drivers: int) -> int:
    """The length of ψ. Driver i itself is the feature at `feature_count(i)`."""
    return 1 + 5 * drivers + 3 * max(drivers - 1, 0)


def driver_features(y: Any, drivers: int) -> Any:
    """ψ at whitened points; a single row, to be broadcast, if there are no drivers."""
    xp = y.__array_namespace__()
    rows, gates = [xp.ones(len(y) if drivers else 1, dtype=y.dtype)], []
    for i in range(drivers):
        gates = _gates(y[:, 0]) if i == 1 else gates
        rows += _features(y[:, i], gates)
    return xp.stack(rows).T


def _features(y: Any, gates: list[Any]) -> list[Any]:
    """A driver and smooth hinges of it: a spline that goes on in a line beyond the data."""
    # Each hinge opens outwards, so that it alone sets the slope of its tail.
    hinges = [_softplus(math.copysign(_SHARPNESS, knot) * (y - knot)) for knot in _KNOTS]
    return [y, *hinges, *(y * gate for gate in gates)]


def _gates(first: Any) -> list[Any]:
    """A later driver's slope varies with the first: a group's mean pulls as its spread falls."""
    xp = first.__array_namespace__()
    return [1 + xp.tanh(first - knot) for knot in (-0.8, 0.4, 1.6)]


def _softplus(x: Any) -> Any:
    xp = x.__array_namespace__()
    return x.clip(min=0) + xp.log(1 + xp.exp(-xp.abs(x)))


def row_sums(matrix: Any) -> Any:
    """NumPy sums along a short last axis several times slower than it multiplies."""
    return matrix @ np.ones(matrix.shape[1])


def _bounded(exponent: Any) -> Any:
    return exponent.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
