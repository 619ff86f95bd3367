"""The part of a log density that is a JAX program, and its gradient."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from flowqmc.execution.chunks import chunk_size, in_chunks
from flowqmc.execution.compiling import jit
from flowqmc.execution.precision import float64
from flowqmc.targets.support import Support
from flowqmc.targets.tracing import Trace, over_rows

_WORTH_OPTIMISING_SECONDS = 1e-5  # below this, optimising takes longer than it saves in a fit
_FEW_DIMENSIONS = 30  # beyond this, a map may take gradients at every point
_GRADIENT_COST = 8  # in evaluations
_SMALLEST_CHUNK, _LARGEST_CHUNK = 16, 64
_CACHED_ELEMENTS = 2**17


@dataclass(frozen=True, eq=False)
class Autodiff:
    """The log factor of `support` plus the `recorded` log density, if there is one."""

    support: Support
    recorded: Trace | None

    @classmethod
    def of(cls, support: Support, recorded: Trace | None) -> "Autodiff":
        """The same object for as long as its parts live, so that it is compiled once."""
        return (recorded or support).programs.setdefault((cls, support), cls(support, recorded))

    @property
    def constants(self) -> list[Any]:
        """The data that `log_density` takes as an argument."""
        return self.recorded.constants if self.recorded else []

    @cached_property
    def differentiable(self) -> bool:
        """Whether JAX can take the gradient of `log_density`."""
        u = np.zeros((self._chunk, self.support.space.dim))
        try:
            with float64():
                self._batched.trace(u, np.zeros(len(self.support.periodic)), self.constants)
        except (ValueError, TypeError, NotImplementedError):
            return False
        return True

    def log_density(self, u: jax.Array, cuts: Any, constants: list[Any]) -> jax.Array:
        """The value at one point, in JAX."""
        value, log_factor = self.support.constrain_one(u, cuts)
        if self.recorded is None:
            return log_factor
        return log_factor + self.recorded.apply(constants, value)["log_density"].sum()

    def gradient(self, u: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and gradients at points (n, dim)."""
        return in_chunks(lambda rows: self._batched(rows, cuts, self.constants), u, self._chunk)

    @cached_property
    def _seconds(self) -> float:
        return self.support.seconds + (self.recorded.seconds if self.recorded else 0.0)

    @cached_property
    def _chunk(self) -> int:
        width = max(self.support.space.dim, self.recorded.width if self.recorded else 0)
        most = _LARGEST_CHUNK
        if jax.default_backend() == "cpu":  # a gradient keeps many arrays, which should stay cached
            most = min(most, 2 ** int(math.log2(max(_CACHED_ELEMENTS // width, 1))))
        return min(chunk_size(width, _GRADIENT_COST * self._seconds, _SMALLEST_CHUNK), most)

    @cached_property
    def _batched(self) -> Any:
        def gradients(u: jax.Array, cuts: Any, constants: list[Any]) -> Any:
            at_one = jax.value_and_grad(self.log_density)
            return over_rows(lambda row: at_one(row, cuts, constants), u, self.recorded)

        is_small = self._seconds < _WORTH_OPTIMISING_SECONDS
        return jit(gradients, rarely_run=is_small and self.support.space.dim <= _FEW_DIMENSIONS)
