"""The bases and point sets that one set of maps can run under."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowqmc.fitting.method import Method
from flowqmc.fitting.mixture_fit import MANY_COMPONENTS, log_weight_variance
from flowqmc.fitting.selection import Candidate
from flowqmc.fitting.widening import fitted_bases
from flowqmc.maps.base import Base, BaseName
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Stratum, Transport
from flowqmc.points import PointSet

_HIGHEST_LEVEL = 5
_FEW_DIMENSIONS = 4  # up to here a widened lattice converges faster than 1/N


class Setting(NamedTuple):
    """`level` counts steps of widening beyond what light tails need."""

    base: BaseName
    level: int
    points: PointSet


@dataclass(eq=False)
class Settings:
    """The maps of `transport` under every base and point set that `method` allows.

    Bases are fitted to `draws`. If only the leading directions matter, `active` counts them.
    Only the usual setting is tried, unless `is_compared`. A map that `is_forced` always wins.
    """

    transport: Transport
    draws: Draws
    method: Method
    active: int | None = None
    is_compared: bool = False
    is_forced: bool = False
    inherited: Setting | None = None
    _bases: dict[BaseName, list[Base]] = field(default_factory=dict, init=False)

    @property
    def usual(self) -> Setting:
        """The `inherited` one of a similar map, or else what mostly wins in this dimension."""
        if self.inherited is not None:
            return self.inherited
        dim = self._active(self.transport.strata[0])
        level = 2 if dim <= _FEW_DIMENSIONS else 1 if dim <= 16 else 0
        points = "lattice" if self._dim <= _FEW_DIMENSIONS else "sobol"
        return Setting(self.method.base or "normal", level, self.method.points or points)

    def __getitem__(self, setting: Setting) -> Transport:
        transport, widening = self.transport, self.method.widening
        if widening is None:
            pairs = zip(self._fitted(setting.base), transport.strata, strict=True)
            bases = [self._widened(base, stratum, setting.level) for base, stratum in pairs]
        else:
            base = Base.standard(setting.base, transport.dim).widened(widening)
            bases = [base] * len(transport.strata)
        return replace(
            transport.with_bases(bases), point_set=setting.points, balanced=self._is_balanced
        )

    def best(self, tried: Callable[[Setting], Candidate]) -> tuple[Setting, Candidate]:
        """The best setting, found by walking from the usual one for as long as that gains."""
        seen, setting = {self.usual}, self.usual
        best = tried(setting)
        with best.pilot.density.budget.phase():
            while self.is_compared and (
                rivals := [rival for rival in self._neighbours(setting) if rival not in seen]
            ):
                seen.add(rivals[0])
                if (candidate := tried(rivals[0])).beats(best):
                    setting, best = rivals[0], candidate
        return setting, best

    def handicap(self, setting: Setting, is_smooth: bool, growth: float) -> float:
        """What a pilot's error does not show of a run that is `growth` times as long."""
        if setting.level == 0:  # the replicates' errors are skewed, so intervals cover less often
            return 1.3
        if setting.points != "lattice" or self._dim > _FEW_DIMENSIONS or not is_smooth:
            return 1.0
        return growth ** (-min(setting.level, 2) / (2 * max(self._dim, 2)))

    def _neighbours(self, setting: Setting) -> list[Setting]:
        steps = () if self.method.widening is not None else (1, -1)
        levels = [level for step in steps if 0 <= (level := setting.level + step) <= _HIGHEST_LEVEL]
        neighbours = [setting._replace(level=level) for level in levels]
        if self.method.points is None:  # lattices gain the most from widening
            if setting.points == "sobol":
                neighbours.append(Setting(setting.base, max([setting.level, *levels]), "lattice"))
            else:
                neighbours.append(Setting(setting.base, min([setting.level, *levels]), "sobol"))
        if self.method.base is None:
            neighbours.append(setting._replace(base="logistic"))
        return neighbours

    @cached_property
    def _is_balanced(self) -> bool:
        mixture = self.transport.mixture
        is_possible = 1 < len(mixture) <= 2 * MANY_COMPONENTS
        return is_possible and log_weight_variance(mixture, self.draws) > 0.02

    @property
    def _dim(self) -> int:
        return self.active or self.transport.dim

    def _active(self, stratum: Stratum) -> int:
        return stratum.flow.active if stratum.flow else self._dim

    def _widened(self, base: Base, stratum: Stratum, level: int) -> Base:
        """In few dimensions a wider base makes the integrand vanish on the faces of the cube. In
        many that costs too much, and levels mostly add to the tails, beyond what the fit saw."""
        active = self._active(stratum)
        levels = level * (np.arange(self.transport.dim) < active)
        scale = base.scale * np.exp(0.3 * levels * min(2 / active, 1) ** 1.4)
        tail = np.sqrt(base.tail**2 + levels * (active > 3) * 0.12 / np.sqrt(active))
        return Base(base.kind, scale, tail)

    def _fitted(self, kind: BaseName) -> list[Base]:
        if not self.draws.effective_size:
            return [stratum.base for stratum in self.transport.strata]
        if kind not in self._bases:
            size = int(np.clip(len(self.draws) / 4, 4096, 16384))
            self._bases[kind] = fitted_bases(self.transport, self.draws, kind, size)
        return self._bases[kind]
