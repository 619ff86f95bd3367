"""The expert's choices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from flowqmc.checks import check_count
from flowqmc.fields.paths import Path, PathName, as_path
from flowqmc.fields.steppers import StepperName
from flowqmc.maps.base import BaseName
from flowqmc.maps.mixture import MAX_COMPONENTS
from flowqmc.points import PointSet

NetworkName = Literal["ridge", "residual"]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a transport is built. Whatever is None is chosen by pilot runs.

    Attributes:
        multilevel: True maps most parameters as locals, given a few global ones, and the other
            choices are then for the globals. False maps all of them jointly.
        charts: the number of mixture components.
        curved: let each component's whitening bend, scale and skew; otherwise it is affine.
        flow: True puts a flow in every component, and False in none.
        subspace: run the flow only on the directions that are not Gaussian.
        path: the probability path of flow matching.
        time_power: training times have a density proportional to t^time_power.
        network: "ridge" (small, with fast Jacobians), "residual" (the paper's), or a function
            `(dim, key) -> field`. Whichever it is, its output is bounded.
        stepper: the rule for each of the `steps` ODE steps.
        training_steps: gradient steps of flow matching.
        tuning_steps: gradient steps on the weights of the discrete map; 0 for none.
        base: the distribution that the cube is first mapped to.
        widening: a fixed factor on the base's scale, in place of a fit in each direction.
        points: the point set.
    """

    multilevel: bool | None = None
    charts: int | None = None
    curved: bool = True
    flow: bool | None = None
    subspace: bool = True
    path: PathName | Path = "variance_preserving"
    time_power: float = 0.0
    network: NetworkName | Callable[[int, Any], Any] = "ridge"
    stepper: StepperName = "euler"
    steps: int = 8
    training_steps: int = 1000
    tuning_steps: int = 5000
    base: BaseName | None = None
    widening: float | None = None
    points: PointSet | None = None

    def __post_init__(self) -> None:
        as_path(self.path)
        _check_choice("stepper", self.stepper, get_args(StepperName))
        _check_choice("base", self.base, (None, *get_args(BaseName)))
        _check_choice("points", self.points, (None, *get_args(PointSet)))
        _check_choice("flow", self.flow, (None, True, False))
        _check_choice("multilevel", self.multilevel, (None, True, False))
        if not callable(self.network):
            _check_choice("network", self.network, get_args(NetworkName))
        check_count("steps", self.steps, 1, 1024)
        check_count("training_steps", self.training_steps, 0)
        check_count("tuning_steps", self.tuning_steps, 0)
        if self.charts is not None:
            check_count("charts", self.charts, 1, MAX_COMPONENTS)
        if self.widening is not None and not 1 <= self.widening <= 100:
            raise ValueError(f"widening must lie between 1 and 100, got {self.widening!r}")
        if not self.time_power > -1:
            raise ValueError(f"time_power must exceed -1, got {self.time_power!r}")

    @classmethod
    def paper(cls, **changes: Any) -> "Method":
        """FM-ISQMC as published: one chart, a logistic base, the straight path and Sobol' points,
        with no tuning or widening. The network and its steps are ours unless changed."""
        choices: dict[str, Any] = {
            "multilevel": False,
            "charts": 1,
            "curved": False,
            "flow": True,
            "subspace": False,
            "path": "straight",
            "stepper": "midpoint",
            "training_steps": 10_000,
            "tuning_steps": 0,
            "base": "logistic",
            "widening": 1.0,
            "points": "sobol",
        }
        return cls(**choices | changes)


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
