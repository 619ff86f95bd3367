"""What a family returns: a distribution in its natural coordinates z, before it is moved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.generated.priors import Prior
from benchmarks.generated.truth import Truth


@dataclass(frozen=True)
class Model:
    """A density and its exact answers.

    Attributes:
        log_density: `(z, xp) -> value`, for z of shape (..., dim) and the array namespace xp. With
            `priors` it is the log likelihood.
        rotates: whether an oblique change of coordinates makes sense, given no priors or bounds.
        tail_index: moments of this order and above are infinite.
        event: an indicator `(z, xp) -> bool` and its probability, where that is the question.
    """

    description: str
    log_density: Callable
    truth: Truth
    priors: Sequence[Prior] | None = None
    bounds: np.ndarray | None = None
    rotates: bool = True
    tail_index: float = np.inf
    event: tuple[Callable, float] | None = None

    @property
    def dim(self):
        return len(self.truth.mean)
