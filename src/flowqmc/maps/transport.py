"""The map from the unit cube onto a target."""

import heapq
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flowqmc.maps.base import Base
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import row_sums, standard_log_prob
from flowqmc.points import PointSet
from flowqmc.storage.format import Saveable

if TYPE_CHECKING:
    from flowqmc.maps.latent_flow import LatentFlow

RUNAWAY = 1e80
"""A chart that reaches this far with its own mass has chased a divergent integral."""

_FARTHEST = 1e20 * RUNAWAY  # points beyond this get no weight, so that their squares stay finite
_SECONDS_PER_COORDINATE = 1.5e-8


class Mapped(NamedTuple):
    """Images of cube points in one chart. A weight is sign * exp(log density + log_factor)."""

    points: np.ndarray
    log_factor: np.ndarray
    sign: np.ndarray | float
    latent: np.ndarray
    log_base: np.ndarray
    distance: np.ndarray  # from the origin
    narrowing: np.ndarray  # the log of the chart's volume at its centre over that at the point

    def log_weights(self, log_density: np.ndarray) -> np.ndarray:
        """log |weight|, which is -inf also where the map overflowed."""
        with np.errstate(invalid="ignore"):
            log_weights = log_density + self.log_factor
        return np.where(log_weights < np.inf, log_weights, -np.inf)

    @property
    def core_weights(self) -> np.ndarray:
        """The weights that would undo the widening: tiny where only widening took us."""
        return np.exp(standard_log_prob(self.latent) - self.log_base)


@dataclass(frozen=True, eq=False)
class Chart:
    """How one piece of the density is reached. It takes a share 2^-depth of the points."""

    base: Base
    depth: int
    flow: "LatentFlow | None" = None


@dataclass(frozen=True, eq=False)
class Survey:
    """What fitting learned of the target, for the verdict on later estimates.

    `signature` holds log densities at fixed points, which tell whether a target is the same one.
    """

    signature: np.ndarray = field(default_factory=lambda: np.empty(0))
    uncovered_mass: float = 0.0
    settled: bool = True
    earlier_log_evidence: tuple[tuple[float, float], ...] = ()
    mass_at_bounds: float = 0.0
    searched: bool = True  # whether the budget let the search for modes go far enough


@dataclass(frozen=True, eq=False, repr=False)
class Transport(Saveable):
    """A fitted map from the unit cube, made by `fit_transport` or found in `Result.transport`.

    Chart k sends a point through its base, its flow if it has one, and component k of the mixture.
    The bases are widened and a flow may fold, so this is no distribution to sample from.
    """

    mixture: Mixture
    charts: tuple[Chart, ...]
    point_set: PointSet = "sobol"
    cuts: np.ndarray = field(default_factory=lambda: np.empty(0))
    survey: Survey = field(default_factory=Survey)

    @classmethod
    def over(
        cls, mixture: Mixture, bases: list[Base], cuts: np.ndarray | None = None
    ) -> "Transport":
        """Charts without flows, with the points shared out by mass."""
        # Errors fall about as 1/n, for which the best shares follow mass^(2/3).
        depths = _dyadic_depths(np.exp(mixture.log_masses * 2 / 3))
        charts = tuple(Chart(base, depth) for base, depth in zip(bases, depths, strict=True))
        return cls(mixture, charts, cuts=np.empty(0) if cuts is None else cuts)

    @property
    def dim(self) -> int:
        """The dimension of the cube."""
        return self.mixture.dim

    @property
    def has_flow(self) -> bool:
        """Whether any chart runs a flow."""
        return any(chart.flow is not None for chart in self.charts)

    @property
    def fewest_points(self) -> int:
        """The smallest number of points per replicate that gives every chart one."""
        return 2 ** max(chart.depth for chart in self.charts)

    @property
    def seconds(self) -> float:
        """The modelled cost of mapping one point."""
        flows = sum(chart.flow.seconds / 2**chart.depth for chart in self.charts if chart.flow)
        return _SECONDS_PER_COORDINATE * self.dim * (2 + len(self.charts)) + flows

    def __repr__(self) -> str:
        flows = sum(chart.flow is not None for chart in self.charts)
        return (
            f"Transport(dim={self.dim}, charts={len(self.charts)}, flows={flows}, "
            f"points={self.point_set!r})"
        )

    def with_bases(self, bases: list[Base]) -> "Transport":
        """The same maps on other bases."""
        charts = (replace(chart, base=base) for chart, base in zip(self.charts, bases, strict=True))
        return replace(self, charts=tuple(charts))

    def push(self, index: int, cube: np.ndarray) -> Mapped:
        """Send points of the cube through one chart.

        The weights of n 2^-depth points from each chart, summed and divided by n, estimate the
        density's mass.
        """
        chart, component = self.charts[index], self.mixture.components[index]
        with np.errstate(all="ignore"):
            latent, log_base = chart.base.from_cube(cube)
            z, log_flow, sign = chart.flow.forward(latent) if chart.flow else (latent, 0.0, 1.0)
            points, log_jacobian = component.forward(z)
            log_factor = log_jacobian + log_flow - log_base + chart.depth * np.log(2)
            if len(self.charts) > 1:
                log_factor += self.mixture.log_responsibilities(points)[index]
            distance = row_sums(np.abs(points))
            log_factor[~(distance < _FARTHEST)] = -np.inf
            narrowing = component.forward(np.zeros((1, self.dim)))[1] - log_jacobian
        return Mapped(points, log_factor, sign, latent, log_base, distance, narrowing)

    def pull(self, index: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The base points that one chart sends to `points`, and the log Jacobian of that step."""
        with np.errstate(all="ignore"):
            z, log_jacobian = self.mixture.components[index].inverse(points)
            flow = self.charts[index].flow
            if flow is None:
                return z, log_jacobian
            latent = flow.inverse(z)
            return latent, log_jacobian + flow.forward(latent)[1]

    def missed_mass(self, draws: Draws, log_mass: float, weight: float) -> float:
        """The share of a total mass that is in `draws` whose own weight would exceed `weight`."""
        log_weights = draws.log_density - log_mass - self.log_point_density(draws.points)
        missed = draws.log_weights[log_weights > np.log(weight)]
        return float(np.exp(np.minimum(missed - log_mass, 0)).sum())

    def log_point_density(self, points: np.ndarray) -> np.ndarray:
        """How densely the charts together place their points; for diagnostics."""
        terms = []
        for index, chart in enumerate(self.charts):
            latent, log_jacobian = self.pull(index, points)
            with np.errstate(all="ignore"):
                log_base = chart.base.log_densities(latent).sum(axis=1)
            terms.append(log_base - log_jacobian - chart.depth * np.log(2))
        return np.logaddexp.reduce(np.nan_to_num(terms, nan=-np.inf, neginf=-np.inf), axis=0)


def _dyadic_depths(importance: np.ndarray) -> list[int]:
    """Shares 2^-depth that sum to 1 and follow `importance`, by Huffman's construction.

    Each chart thus gets a whole power of two of the points, as nets and lattices need.
    """
    floor = importance.sum() / (8 * len(importance))
    heap = [(max(float(weight), floor), [k]) for k, weight in enumerate(importance)]
    heapq.heapify(heap)
    depths = [0] * len(importance)
    while len(heap) > 1:
        (first, left), (second, right) = heapq.heappop(heap), heapq.heappop(heap)
        for k in left + right:
            depths[k] += 1
        heapq.heappush(heap, (first + second, left + right))
    return depths
