"""A density times the size of its outputs: where the errors of their means come from."""

from dataclasses import dataclass

import numpy as np

from flowqmc.budget import Budget
from flowqmc.maps.unit_box import UnitBox
from flowqmc.targets.batches import outputs_in_tasks
from flowqmc.targets.density import Density
from flowqmc.targets.outputs import Integrand


@dataclass(frozen=True, eq=False)
class Tilted:
    """π(x) max(floor, max_j |f_j(x) - centre_j| / scale_j). An infinite scale leaves f_j out."""

    density: Density
    integrand: Integrand
    centre: np.ndarray | float
    scales: np.ndarray
    floor: float = 0.0

    differentiable = False

    @classmethod
    def of_plain_integral(
        cls, density: Density, integrand: Integrand, rng: np.random.Generator
    ) -> "Tilted":
        """The size of the integrand, with each output in its own units."""
        evaluation = density.evaluate(density.scatter(64, rng))
        outputs = integrand(evaluation, np.arange(64)).outputs
        sizes = np.nan_to_num(np.abs(outputs), posinf=0).max(axis=0)
        scales = np.where(sizes > 1e-30 * sizes.max(), sizes, sizes.max() or 1.0)
        return cls(density, integrand, 0.0, scales / scales.max())

    @property
    def budget(self) -> Budget:
        return self.density.budget

    @property
    def dim(self) -> int:
        return self.density.dim

    @property
    def seconds(self) -> float:
        return self.density.seconds + self.integrand.seconds

    @property
    def unit_box(self) -> UnitBox:
        return self.density.unit_box

    def log_tilt(self, outputs: np.ndarray) -> np.ndarray:
        """The log of the factor on π, at rows of outputs; the floor's where one is no number."""
        sizes = (np.abs(outputs - self.centre) / self.scales).max(axis=1)
        return np.log(np.where(sizes < np.inf, np.maximum(sizes, self.floor), self.floor))

    def log_prob(self, u: np.ndarray) -> np.ndarray:
        evaluation, log_tilt = self.density.evaluate(u), np.zeros(len(u))
        for rows in self.integrand.row_blocks(evaluation.log_density > -np.inf):
            outputs = outputs_in_tasks(self.density, self.integrand, evaluation, rows)
            log_tilt[rows] = self.log_tilt(outputs)
        return evaluation.log_density + log_tilt

    def permuted(self, u: np.ndarray, orders: np.ndarray) -> np.ndarray:
        return self.density.permuted(u, orders)

    def gradient(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError("the integrand is never differentiated")
