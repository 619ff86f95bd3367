"""A triangular map from a standard normal: whitening, plus the curvature that comes cheaply."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from flowqmc.bijections.box import LOG_ROOT_TWO_PI

FEATURES_PER_DRIVER = 5
_LARGEST_EXPONENT = 60.0  # keeps the far tails finite; no mass is left out there


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Triangular:
    """x = centre + frame y, where each y_i is given by those before it and by a normal z_i:

        y_i = ψ·shift_i + y·coupling_i + exp(ψ·log_scale_i) sinh((asinh z_i + skew_i) / power_i)

    ψ holds 1 and a few smooth features of the first coordinates, the drivers. With no drivers and
    no `skew`, the map is affine. One driver is enough for a funnel, or for a regression whose noise
    is unknown. Methods take batches (n, dim), in NumPy or in JAX.
    """

    centre: np.ndarray
    frame: np.ndarray
    inverse_frame: np.ndarray
    log_volume: np.ndarray
    shift: np.ndarray
    log_scale: np.ndarray
    coupling: np.ndarray
    uncoupling: np.ndarray  # the inverse of (identity - coupling)
    skew: np.ndarray | None = None
    power: np.ndarray | None = None

    @classmethod
    def affine(
        cls, centre: np.ndarray, root: np.ndarray, order: np.ndarray | None = None
    ) -> "Triangular":
        """The map onto N(centre, root rootᵀ) that takes the coordinates in the given order."""
        dim = len(centre)
        order = np.arange(dim) if order is None else order
        # Factorising rows of unit length keeps scales that differ by 1e16 from interfering.
        scales = np.linalg.norm(root, axis=1)
        lower = np.linalg.qr((root / scales[:, None])[order].T, mode="r").T
        lower *= np.where(np.diag(lower) < 0, -1.0, 1.0)
        lower[np.diag_indices(dim)] = np.maximum(np.diag(lower), 1e-12)
        back = np.argsort(order)
        return cls(
            centre=centre,
            frame=lower[back] * scales[:, None],
            inverse_frame=np.linalg.inv(lower)[:, back] / scales,
            log_volume=np.asarray(np.log(np.diag(lower)).sum() + np.log(scales).sum()),
            shift=np.zeros((1, dim)),
            log_scale=np.zeros((1, dim)),
            coupling=np.zeros((dim, dim)),
            uncoupling=np.eye(dim),
        )

    @property
    def drivers(self) -> int:
        """How many leading coordinates bend and scale the later ones."""
        return (len(self.shift) - 1) // FEATURES_PER_DRIVER

    def forward(self, z: Any) -> tuple[Any, Any]:
        """The images of `z`, and the log of the Jacobian determinant's size."""
        xp = z.__array_namespace__()
        e, log_slope = z, xp.zeros(len(z))
        if self.skew is not None and self.power is not None:
            e = xp.sinh(_bounded((xp.arcsinh(z) + self.skew) / self.power))
            log_slope = _row_sums(xp.log((1 + e * e) / (1 + z * z))) / 2 - xp.log(self.power).sum()
        psi = xp.ones((len(z) if self.drivers else 1, 1))
        for i in range(self.drivers):
            known = psi.shape[1]
            scale = xp.exp(_bounded(psi @ self.log_scale[:known, i]))
            psi = xp.column_stack([psi, *features(psi @ self.shift[:known, i] + scale * e[:, i])])
        log_scale = _bounded(psi @ self.log_scale)
        y = psi @ self.shift + xp.exp(log_scale) * e
        x = self.centre + y @ (self.frame @ self.uncoupling).T
        return x, log_slope + _row_sums(log_scale) + self.log_volume

    def inverse(self, x: Any) -> tuple[Any, Any]:
        """The preimages of `x`, and the log of the forward Jacobian determinant's size there."""
        xp = x.__array_namespace__()
        y = self.whiten(x)
        psi = driver_features(y, self.drivers)
        log_scale = _bounded(psi @ self.log_scale)
        z = e = (y - y @ self.coupling.T - psi @ self.shift) * xp.exp(-log_scale)
        log_slope = xp.zeros(len(x))
        if self.skew is not None and self.power is not None:
            z = xp.sinh(_bounded(self.power * xp.arcsinh(e) - self.skew))
            log_slope = _row_sums(xp.log((1 + e * e) / (1 + z * z))) / 2 - xp.log(self.power).sum()
        return z, log_slope + _row_sums(log_scale) + self.log_volume

    def log_prob(self, x: Any) -> Any:
        """The log density of the image of a standard normal."""
        z, log_jacobian = self.inverse(x)
        return standard_log_prob(z) - log_jacobian

    def whiten(self, x: Any) -> Any:
        """The coordinates y of `x`."""
        return (x - self.centre) @ self.inverse_frame.T


def standard_log_prob(z: Any) -> Any:
    """The log density of a standard normal at points (n, dim)."""
    return -_row_sums(z * z) / 2 - z.shape[1] * LOG_ROOT_TWO_PI


def features(y: Any) -> list[Any]:
    """Analytic functions of one driver that span cubics near 0, and grow at most linearly."""
    xp = y.__array_namespace__()
    t = 2 * xp.arcsinh(y / 2)
    return [y, xp.sqrt(9 + y * y) - 3, t, t * t / 4, t * t * t / 16]


def driver_features(y: Any, drivers: int) -> Any:
    """ψ at whitened points; a single row, to be broadcast, if there are no drivers."""
    xp = y.__array_namespace__()
    columns = [column for i in range(drivers) for column in features(y[:, i])]
    return xp.column_stack([xp.ones(len(y) if drivers else 1), *columns])


def _bounded(exponent: Any) -> Any:
    return exponent.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)


def _row_sums(matrix: Any) -> Any:
    # NumPy sums along a short last axis several times slower than it multiplies.
    return matrix @ np.ones(matrix.shape[1])
