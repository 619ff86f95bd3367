"""A target as a density on R^dim, evaluated in batches. It keeps no state, so it can be sent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from flowqmc.errors import DensityError
from flowqmc.execution import SentOnce
from flowqmc.targets.autodiff import Autodiff
from flowqmc.targets.calls import Called, NativeFunction, UserFunction, describe, rows_of
from flowqmc.targets.examination import examine
from flowqmc.targets.host_priors import HostPriors
from flowqmc.targets.parameters import Space
from flowqmc.targets.support import Support
from flowqmc.targets.tracing import Trace, over_rows

_SENTINEL = -1e29  # log densities below this stand for zero


class Evaluation(NamedTuple):
    """A batch of evaluations. `log_density` is -inf where the user's value was `invalid`.

    Such a point is also `faulty`, and so must not matter, unless it is a NaN that was to be zero.
    """

    log_density: np.ndarray
    user_log_density: np.ndarray
    invalid: np.ndarray
    faulty: np.ndarray
    point: Any
    derived: dict[str, np.ndarray]
    calls: int
    failure: Exception | None

    @classmethod
    def join(cls, pieces: list["Evaluation"]) -> "Evaluation":
        """Consecutive batches as one."""
        if len(pieces) == 1:
            return pieces[0]
        *columns, derived, calls, failures = zip(*pieces, strict=True)
        keys = max(derived, key=len)
        # A batch in which every call raised has no derived quantities.
        filled = [
            found or {key: np.full((len(rows), *keys[key].shape[1:]), np.nan) for key in keys}
            for found, rows in zip(derived, columns[0], strict=True)
        ]
        failure = next(filter(None, failures), None)
        return cls._make([*map(_concatenate, [*columns, filled]), sum(calls), failure])


@dataclass(frozen=True, eq=False)
class Model(SentOnce):
    """The user's `function` (None for the constant 1) on a `support`, with all Jacobians.

    `user_gradient` gives the `log_density` and `slopes` of a `UserGradient`, and is never traced.
    Methods take the `cuts` of the support.
    """

    support: Support
    function: UserFunction | None
    user_gradient: UserFunction | None = None
    nan_is_zero: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """The fields, without the compiled code that is cached beside them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def space(self) -> Space:
        return self.support.space

    @property
    def periodic(self) -> tuple[int, ...]:
        return self.support.periodic

    @property
    def compiled(self) -> bool:
        """Whether evaluation runs none of the user's Python code."""
        return self.function is None or self.function.recorded is not None

    @property
    def compiled_gradient(self) -> bool:
        """Whether JAX can differentiate the user's function. Its gradient is then the one used."""
        return self.compiled and self._autodiff.differentiable

    @property
    def differentiable(self) -> bool:
        """Whether there are batched gradients, from JAX or from the user."""
        return self.user_gradient is not None or self.compiled_gradient

    @property
    def traceable(self) -> bool:
        """Whether `log_density` can be run and differentiated inside a JAX program."""
        return not self.space.has_host_prior and self.compiled_gradient

    @property
    def seconds(self) -> float:
        """The modelled cost of one evaluation."""
        return self.support.seconds + (self.function.seconds if self.function else 0.0)

    @property
    def constants(self) -> list[Any]:
        """The data that `log_density` takes as an argument."""
        return self._autodiff.constants

    def examined(self, u: np.ndarray, cuts: np.ndarray, owner: Any) -> tuple["Model", Evaluation]:
        """This model with its function examined at `u` for `owner`, and the values there."""
        values, log_factor = self.constrain(u, cuts)
        if self.function is None:
            return self, self._combine(values, log_factor, None)
        function, called = examine(self.function, values, owner, "density")
        return self.with_function(function), self._combine(values, log_factor, called)

    def with_function(self, function: UserFunction) -> "Model":
        """The same model, with its function called in another way."""
        return replace(self, function=function)

    @cached_property
    def density_only(self) -> "Model":
        """The quickest model to give the same log densities, though perhaps no other outputs."""
        function = self.function.density_only if isinstance(self.function, NativeFunction) else None
        return self if function is None else self.with_function(function)

    def evaluate(self, u: np.ndarray, cuts: np.ndarray, deadline: float = math.inf) -> Evaluation:
        """The density at points (n, dim)."""
        values, log_factor = self.constrain(u, cuts)
        return self._combine(values, log_factor, self.function and self.function(values, deadline))

    def differentiate(
        self, u: np.ndarray, cuts: np.ndarray, deadline: float = math.inf
    ) -> Evaluation:
        """The density at points (n, dim), with no `point`, and its "gradient" as all of `derived`.

        The gradient is NaN where the density is zero.
        """
        log_prior, prior_gradient = 0.0, 0.0
        if self.space.has_host_prior:
            log_prior, prior_gradient = self._host_priors.gradient(u, cuts)
        if self.compiled_gradient:
            log_density, gradient = self._autodiff.gradient(u, cuts)
            called = Called({"log_density": log_density}, len(u))
            evaluation = self._combine({}, np.zeros(len(u)) + log_prior, called)
        else:
            assert self.user_gradient is not None
            values, log_factor = self.support.constrain(u, cuts)
            called = self.user_gradient(values, deadline)
            evaluation = self._combine(values, log_factor + log_prior, called)
            gradient = self.support.pull_back(u, cuts, self.slopes_in(called, len(u)))
        gradient = gradient + prior_gradient
        gradient[evaluation.log_density == -np.inf] = np.nan
        return evaluation._replace(point={}, derived={"gradient": gradient})

    def slopes_in(self, called: Called, count: int) -> np.ndarray:
        """The slopes (count, elements) that `user_gradient` gave; NaN where it raised."""
        if called.outputs is None:
            return np.full((count, len(self.space.bounds)), np.nan)
        return called.outputs["slopes"]

    def constrain(self, u: np.ndarray, cuts: np.ndarray) -> tuple[Any, np.ndarray]:
        """The user's view of points (n, dim), and the log of all but the user's function there."""
        values, log_factor = self.support.constrain(u, cuts)
        return values, log_factor + self._host_priors.log_prob(values)

    def touches_bounds(self, u: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Which points (n, dim) are too close to a bound for float64 to tell where they are."""
        arrays = self.space.arrays(self.support.constrain(u, cuts)[0])
        pairs = zip(self.space.parameters.values(), arrays, strict=True)
        return np.any([parameter.touches_bounds(array) for parameter, array in pairs], axis=0)

    def move_cuts(self, u: Any, cuts: Any) -> Any:
        """Turn the periodic coordinates of `u` (..., dim) by `cuts`, in NumPy or in JAX."""
        return self.support.move_cuts(u, cuts)

    def log_density(self, u: jax.Array, cuts: Any, constants: list[Any]) -> jax.Array:
        """The log density at one point, in JAX; only for a `traceable` model."""
        return self._autodiff.log_density(u, cuts, constants)

    def over_rows(self, function: Callable[[jax.Array], Any], u: jax.Array) -> Any:
        """Map over a batch, in JAX, a function that calls `log_density`."""
        return over_rows(function, u, self._recorded)

    def _combine(self, values: Any, log_factor: np.ndarray, called: Called | None) -> Evaluation:
        count = len(log_factor)
        if called is None:
            called = Called({"log_density": np.zeros(count)}, count)
        outputs = called.outputs or {"log_density": np.full(count, np.nan)}
        own = np.asarray(outputs["log_density"], dtype=float)
        if own.size != count:
            raise DensityError(
                f"the log density must be one number per point, but it has shape {own.shape[1:]} "
                f"at {describe(rows_of(values, 0))}; sum its terms"
            )
        own = own.reshape(count)
        with np.errstate(all="ignore"):
            total = own + log_factor
        invalid = ~(own < np.inf) & (log_factor > -np.inf)
        faulty = invalid & ((own == np.inf) | called.raised) if self.nan_is_zero else invalid
        point = outputs.get("point", values)
        return Evaluation(
            np.where(_is_positive(total), total, -np.inf),
            own,
            invalid,
            faulty,
            dict(point) if isinstance(point, dict) else point,
            dict(outputs.get("derived", {})),
            called.calls,
            called.failure,
        )

    @property
    def _recorded(self) -> Trace | None:
        return self.function.recorded if self.function else None

    @cached_property
    def _autodiff(self) -> Autodiff:
        return Autodiff.of(self.support, self._recorded)

    @cached_property
    def _host_priors(self) -> HostPriors:
        return HostPriors(self.support)


def _is_positive(log_density: np.ndarray) -> np.ndarray:
    return (log_density > _SENTINEL) & (log_density < np.inf)


def _concatenate(batches: Any) -> Any:
    if isinstance(batches[0], dict):
        return {key: _concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)
