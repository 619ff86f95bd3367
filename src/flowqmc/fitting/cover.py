"""From a density, and perhaps draws, to a mixture that covers every mode that the search finds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from flowqmc.fitting import mixture_fit
from flowqmc.fitting.adaptation import Adapted, Aims, adapt
from flowqmc.fitting.chain_fit import clustered, from_chains
from flowqmc.fitting.component_fit import covering, needed_size
from flowqmc.fitting.laplace import Peak
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.search import ModeSearch
from flowqmc.fitting.widening import exploring
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import MAX_COMPONENTS, Mixture
from flowqmc.maps.transport import Transport
from flowqmc.targets.density import LogDensity

_TOLERABLE_VARIANCE = 2.0  # of the log weights; above it, the next start gets its turn
_UNCOVERED_WEIGHT = 100.0


@dataclass(frozen=True, eq=False)
class Cover:
    """A mixture for the pool's density, with the search and the evaluations behind it.

    Attributes:
        known: draws from elsewhere, which show where to look and need not be exact.
        earlier: the mixture of an earlier fit, to go on from.
        search_was_cut: the budget ended the search.
        has_loose_ends: it ended a search for rare outputs too soon.
    """

    search: ModeSearch
    pool: Pool
    aims: Aims
    known: Draws
    earlier: Mixture | None = None
    fit: Adapted | None = None
    search_was_cut: bool = False
    has_loose_ends: bool = False

    @property
    def density(self) -> LogDensity:
        return self.pool.density

    @property
    def mixture(self) -> Mixture:
        """The fit; or the best that can be said without one."""
        if self.fit is not None:
            return self.fit.mixture
        if self.modes and self.modes[0].is_regular and self.aims.components is None:
            return gaussians_of(self.modes)
        points = Draws.joined([self.known, self.search.highest_starts])
        points = replace(points, log_weights=points.log_density)
        return Mixture.of([covering(mixture_fit.tempered(points))])

    @property
    def modes(self) -> list[Peak]:
        """The peaks that may hold any mass worth counting, the heaviest first."""
        peaks = sorted(self.search.peaks, key=lambda peak: -peak.log_mass)[:MAX_COMPONENTS]
        return [p for p in peaks if p.log_mass >= peaks[0].log_mass + self.aims.log_negligible]

    @property
    def searched(self) -> bool:
        """Whether the search went far enough to expect no more modes."""
        search, modes = self.search, self.modes
        if self.has_loose_ends or not self.search_was_cut:
            return not self.has_loose_ends
        quiet = len(modes) == 1 or search.spent > 2 * search.spent_on(modes)
        return quiet and search.spent >= search.effort.least

    def with_uncovered(
        self, peaks: list[Peak], transport: Transport, log_negligible: float
    ) -> Mixture | None:
        """The transport's mixture with those of the peaks that it would seldom meet, if any.

        The lightest are left out, as many as hold a negligible share together.
        """
        if not peaks:
            return None
        log_mass, room = self.pool.draws.log_mass, MAX_COMPONENTS - len(transport.mixture)
        factors = transport.reach(np.array([peak.gaussian.centre for peak in peaks])).log_factor
        limit = log_mass + math.log(_UNCOVERED_WEIGHT)
        peaks = [p for p, factor in zip(peaks, factors, strict=True) if p.height + factor > limit]
        peaks.sort(key=lambda peak: peak.log_mass)
        totals = np.logaddexp.accumulate([peak.log_mass for peak in peaks]) - log_mass
        if not (count := min(int(np.sum(totals > log_negligible)), room)):
            return None
        return transport.mixture.joined(gaussians_of(peaks[-count:]), totals[-1].clip(-5, 5))


def gaussians_of(peaks: list[Peak]) -> Mixture:
    """Laplace's approximations as a mixture."""
    return Mixture.of([peak.gaussian for peak in peaks], [peak.log_mass for peak in peaks])


