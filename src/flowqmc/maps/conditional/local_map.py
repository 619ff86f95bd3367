"""The map of the locals given the globals.

Whatever it makes of the globals, the weights are exact, so a wrong guess at the structure costs
variance and never bias.
"""

from dataclasses import dataclass

import numpy as np

from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.conditional.annealing import annealed
from flowqmc.maps.conditional.band import Band, SketchedBand
from flowqmc.maps.conditional.laplace import Conditionals, Gaussians, Gradient, laplace
from flowqmc.maps.conditional.shapes import NODES, shaped

_BATCH_ELEMENTS = 2**19
_LINEAR_RANGE = 4.0  # in standard deviations of the globals
_SLACK, _SLACK_PER_SHAPE = 1e-2, 1e-3


@dataclass(frozen=True, eq=False)
class LocalMap:
    """A Gaussian for the locals at each value of the globals, and perhaps a step beyond it.

    Attributes:
        shared: the positions of the globals in a point.
        local: those of the locals, in the order of the `band`.
        centre: a typical point.
        spreads: of the globals.
        slopes: (globals, locals), how the mode of the locals moves with each global's spread.
        scales: the usual conditional standard deviations of the locals.
        factor: if given, the Gaussian has this Cholesky factor and its mode is not looked for.
        is_shaped: each local follows its own conditional density.
        temperatures: of annealing, each with one Hamiltonian `step`.
        gradients: how many one value of the globals usually takes, for a pair of points.
        misses_mass: the locals were seen to have modes or tails that this map does not reach.
    """

    shared: np.ndarray
    local: np.ndarray
    band: Band
    centre: np.ndarray
    spreads: np.ndarray
    slopes: np.ndarray
    scales: np.ndarray
    factor: np.ndarray | None = None
    is_shaped: bool = False
    temperatures: int = 0
    step: float = 0.0
    gradients: float = 0.0
    misses_mass: bool = False

    @property
    def kind(self) -> str:
        start = "Laplace" if self.factor is None else "Gaussian"
        start = f"sketched {start}" if isinstance(self.band, SketchedBand) else start
        if self.temperatures:
            return f"{start}, {self.temperatures} temperatures"
        return f"{start}, shaped" if self.is_shaped else start

    @property
    def batch_size(self) -> int:
        """How many values of the globals to map at once, in bounded memory."""
        colours = len(self.band.directions) if self.factor is None else 1
        copies = max(colours, 2 * len(NODES) * self.is_shaped, self.temperatures, 2)
        width = self.band.mask.shape[1] if self.factor is None else 1
        return max(_BATCH_ELEMENTS // (max(copies, width) * len(self.centre)), 1)

    def embedded(self, shared: np.ndarray) -> np.ndarray:
        """Whole points with these globals, and with typical locals."""
        points = np.tile(self.centre, (len(shared), 1))
        points[:, self.shared] = shared
        return points

    def gaussians(
        self, gradient: Gradient, shared: np.ndarray, starts: np.ndarray | None = None
    ) -> Gaussians:
        """For globals (n, globals); from other `starts`, they may be those of other modes."""
        conditionals = Conditionals(gradient, self.embedded(shared), self.local)
        starts = self._predicted_modes(shared) if starts is None else starts
        if self.factor is not None:
            return Gaussians(conditionals, starts, self.factor[None])
        slack = max(_SLACK, _SLACK_PER_SHAPE * len(self.local) * self.is_shaped)
        return laplace(conditionals, starts, self.band, self.scales, slack)

    def pairs(
        self, gradient: Gradient, shared: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Points (2, n, dim) for standard normals `z` (n, locals) and for their mirror images.

        Also returns the logs of the factors by which the density there estimates its marginal.
        """
        size = self.batch_size
        batches = (slice(start, start + size) for start in range(0, len(z), size))
        found = [self._batch_of_pairs(gradient, shared[rows], z[rows]) for rows in batches]
        points, log_factors = (np.concatenate(own, axis=1) for own in zip(*found, strict=True))
        return points, log_factors

    def _batch_of_pairs(
        self, gradient: Gradient, shared: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        gaussians, both = self.gaussians(gradient, shared), np.array([z, -z])
        whitened, log_factor = both, 0.0
        if self.is_shaped:
            whitened, log_factor = shaped(gaussians, both, self.band.ranks)
        elif self.temperatures:
            whitened, log_factor = annealed(gaussians, both, self.temperatures, self.step)
        log_base = -(both**2).sum(axis=2) / 2 - len(self.local) * LOG_ROOT_TWO_PI
        points = gaussians.conditionals.filled(gaussians.locals(whitened))
        return points, log_factor + gaussians.log_volumes - log_base

    def _predicted_modes(self, shared: np.ndarray) -> np.ndarray:
        offsets = (shared - self.centre[self.shared]) / self.spreads
        offsets = _LINEAR_RANGE * np.tanh(offsets / _LINEAR_RANGE)
        return self.centre[self.local] + np.einsum("ij,jk->ik", offsets, self.slopes)
