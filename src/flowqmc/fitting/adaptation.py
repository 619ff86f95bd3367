"""Adaptive importance sampling: draw from the mixture and refit it until it stops improving."""

import math
from dataclasses import dataclass, field

import numpy as np

from flowqmc.execution import one_blas_thread
from flowqmc.fitting import mixture_fit
from flowqmc.fitting.arms import missed_arms
from flowqmc.fitting.mixture_fit import misfit, needed_size
from flowqmc.fitting.widening import exploring_base
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import RUNAWAY, Transport
from flowqmc.points import cube_points
from flowqmc.targets.density import LogDensity, is_costly

POOR_MISFIT = 0.3  # above this, more components are tried

_MOST_ROUNDS = 40
_POOLED_ROUNDS = 5
_STALE_ROUNDS = 6
_SETTLING_SHARE = 0.03
_MOST_ARM_SEARCHES = 3
_MOST_NEW_ARMS = 4
_THINNEST = 1e11  # the length of a ridge over its width
_RARE_WEIGHT = 30.0


@dataclass(frozen=True)
class Aims:
    """How far adaptation should go."""

    misfit: float
    ample_share: float  # an effective share of the points at which more charts would not pay
    fewest_charts: int
    most_charts: int
    curve_above: float  # the misfit from which a component may be more than affine
    negligible_mass: float  # a share that may be left uncovered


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
    unsplit: Mixture | None = None  # the mixture as it was before any component was split
    _armless: Mixture | None = None
    _arm_searches: int = 0
    _first_pooled: int = 0
    _pooled: tuple[int, Draws] | None = None

    @property
    def draws(self) -> Draws:
        """The recent rounds as one weighted sample."""
        if self._pooled is None or self._pooled[0] != len(self.rounds):
            recent = (self.rounds[self._first_pooled :] or self.rounds)[-_POOLED_ROUNDS:]
            self._pooled = len(self.rounds), Draws.pooled(recent)
        return self._pooled[1]

    @property
    def found_arms(self) -> bool:
        """Whether any tail was seen to bend away from the mixture."""
        return self._armless is not None

    def run(self, patience: int = _MOST_ROUNDS) -> None:
        """Iterate until the misfit meets the aim or stalls, or for `patience` poor rounds."""
        best_progress, stale, stalls, may_split = -math.inf, 0, 0, True
        while len(self.rounds) < _MOST_ROUNDS and patience and stale < _STALE_ROUNDS:
            previous_misfit = self.misfit
            previous_mass = self.rounds[-1].log_mass if self.rounds else math.nan
            informative, latest = self.step(), self.rounds[-1]
            if not latest.effective_size or self._has_run_away():
                self.settled = False
                return
            if not informative:
                progress = latest.log_mass + 2 * math.log(latest.effective_size)
                stale = 0 if progress > best_progress + 0.3 else stale + 1
                best_progress, patience = max(best_progress, progress), patience - 1
                continue
            steady = abs(latest.log_mass - previous_mass) < 0.02 + 3 / latest.effective_size**0.5
            stalls = stalls + 1 if steady and self.misfit > 0.6 * previous_misfit else 0
            stalled = stalls > (self.misfit > 1)  # a poor fit is measured poorly, so ask twice
            self.settled = stalled or self.misfit < self.aims.misfit
            lacking = len(self.mixture) < self.aims.fewest_charts
            poor = (
                self.misfit > POOR_MISFIT
                and latest.effective_size < self.aims.ample_share * len(latest)
            )
            if may_split and (lacking or (stalled and poor)):
                may_split = self._try_splitting(lacking)
                if may_split:
                    stalls = 0
                    continue
            if self.settled and self._add_arms():
                stalls = 0
            elif self.settled:
                self._absorb_arms()
                return

    def step(self) -> bool:
        """One round. Returns whether it told enough of every component for a full fit."""
        by_chart = explore_charts(self.density, self.mixture, self._round_size(), self.rng)
        self.rounds.append(Draws.joined(by_chart))
        with one_blas_thread(), np.errstate(all="ignore"):
            return bool(self.draws.effective_size) and self._learn(by_chart)

    def _learn(self, by_chart: list[Draws]) -> bool:
        mixture, draws, needed = self.mixture, self.draws, needed_size(self.mixture.dim)
        self.misfit = misfit(mixture, self.rounds[-1])
        is_exact = self.misfit < mixture_fit.EXACT
        if is_exact and all(own.effective_size > len(own) / 4 for own in by_chart):
            return True
        curve_above = mixture_fit.curving_threshold(mixture, self.aims.curve_above)
        pieces, components, informative = mixture_fit.pieces_of(mixture, draws), [], True
        for old, piece, own in zip(mixture.components, pieces, by_chart, strict=True):
            telling = (
                own.effective_size > _SETTLING_SHARE * len(own) and piece.effective_size > needed
            )
            informative &= telling or piece.log_mass < draws.log_mass - 7
            if not telling or piece.effective_size < mixture_fit.TELLING_SHARE * len(own):
                piece = mixture_fit.tempered(own)
            components.append(
                mixture_fit.fit_component(old, piece, curve_above) if len(piece) else old
            )
        self.mixture = mixture_fit.weighed(components, pieces)
        if len(mixture) > self.aims.fewest_charts:
            self.mixture = mixture_fit.pruned(self.mixture, draws)
        return informative

    def _has_run_away(self) -> bool:
        """An improper density draws the mixture outwards, until float64 can hold no more."""
        for component in self.mixture.components:
            spreads = np.abs(component.frame).max(axis=1)
            thinness = np.abs(component.inverse_frame * spreads).max()
            if not (spreads.max() < RUNAWAY and thinness < _THINNEST):
                return True
        return False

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
            rival = mixture_fit.refit(grown, draws, self.aims.curve_above)
            if misfit(rival, draws) < to_beat:
                self.unsplit, self.mixture = self.unsplit or self.mixture, rival
                return True
        return False

    def _add_arms(self) -> bool:
        """Give a component to each tail that bends away from the mixture; say if there was any."""
        room = min(self.aims.most_charts - len(self.mixture), _MOST_NEW_ARMS)
        is_affordable = self.density.budget.evaluations_left > 4 * self._round_size()
        matters = self.aims.negligible_mass < 1 and self.misfit > mixture_fit.EXACT
        if not (room > 0 and is_affordable and matters and self._arm_searches < _MOST_ARM_SEARCHES):
            return False
        self._arm_searches += 1
        transport = exploring(self.mixture)
        arms = missed_arms(self.density, transport, self.draws, self.aims.negligible_mass)[:room]
        if arms:
            self._armless = self._armless or self.mixture
            self.mixture = Mixture.of(
                [*self.mixture.components, *(arm.gaussian for arm in arms)],
                np.append(self.mixture.log_masses, np.log([arm.mass for arm in arms])),
            )
            # The earlier rounds never went there, and would dilute what the next ones find.
            self.settled, self._first_pooled = False, len(self.rounds)
        return bool(arms)

    def _absorb_arms(self) -> None:
        """Now that there are draws of the arms, the earlier components may bend to follow them."""
        if self._armless is None or len(self._armless) >= len(self.mixture):
            return
        with one_blas_thread():
            rival = mixture_fit.refit(self._armless, self.draws, self.aims.curve_above)
        before, after = (misfit(mixture, self.draws) for mixture in (self.mixture, rival))
        fits = after < max(2 * before, POOR_MISFIT / 3)
        if fits and self.missed_by(exploring(rival)) < self.aims.negligible_mass:
            self.mixture, self.misfit = rival, max(self.misfit, after)

    def missed_by(self, transport: Transport) -> float:
        """The share of the draws that a short run of `transport` might not reach."""
        return transport.missed_mass(self.draws.thinned(8192), self.draws.log_mass, _RARE_WEIGHT)

    def _round_size(self) -> int:
        dim, charts = self.mixture.dim, len(self.mixture)
        if is_costly(self.density):
            wanted = max(256, charts * max(128, 8 * dim * (dim + 3) // 2))
        else:
            wanted = max(4096, charts * max(512, min(8 * dim * (dim + 3), 64 * dim + 6000)))
        wanted = min(
            wanted,
            2**16,
            max(2**21 // dim, 2**14),
            max(self.density.budget.evaluations_left / 3, 32),
        )
        return 2 ** round(math.log2(wanted))


def exploring(mixture: Mixture, cuts: np.ndarray | None = None) -> Transport:
    """The components under heavy-tailed bases."""
    return Transport.over(mixture, [exploring_base(mixture.dim)] * len(mixture), cuts)


def explore_charts(
    density: LogDensity, mixture: Mixture, n: int, rng: np.random.Generator
) -> list[Draws]:
    """About `n` points in all from heavy-tailed versions of the components, one batch for each."""
    return sample_charts(density, exploring(mixture), n, rng)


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
