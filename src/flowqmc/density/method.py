"""The expert choices of a density fit, and their defaults."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from flowqmc.checks import check_count
from flowqmc.fields.paths import Path, PathName, as_path
from flowqmc.fields.steppers import StepperName

Objective = Literal["flow_matching", "likelihood"]


@dataclass(frozen=True, kw_only=True)
class DensityMethod:
    """How a flow is built and trained. What is left at None is chosen from the data.

    Attributes:
        objective: "likelihood" trains the same flow by maximum likelihood, for comparison.
        path: the probability path of flow matching.
        time_power: training times have density (1 + time_power) t^time_power.
        network: your own Equinox module, called as `network(t, x, context)` on one standardised
            point. The context is the embedding's output, or else the standardised context as a
            vector, or None. It must be bounded and smooth.
        width: the width of the default network.
        blocks: its number of residual blocks.
        decorrelate: whiten the coordinates jointly. Images do better with each pixel on its own.
        gaussian: standardise each sample by a Gaussian that is learned from its context.
        emulate: if the context's columns test as independent given the sample, try pooling them
            and training on further rows that are recombined from the real ones.
        steps: the most optimiser steps.
        weight_decay: by default it rises until the network no longer overfits.
        validation_share: the share of rows held out. At 0 nothing stops overfitting.
        ode_steps: the steps from noise to data; by default the fewest that follow the field.
    """

    objective: Objective = "flow_matching"
    path: PathName | Path = "variance_preserving"
    time_power: float = 2.0
    network: Any = None
    width: int | None = None
    blocks: int | None = None
    decorrelate: bool = True
    gaussian: bool = True
    emulate: bool = True
    steps: int | None = None
    batch_size: int = 256
    learning_rate: float | None = None
    weight_decay: float | None = None
    validation_share: float | None = None
    stepper: StepperName = "rk4"
    ode_steps: int | None = None

    def __post_init__(self) -> None:
        as_path(self.path)
        for name, choices in ("objective", Objective), ("stepper", StepperName):
            if (value := getattr(self, name)) not in get_args(choices):
                raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")
        for name in "width", "blocks", "steps", "batch_size", "ode_steps":
            if (value := getattr(self, name)) is not None:
                check_count(name, value, 1)
        if not self.time_power > -1:
            raise ValueError(f"time_power must exceed -1, got {self.time_power}")
        if self.weight_decay is not None and not self.weight_decay >= 0:
            raise ValueError(f"weight_decay must not be negative, got {self.weight_decay}")
        if self.validation_share is not None and not 0 <= self.validation_share < 1:
            raise ValueError(f"validation_share must lie in [0, 1), got {self.validation_share}")
        if self.network is not None and (self.width or self.blocks):
            raise ValueError("width and blocks describe the default network; omit them or network")


@dataclass(frozen=True)
class Plan:
    """A method's sizes and rates, with the automatic ones filled in."""

    width: int
    blocks: int
    steps: int
    batch_size: int
    learning_rate: float
    weight_decays: tuple[float, ...]
    validation_share: float

    @classmethod
    def of(cls, method: DensityMethod, rows: float, dim: int) -> "Plan":
        """The plan for an effective number of `rows`: more data earn more capacity and time."""
        size = rows / 10_000
        width = method.width or max(64 if size < 4 else 96, min(32 * math.ceil(dim / 12), 512))
        decay = 0.05 / math.sqrt(size)
        share = min(0.1, 0.4 / size)
        return cls(
            width=width,
            blocks=method.blocks or (3 if size < 4 else 4),
            steps=method.steps or round(min(max(4000 * math.sqrt(size), 1000), 60_000)),
            batch_size=method.batch_size,
            learning_rate=_given(method.learning_rate, min(0.75 / width, 0.015)),
            weight_decays=(decay, 8 * decay)
            if method.weight_decay is None
            else (method.weight_decay,),
            validation_share=_given(method.validation_share, share),
        )


def _given(choice: float | None, default: float) -> float:
    return default if choice is None else choice
