"""Adaptive importance sampling: draw from the mixture, refit it, and repeat until it stops improving."""

import math
from dataclasses import dataclass, field

import numpy as np

from flowqmc.exploration import mixture_fit
from flowqmc.exploration.mixture_fit import misfit, needed_size
from flowqmc.points import cube_points
from flowqmc.targets.density import LogDensity, is_costly
from flowqmc.transport.draws import Draws
from flowqmc.transport.mixture import Mixture
from flowqmc.transport.transport import Transport
from flowqmc.transport.widening import exploring_base
from flowqmc.weights import effective_size, from_logs

POOR_MISFIT = 0.3  # above this, more components are tried

_MOST_ROUNDS = 40
_POOLED_ROUNDS = 5
_PATIENCE = 5


@dataclass(frozen=True)
class Aims:
    """How far adaptation should go."""

    misfit: float
    fewest_charts: int
    most_charts: int
    curved: bool


@dataclass
class Adaptation:
    """A mixture on its way to a density. It is usable whenever the budget runs out."""

    density: LogDensity
    mixture: Mixture
    aims: Aims
    rng: np.random.Generator
    rounds: list[Draws] = field(default_factory=list)
    misfit: float = math.inf  # measured on draws that the mixture was not fitted to
    settled: bool = False

    @property
    def draws(self) -> Draws:
        """The recent rounds as one weighted sample."""
        return Draws.pooled(self.rounds[-_POOLED_ROUNDS:])

    def run(self) -> None:
        """Iterate until the misfit meets the aim or stalls, or no progress is being made."""
        best_progress, stale, may_split = -math.inf, 0, True
        for _ in range(_MOST_ROUNDS):
            previous_misfit = self.misfit
            previous_mass = self.rounds[-1].log_mass if self.rounds else math.nan
            informative = self._step()
            latest = self.rounds[-1]
            if informative:
                steady = (
                    abs(latest.log_mass - previous_mass) < 0.05 + 4 / latest.effective_size**0.5
                )
                stalled = steady and self.misfit > 0.6 * previous_misfit
                self.settled = self.settled or stalled or self.misfit < self.aims.misfit
                lacking = len(self.mixture) < self.aims.fewest_charts
                if (lacking or (stalled and self.misfit > POOR_MISFIT)) and may_split:
                    may_split = self._try_splitting(lacking)
                    if may_split:
                        continue
                if stalled or self.misfit < self.aims.misfit:
                    return
            else:
                progress = latest.log_mass + 2 * math.log(latest.effective_size + 1e-9)
                stale = 0 if progress > best_progress + 0.3 else stale + 1
                best_progress = max(best_progress, progress)
                if stale == _PATIENCE or not latest.effective_size:
                    return

    def _step(self) -> bool:
        """One round. Returns whether every component now has enough draws for a full fit."""
        mixture, dim = self.mixture, self.mixture.dim
        by_chart = explore_charts(self.density, mixture, self._round_size(), self.rng)
        self.rounds.append(Draws.joined(by_chart))
        draws = self.draws
        if not draws.effective_size:
            return False
        self.misfit = misfit(mixture, self.rounds[-1])
        if self.misfit < mixture_fit.EXACT and len(mixture) == 1:
            return True
        refitted = mixture_fit.refit(mixture, draws, self.aims.curved)
        components, informative = list(refitted.components), True
        for k, own in enumerate(by_chart):
            if components[k] is mixture.components[k]:
                components[k] = mixture_fit.tempered_step(
                    components[k], own.points, own.log_weights
                )
                informative &= bool(refitted.log_masses[k] < -7)
        self.mixture = Mixture.of(components, refitted.log_masses)
        if len(mixture) > self.aims.fewest_charts:
            self.mixture = mixture_fit.pruned(self.mixture, draws)
        return (
            informative
            and effective_size(from_logs(self.rounds[-1].log_weights)) > needed_size(dim) / 2
        )

    def _try_splitting(self, forced: bool) -> bool:
        draws, grown = self.draws, self.mixture
        affordable = draws.effective_size / (2 * needed_size(grown.dim))
        most = self.aims.fewest_charts if forced else int(min(self.aims.most_charts, affordable))
        to_beat = math.inf if forced else 0.7 * misfit(self.mixture, draws)
        for _ in range(2):  # a ring gains little from one cut, and much from two
            if len(grown) >= most:
                break
            self.density.budget.require()
            grown = mixture_fit.split(grown, draws, most)
            rival = mixture_fit.refit(grown, draws, self.aims.curved)
            if misfit(rival, draws) < to_beat:
                self.mixture = rival
                return True
        return False

    def _round_size(self) -> int:
        dim, charts = self.mixture.dim, len(self.mixture)
        if is_costly(self.density):
            wanted = max(256, charts * max(128, 8 * dim * (dim + 3) // 2))
        else:
            wanted = max(4096, charts * max(512, min(8 * dim * (dim + 3), 64 * dim + 6000)))
        wanted = min(wanted, 2**16, max(self.density.budget.evaluations_left / 3, 32))
        return 2 ** round(math.log2(wanted))


def explore_charts(
    density: LogDensity, mixture: Mixture, n: int, rng: np.random.Generator
) -> list[Draws]:
    """About `n` points in all from heavy-tailed versions of the components, one batch for each."""
    return sample_charts(
        density, Transport.over(mixture, [exploring_base(mixture.dim)] * len(mixture)), n, rng
    )


def sample_charts(
    density: LogDensity, transport: Transport, n: int, rng: np.random.Generator
) -> list[Draws]:
    """The weighted points of one replicate, chart by chart."""
    n, seed = max(n, transport.fewest_points), int(rng.integers(2**62))
    mapped = [
        transport.push(k, cube_points("sobol", transport.dim, 0, n >> chart.depth, [(seed, k)])[0])
        for k, chart in enumerate(transport.charts)
    ]
    log_density = density.log_prob(np.concatenate([m.points for m in mapped]))
    by_chart = np.split(log_density, np.cumsum([len(m.points) for m in mapped])[:-1])
    return [
        Draws(m.points, values, m.log_weights(values) - math.log(n))
        for m, values in zip(mapped, by_chart, strict=True)
    ]
