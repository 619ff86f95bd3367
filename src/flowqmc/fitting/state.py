"""What the fitting loop knows between two turns."""

from collections.abc import Callable
from dataclasses import dataclass

from flowqmc.fitting.cover import Cover
from flowqmc.fitting.problem import Problem
from flowqmc.fitting.selection import Candidate, Judge
from flowqmc.fitting.settings import Setting, Settings
from flowqmc.maps.draws import Draws

Stage = Callable[["State", Candidate], "State"]
"""One way of improving on the best candidate."""


@dataclass(frozen=True, eq=False)
class State:
    """It holds a usable map from the start, so the loop can be left after any turn.

    Attributes:
        settings: the maps of the `best` candidate, or of the first one to be tried.
        setting: the one of those that it runs under.
        sightings: points from the user and from pilots, which may lie where the map is thin.
        untried: the ways of improving the map that are left.
        audited_at: how many `trials` of maps there had been at the last audit.
        is_growing: that audit led to a better map.
    """

    problem: Problem
    cover: Cover
    judge: Judge
    settings: Settings
    sightings: Draws
    untried: tuple[Stage, ...]
    best: Candidate | None = None
    setting: Setting | None = None
    trials: int = 0
    audits: int = 0
    audited_at: int = 0
    is_audited: bool = False
    is_growing: bool = False

    @property
    def is_finished(self) -> bool:
        return self.is_audited and not self.untried
