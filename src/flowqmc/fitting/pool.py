"""The record of a fit's evaluations, and the one weighted sample that they make together."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Transport
from flowqmc.points import cube_points
from flowqmc.targets.density import LogDensity

_RECENT_ROUNDS = 6
_RECENT_AUDITS = 2
_MANY_HITS = 32


@dataclass(eq=False)
class _Batch:
    """Points of positive density, and the log of how densely some sources put points there.

    Attributes:
        log_counts: for rounds, by their index.
        log_chain_counts: for the chains that made these points, if any did.
    """

    points: np.ndarray
    log_density: np.ndarray
    log_chain_counts: np.ndarray | None = None
    log_counts: dict[int, np.ndarray] = field(default_factory=dict)


class _Round(NamedTuple):
    proposal: Transport
    size: int
    batch: _Batch


class Pool:
    """Rounds of importance sampling, to which more are only ever added.

    A point is weighted as a draw from all the recent proposals at once. One that was a rare find
    thus loses its huge weight when a later round covers the place, and mass that only the last
    round reaches counts in full. An audit's particles count where no round reaches.
    """

    def __init__(self, density: LogDensity, rng: np.random.Generator) -> None:
        self.density, self.rng = density, rng
        self._rounds: list[_Round] = []
        self._particles: list[_Batch] = []
        self._draws: Draws | None = None

    def __len__(self) -> int:
        return len(self._rounds)

    def sample(self, proposal: Transport, n: int) -> list[Draws]:
        """Add a round of about `n` points. Returns those of each stratum, weighted on their own."""
        by_stratum = sample_strata(self.density, proposal, n, self.rng)
        joined, size = Draws.joined(by_stratum), sum(map(len, by_stratum))
        kept = joined.take(np.flatnonzero(joined.log_density > -np.inf))
        self._rounds.append(_Round(proposal, size, _Batch(kept.points, kept.log_density)))
        self._draws = None
        return by_stratum

    def add_particles(self, particles: Draws) -> None:
        """Add states of chains, whose weights estimate the mass that they stand for."""
        kept = particles.take(np.flatnonzero(particles.log_weights > -np.inf))
        if len(kept):
            log_counts = kept.log_density - kept.log_weights
            self._particles.append(_Batch(kept.points, kept.log_density, log_counts))
            self._draws = None

    @property
    def draws(self) -> Draws:
        """The recent rounds as one weighted sample, whose total weight estimates the mass."""
        if self._draws is None:
            recent = range(len(self))[-_RECENT_ROUNDS:]
            batches = [self._rounds[index].batch for index in recent]
            batches += self._particles[-_RECENT_AUDITS:]
            weighted = [self._weighted(batch, recent) for batch in batches]
            self._draws = Draws.joined([Draws.empty(self.density.dim), *weighted])
        return self._draws

    def unmet(self, tops: Draws) -> Draws:
        """Modes, each as one point with its mass; less those that `draws` hold many points of."""
        if not len(tops):
            return tops
        recent = self._rounds[-_RECENT_ROUNDS:]
        log_counts = [math.log(r.size) + r.proposal.log_point_density(tops.points) for r in recent]
        log_hits = np.logaddexp.reduce(log_counts) + tops.log_weights - tops.log_density
        return tops.take(log_hits < math.log(_MANY_HITS))

    def _weighted(self, own: _Batch, recent: range) -> Draws:
        for index in set(recent) - own.log_counts.keys():
            other = self._rounds[index]
            log_density = other.proposal.log_point_density(own.points)
            own.log_counts[index] = math.log(other.size) + log_density
        log_count = np.logaddexp.reduce([own.log_counts[index] for index in recent])
        if own.log_chain_counts is not None:
            # A particle counts by the chance that the rounds met no mass so hard to reach.
            order = np.argsort(log_count - own.log_density)
            hits = np.cumsum(np.exp(np.minimum(log_count - own.log_chain_counts, 50))[order])
            log_count = own.log_chain_counts + hits[np.argsort(order)]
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
