"""A few evaluations, kept to tell later whether a density is still the same."""

from typing import NamedTuple

import numpy as np

from flowqmc.targets.calls import describe, rows_of
from flowqmc.targets.model import Evaluation

_POINTS = 8


class Fingerprint(NamedTuple):
    """Points of R^dim under `cuts`, and the log density at them."""

    points: np.ndarray
    cuts: np.ndarray
    log_density: np.ndarray

    @classmethod
    def among(
        cls, u: np.ndarray, cuts: np.ndarray, log_density: np.ndarray
    ) -> "Fingerprint | None":
        """A few points from the denser half of a batch, if it has enough."""
        denser = np.argsort(-log_density)[: np.isfinite(log_density).sum() // 2]
        if len(denser) < _POINTS:
            return None
        rows = denser[np.linspace(0, len(denser) - 1, _POINTS).astype(int)]
        return cls(u[rows], cuts, log_density[rows])

    def difference(self, again: Evaluation, rtol: float = 1e-10) -> str | None:
        """How a new evaluation of the points differs, if it does by more than rounding."""
        same = np.isclose(again.log_density, self.log_density, rtol, atol=1e-6)
        if same.all():
            return None
        row = int(np.argmin(same))
        return (
            f"{again.log_density[row]:.12g} instead of {self.log_density[row]:.12g} at "
            f"{describe(rows_of(again.point, row))}"
        )
