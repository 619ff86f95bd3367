"""The fixed part of a flow: between the user's units and the standardised ones that it learns."""

from dataclasses import dataclass, replace
from functools import partial

import equinox as eqx
import numpy as np
from scipy import linalg

from flowqmc.density.batches import on_all_cores
from flowqmc.density.warp import Warp
from flowqmc.execution.chunks import in_chunks
from flowqmc.maps.box import Box

_CHUNK = 1024
_SHARE_ELEMENTS = 2**16
_constrain = eqx.filter_jit(Box.constrain)


@dataclass(frozen=True, eq=False)
class Coordinates:
    """x = box(warp⁻¹(shift + factor y)), in float64, with a lower-triangular `factor`."""

    box: Box
    warp: Warp
    shift: np.ndarray
    factor: np.ndarray

    @classmethod
    def fit(cls, box: Box, x: np.ndarray) -> "Coordinates":
        """Coordinates in which each column of `x` is unbounded, light-tailed and standardised."""
        warp = Warp.fit(box.unconstrain(x), skew=False)
        return cls(box, warp, np.zeros(box.dim), np.eye(box.dim))

    def refined(self, shift: np.ndarray, factor: np.ndarray) -> "Coordinates":
        """The coordinates y′ with y = shift + factor y′."""
        return replace(self, shift=self.shift + self.factor @ shift, factor=self.factor @ factor)

    def to_user(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points strictly inside the box, and log |∂x/∂y|."""
        if not len(y):
            return np.empty((0, len(self.box.lower))), np.empty(0)
        return on_all_cores(self._to_user, y, self._share)

    def from_user(self, x: np.ndarray) -> np.ndarray:
        """The coordinates of points in the box."""
        return on_all_cores(self._from_user, x, self._share)

    @property
    def _share(self) -> int:
        """Rows are taken a few at a time, which bounds the temporary arrays."""
        return _CHUNK * max(_SHARE_ELEMENTS // _CHUNK // self.box.dim, 1)

    def _to_user(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        warped = self.shift + y @ self.factor.T
        constrain = partial(_constrain, self.box)
        x, log_jacobian = in_chunks(constrain, self.warp.inverse(warped), _CHUNK)
        log_jacobian += self.warp.inverse_log_jacobian(warped)
        return x, log_jacobian + np.log(np.diag(self.factor)).sum()

    def _from_user(self, x: np.ndarray) -> np.ndarray:
        centred = self.warp.forward(self.box.unconstrain(x)) - self.shift
        return linalg.solve_triangular(self.factor, centred.T, lower=True, check_finite=False).T
