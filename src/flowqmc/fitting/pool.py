"""The record of a fit's evaluations, and the one weighted sample that they make together."""

import math
from dataclasses import dataclass, field

import numpy as np

from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Transport
from flowqmc.points import cube_points
from flowqmc.targets.density import LogDensity

_RECENT_ROUNDS = 6


@dataclass(eq=False)
class _Round:
    """The points of positive density among `size` from one proposal."""

    proposal: Transport
    size: int
    points: np.ndarray
    log_density: np.ndarray
    log_counts: dict[int, np.ndarray] = field(default_factory=dict)  # of each round's points here


class Pool:
    """Rounds of importance sampling, to which more are only ever added.

    A point is weighted as a draw from all the recent proposals at once. One that was a rare find
    thus loses its huge weight when a later round covers the place, and mass that only the last
    round reaches counts in full.
    """

    def __init__(self, density: LogDensity, rng: np.random.Generator) -> None:
        self.density, self.rng = density, rng
        self._rounds: list[_Round] = []
        self._draws: Draws | None = None

    def __len__(self) -> int:
        return len(self._rounds)

    def sample(self, proposal: Transport, n: int) -> list[Draws]:
        """Add a round of about `n` points. Returns those of each stratum, weighted on their own."""
        by_stratum = sample_strata(self.density, proposal, n, self.rng)
        joined, size = Draws.joined(by_stratum), sum(map(len, by_stratum))
        kept = joined.take(np.flatnonzero(joined.log_density > -np.inf))
        self._rounds.append(_Round(proposal, size, kept.points, kept.log_density))
        self._draws = None
        return by_stratum

    @property
    def draws(self) -> Draws:
        """The recent rounds as one weighted sample, whose total weight estimates the mass."""
        if self._draws is None:
            recent = range(len(self))[-_RECENT_ROUNDS:]
            self._draws = Draws.joined(
                [Draws.empty(self.density.dim)]
                + [self._weighted(self._rounds[index], recent) for index in recent]
            )
        return self._draws

    def _weighted(self, own: _Round, recent: range) -> Draws:
        for index in set(recent) - own.log_counts.keys():
            other = self._rounds[index]
            log_density = other.proposal.log_point_density(own.points)
            own.log_counts[index] = math.log(other.size) + log_density
        log_count = np.logaddexp.reduce([own.log_counts[index] for index in recent])
        # Far out a map overflows, and cannot be inverted at its own points.
        log_weights = np.where(log_count > -1e4, own.log_density - log_count, -np.inf)
        return Draws(own.points, own.log_density, log_weights)


def sample_strata(
    density: LogDensity, transport: Transport, n: int, rng: np.random.Generator
) -> list[Draws]:
    """The weighted points of one replicate, stratum by stratum. `n` is a power of two."""
    n, seed = max(n, transport.fewest_points), int(rng.integers(2**62))
    mapped = [
        transport.push(k, cube_points("sobol", transport.dim, 0, n >> s.depth, [(seed, k)])[0])
        for k, s in enumerate(transport.strata)
    ]
    log_density = density.log_prob(np.concatenate([m.points for m in mapped]))
    by_stratum = np.split(log_density, np.cumsum([len(m.points) for m in mapped])[:-1])
    return [
        Draws(m.points, values, m.log_weights(values) - math.log(n))
        for m, values in zip(mapped, by_stratum, strict=True)
    ]
