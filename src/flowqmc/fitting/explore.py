"""From a density, and perhaps draws, to a mixture that covers its mass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from flowqmc.fitting import mixture_fit
from flowqmc.fitting.adaptation import Adaptation, Aims, explore_charts
from flowqmc.fitting.peaks import PeakSearch, Scatter
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Transport
from flowqmc.targets.density import LogDensity, is_costly

_FIRST_PATIENCE = 6  # poor rounds, after which the next start gets its turn
_TOLERABLE_MISFIT = 2.0
_UNCOVERED_WEIGHT = 1e4  # points that would weigh this many times the average are never reached


@dataclass
class Exploration:
    """Where the mass is. It is filled in step by step, and usable whenever the budget runs out."""

    density: LogDensity
    aims: Aims
    rng: np.random.Generator
    known: Draws | None = None  # draws from elsewhere, with weights that sum to 1
    patient: bool = True  # whether to search for as long as the support or a mode may be missing
    attempts: list[Adaptation] = field(default_factory=list)
    witnesses: list[Draws] = field(default_factory=list)  # draws from outside the attempts

    def __post_init__(self) -> None:
        self.search = PeakSearch(self.density, self.rng, self.patient)

    def run(self, scatter: Scatter) -> None:
        """Search for peaks, then adapt a mixture from one start after another until one is good."""
        with self.density.budget.phase(0.7):
            self.search.run(scatter, self.known)
        if self.search.scattered is None:
            return
        for start in self._starts():
            self.attempts.append(attempt := Adaptation(self.density, start, self.aims, self.rng))
            attempt.run(_FIRST_PATIENCE)
            if self.best.settled and self.best.misfit < _TOLERABLE_MISFIT:
                return
        if self.attempts and not self.best.settled:
            # Where a few points carry each round, MCMC gets further than more rounds would.
            hopeless = self.best.rounds[-1].effective_size < self.density.dim / 2
            if not (hopeless and self.density.differentiable and not is_costly(self.density)):
                self.best.run()

    def restart_from(self, known: Draws) -> None:
        """Try again with draws of the density."""
        self.known = known
        start = self._covering(known, self.aims.fewest_charts)
        self.attempts.append(attempt := Adaptation(self.density, start, self.aims, self.rng))
        attempt.run(_FIRST_PATIENCE)

    @property
    def best(self) -> Adaptation:
        """Of the attempts that found nearly all the mass that any did, the one that fits best."""
        attempts = [attempt for attempt in self.attempts if attempt.rounds]
        if not attempts:
            return Adaptation(self.density, self._guess(), self.aims, self.rng)
        lowest = max(
            a.draws.log_mass - 4 / (a.draws.effective_size + 1e-9) ** 0.5 for a in attempts
        )
        complete = [a for a in attempts if a.draws.log_mass >= lowest - 0.02]
        return min(complete, key=lambda a: (not a.settled, a.misfit * len(a.mixture) ** 0.25))

    def weigh_peaks(self) -> Draws:
        """One round from the Gaussians of all the peaks, with no adapting."""
        mixture = self._peak_mixture()
        size = 2 ** math.ceil(math.log2(len(mixture) * (128 if is_costly(self.density) else 4096)))
        return Draws.joined(explore_charts(self.density, mixture, min(size, 2**15), self.rng))

    def uncovered_mass(self, transport: Transport) -> float:
        """The largest share of the mass that any of our searches found out of the map's reach."""
        rounds = [draws for a in self.attempts for draws in (a.rounds[:1] + a.rounds[1:][-1:])]
        if not (witnesses := rounds + self.witnesses):
            return 0.0
        if (log_mass := (self.best.draws if rounds else witnesses[0]).log_mass) == -math.inf:
            return 0.0
        if (known := self.known) is not None:
            witnesses.append(Draws(known.points, known.log_density, known.log_weights + log_mass))
        if self.search.unclaimed:
            points, heights = map(np.array, zip(*self.search.unclaimed, strict=True))
            volume = np.median([peak.log_mass - peak.height for peak in self.search.peaks])
            witnesses.append(Draws(points, heights, heights + volume))
        samples = filter(len, (draws.thinned(1024) for draws in witnesses))
        missed = (transport.missed_mass(draws, log_mass, _UNCOVERED_WEIGHT) for draws in samples)
        return min(max(missed, default=0.0), 1.0)

    def _starts(self) -> Iterator[Mixture]:
        """Mixtures to adapt from, the most promising first."""
        known, aims = self.known, self.aims
        if known is not None and known.effective_size < mixture_fit.needed_size(self.density.dim):
            known = None
        peaks = self._peak_mixture() if self.search.peaks else None
        if peaks is not None and (len(peaks) > aims.most_charts or self.search.unclaimed):
            # More peaks than charts, or the endless peaks of a ridge: try to cover them together.
            self.witnesses.append(weighed := self.weigh_peaks())
            draws = known or mixture_fit.tempered(weighed)
            yield self._covering(
                draws, min(aims.most_charts, 2 if aims.fewest_charts == 1 else len(peaks))
            )
        elif peaks is not None and not (known and len(peaks) == 1 and self._disagree(peaks, known)):
            yield peaks
            peaks = None
        if known is not None and not self.witnesses:
            yield self._covering(known, aims.fewest_charts)
        if peaks is not None and len(peaks) <= aims.most_charts:
            yield peaks
        yield self._broad()

    def _guess(self) -> Mixture:
        """The best that can be said with no more evaluations."""
        fits = 0 < len(self.search.significant) <= self.aims.most_charts
        return self._peak_mixture() if fits else self._broad()

    def _broad(self) -> Mixture:
        found = self.known or self.search.scattered
        assert found is not None
        return Mixture.of([mixture_fit.covering(mixture_fit.tempered(found))])

    def _peak_mixture(self) -> Mixture:
        peaks = self.search.significant
        return Mixture.of([peak.gaussian for peak in peaks], [peak.log_mass for peak in peaks])

    @staticmethod
    def _disagree(peaks: Mixture, known: Draws) -> bool:
        """Whether most draws lie where the peaks' Gaussians put nothing, as in a funnel."""
        surprises = known.log_density - peaks.log_prob(known.points)
        return bool(np.subtract(*np.quantile(surprises, [0.75, 0.25])) > 5)

    def _covering(self, draws: Draws, charts: int) -> Mixture:
        draws = draws.thinned(len(draws))
        mixture = Mixture.of([mixture_fit.covering(draws)])
        for _ in range(charts - 1):
            if len(mixture) < charts:
                mixture = mixture_fit.split(mixture, draws, charts)
        return mixture_fit.refit(mixture, draws, self.aims.curve_above)
