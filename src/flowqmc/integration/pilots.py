"""Short runs that choose how far to widen a map, and which point set to use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from flowqmc.estimation.run import Run
from flowqmc.fitting.widening import fitted_bases
from flowqmc.integration.goal import Goal
from flowqmc.integration.method import Method
from flowqmc.maps.base import Base, BaseName
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Chart, Transport
from flowqmc.points import PointSet

_HIGHEST_LEVEL = 5


class Setting(NamedTuple):
    """`level` counts steps of widening beyond what light tails need."""

    base: BaseName
    level: int
    points: PointSet


@dataclass
class Variants:
    """One set of maps, under every base and point set that `method` allows."""

    transport: Transport
    draws: Draws | None
    method: Method
    active: int | None = None  # how many leading directions matter, if not all do
    fitted_draws: int = 4096
    lowest_level: int = 0
    compared: bool = False
    _bases: dict[BaseName, list[Base]] = field(default_factory=dict, init=False)

    @property
    def usual(self) -> Setting:
        """What mostly wins in this dimension."""
        dim = self._active(self.transport.charts[0])
        level = 2 if dim <= 4 else 1 if dim <= 16 else 0
        points = "lattice" if self._effective_dim <= 4 else "sobol"
        level = max(level, self.lowest_level)
        return Setting(self.method.base or "normal", level, self.method.points or points)

    def __getitem__(self, setting: Setting) -> Transport:
        transport, method = self.transport, self.method
        if method.widening is not None:
            bases = [Base.standard(setting.base, transport.dim).widened(method.widening)] * len(
                transport.charts
            )
        else:
            fitted = enumerate(self._fitted(setting.base))
            bases = [self._widened(base, index, setting.level) for index, base in fitted]
        return replace(transport.with_bases(bases), point_set=setting.points)

    def best(self, pilot: Callable[[Transport], Run], goal: Goal, growth: float) -> Run:
        """The pilot of the best setting, found by walking from the usual one while that gains.

        The final run will be `growth` times the size of a pilot.
        """
        scores: dict[Setting, float] = {}
        runs: dict[Setting, Run] = {}

        def score(setting: Setting) -> float:
            if setting not in scores:
                run = pilot(self[setting])
                scores[setting] = pilot_error(run, goal) * self._handicap(setting, run, growth)
                if not scores[setting] > scores[best]:  # the others' points need not be kept
                    runs[setting] = run
            return scores[setting]

        best, self.compared = self.usual, True
        score(best)
        with runs[best].density.budget.phase():
            while True:
                rival = min([best, *self._neighbours(best)], key=score)
                if score(rival) > 0.9 * score(best):
                    break
                best = rival
            if self.method.base is None:
                best = min(best, best._replace(base="logistic"), key=score)
        return runs[best]

    def _neighbours(self, setting: Setting) -> list[Setting]:
        steps = (0,) if self.method.widening is not None else (1, -1, 0)
        allowed = range(self.lowest_level, _HIGHEST_LEVEL + 1)
        levels = [setting.level + step for step in steps if setting.level + step in allowed]
        neighbours = [setting._replace(level=level) for level in levels]
        if self.method.points is None:  # lattices gain the most from widening
            if setting.points == "sobol":
                neighbours.append(Setting(setting.base, max(levels), "lattice"))
            else:
                neighbours.append(Setting(setting.base, min(levels), "sobol"))
        return neighbours

    def _handicap(self, setting: Setting, run: Run, growth: float) -> float:
        """What a pilot's error does not show."""
        if setting.level == 0:  # the replicates' errors are skewed, so intervals cover less often
            return 1.3
        dim = self._effective_dim
        if setting.points != "lattice" or dim > 4 or run.job.reference.stepped.any():
            return 1.0
        # On a smooth integrand in few dimensions, a widened lattice gains on the rest as n grows.
        return growth ** (-min(setting.level, 2) / (2 * max(dim, 2)))

    @property
    def _effective_dim(self) -> int:
        return self.active or self.transport.dim

    def _active(self, chart: Chart) -> int:
        return chart.flow.active if chart.flow else self._effective_dim

    def _widened(self, base: Base, index: int, level: int) -> Base:
        """In few dimensions a wider base makes the integrand vanish on the faces of the cube. In
        many that costs too much, and levels mostly add to the tails, beyond what the fit saw."""
        active = self._active(self.transport.charts[index])
        levels = level * (np.arange(self.transport.dim) < active)
        scale = base.scale * np.exp(0.3 * levels * min(2 / active, 1) ** 1.4)
        tail = np.sqrt(base.tail**2 + levels * (active > 3) * 0.12 / np.sqrt(active))
        return Base(base.kind, scale, tail)

    def _fitted(self, kind: BaseName) -> list[Base]:
        if self.draws is None:
            return [chart.base for chart in self.transport.charts]
        if kind not in self._bases:
            self._bases[kind] = fitted_bases(self.transport, self.draws, kind, self.fitted_draws)
        return self._bases[kind]


def pilot_error(run: Run, goal: Goal) -> float:
    """A pilot's error in units of the tolerance, steadier than that of its worst output alone.

    Heavy tails make a short run look better than it is, so they are charged for.
    """
    estimate = run.estimate
    excesses = goal.excesses(estimate)
    heavy = sum(
        tail.exceeds(limit)
        for tail in (estimate.weight_tail, estimate.output_tail)
        for limit in (0.15, 0.5)
    )
    return float(np.sqrt(excesses.max() * np.sqrt(np.mean(excesses**2)))) * 1.25**heavy