def searched(cover: Cover, at_least: float = 0) -> Cover:
    """Search on, with at most half of what is left of the budget."""
    with cover.density.budget.phase(0.5):
        if not cover.search.spent and len(cover.known):
            starts = cover.known.resampled(min(len(cover.known), 256), cover.pool.rng)
            cover.search.ascend_from(starts, 2)
            cover.search.ascend_from(starts, 8)
        cover.search.run(at_least)
        return cover
    return replace(cover, search_was_cut=True)


def covered(cover: Cover, at_least: float = 0) -> Cover:
    """Search and adapt in turn, for as long as modes turn up that the mixture does not cover."""
    search, budget = cover.search, cover.density.budget
    while True:
        tried, before = len(search.peaks) * (cover.fit is not None), cover.fit
        cover = searched(cover, at_least)
        if not search.peaks:
            return cover
        with budget.phase(0.6):
            for better in _fits(cover, search.peaks[tried:]):
                cover = better
                budget.require()
        modes = [peak for peak in cover.modes if peak.is_regular]
        is_fruitful = cover.fit is not before and search.spent < 2 * search.spent_on(modes)
        if cover.search_was_cut or not is_fruitful or len(modes) < 2:
            return cover
        at_least = min(2 * search.spent, search.effort.most)
        if search.spent >= at_least:
            return replace(cover, search_was_cut=True)


def _fits(cover: Cover, new_peaks: list[Peak]) -> Iterator[Cover]:
    """Ever better covers: from one start after another, and then with any modes left out."""
    aims = cover.aims._replace(components=None)
    if cover.fit is None:
        for start, patience in _starts(cover):
            best = cover.fit
            for fit in adapt(cover.pool, start, aims, patience):
                yield (cover := replace(cover, fit=max(fit, best or fit, key=_rank)))
            if cover.fit and cover.fit.settled and cover.fit.variance < _TOLERABLE_VARIANCE:
                break
    if cover.fit is None:
        return
    if start := cover.with_uncovered(new_peaks, exploring(cover.mixture), aims.log_negligible):
        for fit in adapt(cover.pool, start, aims):
            yield (cover := replace(cover, fit=fit))
    if (count := cover.aims.components) and count != len(cover.mixture):
        start = mixture_fit.resized(cover.pool.draws, count, aims.shapes)
        yield replace(cover, fit=Adapted(start, settled=bool(cover.fit and cover.fit.settled)))


def _rank(fit: Adapted) -> float:
    return fit.merit + fit.settled


def _starts(cover: Cover) -> Iterator[tuple[Mixture, int]]:
    """Mixtures to adapt from, the most promising first, and the poor rounds that each may take."""
    search, pool, modes, known = cover.search, cover.pool, cover.modes, cover.known
    shapes = cover.aims.shapes._replace(curve_above=max(cover.aims.shapes.curve_above, 0.1))

    def chains(sources: list[Draws], length: int = 1, width: int = 1) -> Mixture:
        sources = [source for source in sources if len(source)] or [search.highest_starts]
        return from_chains(pool.density, sources, length, width, shapes, pool.rng)

    if cover.earlier is not None:
        yield cover.earlier, 1
    if modes[0].on_wall:  # walls may part many regions, which no chain can leave
        yield chains([search.highest_starts, known], width=3 if len(modes) > 1 else 1), 2
    if modes[0].is_regular or len(modes) <= mixture_fit.MANY_COMPONENTS:  # or else they are a ridge
        yield gaussians_of(modes), 0
    if known.effective_size > needed_size(pool.density.dim):
        yield clustered([known.resampled(min(len(known), 4096), pool.rng)], shapes), 1
    # The mode of a funnel lies far from its mass, and the prior's draws may be nearer.
    yield (
        chains(
            [search.highest_starts if not modes[0].is_regular else mixture_fit.tempered(pool.draws)]
        ),
        2,
    )
    yield chains([mixture_fit.tempered(pool.draws)], length=3), 2
