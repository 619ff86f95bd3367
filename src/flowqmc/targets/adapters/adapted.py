"""What an adapter makes of a model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from flowqmc.targets.calls import UserFunction
from flowqmc.targets.parameters import Space

PRIOR_DRAWS = 1024
"""How many draws of the prior are kept, for the search to start from."""

Batch = Mapping[str, np.ndarray]


class Variables(NamedTuple):
    """The shapes of a model's own variables, and the map from a batch of them to the space."""

    shapes: dict[str, tuple[int, ...]]
    to_space: Callable[[Batch], Batch]


class Evidence(NamedTuple):
    """Whether a density has all its constants, and what else its evidence should be read with."""

    is_known: bool = True
    notes: tuple[str, ...] = ()

    @classmethod
    def withheld(cls, reason: str) -> "Evidence":
        return cls(False, (f"The evidence is withheld: {reason}.",))


class Adapted(NamedTuple):
    """A space, and a function on it that gives the `log_density`, `point` and `derived` outputs.

    `variables` is None if they are simply the parameters of the space. A `gradient` is for a
    function that JAX cannot differentiate.
    """

    space: Space
    function: UserFunction
    variables: Variables | None
    gradient: UserFunction | None = None
    evidence: Evidence = Evidence()


def resampler(draws: np.ndarray) -> Callable[[int, np.random.Generator], np.ndarray]:
    """A stand-in for the marginal prior of one variable."""
    return lambda n, rng: draws[rng.integers(len(draws), size=n)]
