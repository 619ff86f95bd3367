"""The map from the unit cube onto a target."""

import heapq
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowqmc.maps.base import Base
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.maps.flattened import Flattened, SoftWalls
from flowqmc.maps.mixture import Mixture, log_shares
from flowqmc.maps.triangular import row_sums, standard_log_prob
from flowqmc.points import PointSet
from flowqmc.storage.format import Saveable

if TYPE_CHECKING:
    from flowqmc.maps.latent_flow import LatentFlow

RUNAWAY = 1e80
"""A component that reaches this far with its own mass has chased a divergent integral."""

_FARTHEST = 1e20 * RUNAWAY  # points beyond this get no weight, so that their squares stay finite
_SECONDS_PER_COORDINATE = 1.5e-8


class Mapped(NamedTuple):
    """Images of cube points in one stratum. A weight is sign * exp(log density + log_factor)."""

    points: np.ndarray
    log_factor: np.ndarray
    sign: np.ndarray | float
    latent: np.ndarray
    log_base: np.ndarray
    distance: np.ndarray  # from the origin
    walls: SoftWalls | None

    def log_weights(self, log_density: np.ndarray) -> np.ndarray:
        """log |weight|, which is -inf also where the map overflowed."""
        with np.errstate(invalid="ignore"):
            log_weights = log_density + self.log_factor
        return np.where(log_weights < np.inf, log_weights, -np.inf)

    @property
    def core_weights(self) -> np.ndarray:
        """The weights that would undo the widening: tiny where only widening took us."""
        log_weights = standard_log_prob(self.latent) - self.log_base
        if self.walls is not None:  # nor is what lies beyond one any part of the core
            log_weights += self.walls.log_slope(self.walls.to_flat(self.points)[0])
        return np.exp(log_weights)


class Reach(NamedTuple):
    """How a transport treats given points.

    Attributes:
        log_factor: the log of their weight over their density, on average over the strata.
        rarity: how far the log density of the base is below its top there.
    """

    log_factor: np.ndarray
    rarity: np.ndarray


@dataclass(frozen=True, eq=False)
class Stratum:
    """How one mixture component is sampled. It takes a share 2^-depth of the points."""

    base: Base
    depth: int
    flow: "LatentFlow | None" = None


@dataclass(frozen=True, eq=False)
class FitReport:
    """What fitting learned of a target, so that it need not be repeated on the same one.

    Attributes:
        fingerprint: log densities at fixed points, which tell whether a target is that one.
        modes: Laplace's approximation at each mode that may hold any mass.
        mode_points: their centres as results report points, in flat rows; the same along a ridge.
        smallest_basin: the least share of the starting points' distribution that they should hit.
        searched: whether the budget let the search and the audit go far enough.
        settled: whether the fit came to rest, with no more mass turning up.
        mass_at_bounds: the share that lies too close to a bound for float64 to tell where.
    """

    fingerprint: np.ndarray = field(default_factory=lambda: np.empty(0))
    modes: Mixture | None = None
    mode_points: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    smallest_basin: float = 1.0
    searched: bool = True
    settled: bool = True
    mass_at_bounds: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Transport(Saveable):
    """A fitted map from the unit cube, made by `fit_transport` or found in `Result.transport`.

    Stratum k sends a point through its base, its flow if it has one, and component k of the
    mixture. The bases are widened and a flow may fold, so this is no distribution to sample from.

    The strata share the density out by the mixture's responsibilities, which is best if the mixture
    is nearly exact. If `balanced`, they share it by how densely each places its points, so that a
    heavy-tailed base is responsible for all that it reaches.
    """

    mixture: Mixture
    strata: tuple[Stratum, ...]
    point_set: PointSet = "sobol"
    cuts: np.ndarray = field(default_factory=lambda: np.empty(0))
    report: FitReport = field(default_factory=FitReport)
    balanced: bool = False

    @classmethod
    def over(
        cls, mixture: Mixture, bases: list[Base], shares: np.ndarray | None = None
    ) -> "Transport":
        """Strata without flows, with about these `shares` of the points."""
        # Errors fall about as 1/n, for which the best shares follow mass^(2/3).
        depths = _dyadic_depths(np.exp(mixture.log_masses * 2 / 3) if shares is None else shares)
        strata = (Stratum(base, depth) for base, depth in zip(bases, depths, strict=True))
        return cls(mixture, tuple(strata))

    @property
    def dim(self) -> int:
        """The dimension of the cube."""
        return self.mixture.dim

    @property
    def target_dim(self) -> int:
        """That of the targets which it maps onto."""
        return self.dim

    @property
    def copies(self) -> int:
        """How many points each point of the cube gives."""
        return 1

    @property
    def evaluations_per_point(self) -> float:
        """How many evaluations of the density or its gradient a weighted point usually takes."""
        return 1

    def own_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Those of a target's `points` that the mixture covers."""
        return points

    def embedded(self, points: np.ndarray) -> np.ndarray:
        """The reverse, with typical values for any other coordinates."""
        return points

    @property
    def has_flow(self) -> bool:
        """Whether any stratum runs a flow."""
        return any(stratum.flow is not None for stratum in self.strata)

    @property
    def fewest_points(self) -> int:
        """The smallest number of points per replicate that gives every stratum one."""
        return self.copies * 2 ** max(stratum.depth for stratum in self.strata)

    @property
    def seconds(self) -> float:
        """The modelled cost of mapping one point."""
        flows = sum(s.flow.seconds / 2**s.depth for s in self.strata if s.flow)
        terms = sum(1 + c.drivers if not c.is_affine else 0.25 for c in self.mixture.components)
        terms += 1.5 * len(self.strata) * self.balanced
        return _SECONDS_PER_COORDINATE * self.dim * (3 + terms * (len(self.strata) > 1)) + flows

    def __repr__(self) -> str:
        flows = sum(stratum.flow is not None for stratum in self.strata)
        return (
            f"Transport(dim={self.dim}, charts={len(self.strata)}, flows={flows}, "
            f"points={self.point_set!r})"
        )

    def with_bases(self, bases: list[Base]) -> "Transport":
        """The same maps on other bases."""
        strata = (replace(s, base=base) for s, base in zip(self.strata, bases, strict=True))
        return replace(self, strata=tuple(strata))

    def without_flows(self) -> "Transport":
        """The same bases and components, which are far quicker to invert."""
        return replace(self, strata=tuple(replace(s, flow=None) for s in self.strata))

    def push(self, index: int, cube: np.ndarray) -> Mapped:
        """Send points of the cube through one stratum.

        The weights of n 2^-depth points from each stratum, summed and divided by n, estimate the
        density's mass.
        """
        stratum, component = self.strata[index], self.mixture.components[index]
        with np.errstate(all="ignore"):
            latent, log_base = stratum.base.from_cube(cube)
            z, log_flow, sign = stratum.flow.forward(latent) if stratum.flow else (latent, 0.0, 1.0)
            points, log_jacobian = component.forward(z)
            log_factor = log_jacobian + log_flow - log_base + stratum.depth * np.log(2)
            if len(self.strata) > 1:
                log_factor += self.log_responsibility(index, points)
            distance = row_sums(np.abs(points))
            log_factor[~(distance < _FARTHEST)] = -np.inf
        walls = component.walls if isinstance(component, Flattened) else None
        return Mapped(points, log_factor, sign, latent, log_base, distance, walls)

    def log_responsibility(self, index: int, points: np.ndarray) -> np.ndarray:
        """The log of the share of the density that one stratum integrates."""
        if self.balanced:
            return self._balanced_shares(points)[index]
        return self.mixture.log_responsibility(index, points)

    def folds(self, rng: np.random.Generator) -> bool:
        """Whether any flow runs backwards at one of a few thousand points."""
        cube = rng.uniform(1e-12, 1, (4096, self.dim))
        return any(np.any(self.push(k, cube).sign < 0) for k, s in enumerate(self.strata) if s.flow)

    def pull(self, index: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The base points that one stratum sends to `points`, and the log Jacobian of that step."""
        with np.errstate(all="ignore"):
            z, log_jacobian = self.mixture.components[index].inverse(points)
            flow = self.strata[index].flow
            if flow is None or not len(points):
                return z, log_jacobian
            latent = flow.inverse(z)
            return latent, log_jacobian + flow.forward(latent)[1]

    def reach(self, points: np.ndarray) -> Reach:
        """The weights that the strata would give `points`, and how far out those lie."""
        log_factor, rarity = np.full(len(points), -np.inf), np.zeros(len(points))
        if self.balanced:
            shares = [
                (np.flatnonzero(own > -30), own[own > -30]) for own in self._balanced_shares(points)
            ]
        else:
            shares = self.mixture.responsibilities(points)
        for index, (rows, own) in enumerate(shares):
            if len(rows):
                log_density, own_rarity = self._placing(index, points[rows])
                log_factor[rows] = np.logaddexp(log_factor[rows], 2 * own - log_density)
                rarity[rows] += np.exp(own) * own_rarity
        return Reach(log_factor, rarity)

    def log_point_density(self, points: np.ndarray) -> np.ndarray:
        """Roughly how densely the strata together place their points."""
        nearby: list[Any] = [slice(None)] * len(self.strata)
        if len(self.strata) > 16:
            nearby = [rows for rows, _ in self.mixture.responsibilities(points, -200)]
        total = np.full(len(points), -np.inf)
        for index, rows in enumerate(nearby):
            if len(own := points[rows]):
                total[rows] = np.logaddexp(total[rows], self._placing(index, own, np.float32)[0])
        return total

    def _balanced_shares(self, points: np.ndarray) -> np.ndarray:
        """Flows are left out, since any shares that sum to 1 will do and inverting them is slow."""
        plain = self.without_flows()
        return log_shares(np.array([plain._placing(k, points)[0] for k in range(len(self.strata))]))

    def _placing(
        self, index: int, points: np.ndarray, dtype: type = float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log density of one stratum's share of the points, and their rarity."""
        stratum, (latent, log_jacobian) = self.strata[index], self.pull(index, points)
        with np.errstate(all="ignore"):
            log_base = row_sums(stratum.base.log_densities(latent.astype(dtype, copy=False)))
            log_density = log_base - log_jacobian - stratum.depth * np.log(2)
        rarity = stratum.base.log_densities(np.zeros(self.dim)).sum() - log_base
        return np.fmax(log_density, -1e100), np.fmin(rarity, 1e100)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MultilevelTransport(Transport):
    """A transport of a model's global parameters, and a map of its `locals` given those."""

    locals: LocalMap

    @property
    def target_dim(self) -> int:
        return len(self.locals.centre)

    @property
    def copies(self) -> int:
        return 2

    @property
    def evaluations_per_point(self) -> float:
        return self.locals.gradients / 2

    def own_coordinates(self, points: np.ndarray) -> np.ndarray:
        return points[:, self.locals.shared]

    def embedded(self, points: np.ndarray) -> np.ndarray:
        return self.locals.embedded(points)

    def __repr__(self) -> str:
        count, kind = len(self.locals.local), self.locals.kind
        return f"{super().__repr__()[:-1]}, locals={count}, given by {kind!r})"


def _dyadic_depths(importance: np.ndarray) -> list[int]:
    """Shares 2^-depth that sum to 1 and follow `importance`, by Huffman's construction.

    Each stratum thus gets a whole power of two of the points, as nets and lattices need.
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
