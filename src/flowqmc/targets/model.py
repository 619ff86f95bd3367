"""A target as a density on R^dim, evaluated in batches. It keeps no state, so it can be sent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.scipy import special as jax_special
from scipy import special

from flowqmc.errors import DensityError
from flowqmc.execution import SentOnce
from flowqmc.execution.chunks import chunk_size, in_chunks
from flowqmc.execution.compiling import jit
from flowqmc.targets.calls import Called, UserFunction, describe, rows_of
from flowqmc.targets.parameters import Space
from flowqmc.targets.tracing import over_rows

_SENTINEL = -1e29  # log densities below this stand for zero
_GRADIENT_CHUNK = 16
_WORTH_OPTIMISING_SECONDS = 1e-5  # the search takes only a few thousand gradients
_SECONDS_PER_COORDINATE = 1e-8
_HOST_PRIOR_FACTOR = 5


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
    """The user's `function` (None for the constant 1) on `space`, with all Jacobians.

    Methods take `cuts`: for each `periodic` coordinate, the share of a turn by which its wrap is
    moved, so that it can be kept away from the mass.
    """

    space: Space
    function: UserFunction | None
    periodic: tuple[int, ...] = ()
    nan_is_zero: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """The fields, without the compiled code that is cached beside them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def compiled(self) -> bool:
        """Whether evaluation runs none of the user's Python code."""
        return self.function is None or self.function.recorded is not None

    @property
    def seconds(self) -> float:
        """The modelled cost of one evaluation."""
        factor = _HOST_PRIOR_FACTOR if self.space.has_host_prior else 1
        own = factor * _SECONDS_PER_COORDINATE * self.space.dim
        return own + (self.function.seconds if self.function else 0.0)

    @property
    def constants(self) -> list[Any]:
        """The data that `log_density` takes as an argument."""
        return self.function.recorded.constants if self.function and self.function.recorded else []

    def examined(self, u: np.ndarray, cuts: np.ndarray) -> tuple["Model", Evaluation]:
        """This model with its function freshly examined at `u`, and the values there."""
        values, log_factor = self.constrain(u, cuts)
        if self.function is None:
            return self, self._combine(values, log_factor, None)
        function, called = self.function.examined(values)
        model = self if function is self.function else self.with_function(function)
        return model, self._combine(values, log_factor, called)

    def with_function(self, function: UserFunction) -> "Model":
        """The same space under another function, sharing the compiled code of the space."""
        model = replace(self, function=function)
        vars(model)["_constrain_batch"] = self._constrain_batch
        return model

    def evaluate(self, u: np.ndarray, cuts: np.ndarray, deadline: float = math.inf) -> Evaluation:
        """The density at points (n, dim)."""
        values, log_factor = self.constrain(u, cuts)
        return self._combine(values, log_factor, self.function and self.function(values, deadline))

    def constrain(self, u: np.ndarray, cuts: np.ndarray) -> tuple[Any, np.ndarray]:
        """The user's view of points (n, dim), and the log of all but the user's function there."""
        if self._is_identity:
            return u, np.zeros(len(u))
        values, log_factor = in_chunks(
            lambda rows: self._constrain_batch(rows, cuts), u, 4 * chunk_size(self.space.dim)
        )
        if self.space.named:  # JAX sorts the keys
            values = {name: values[name] for name in self.space.parameters}
        return values, log_factor + self.space.host_log_prior(values)

    def touches_bounds(self, u: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Which points (n, dim) are too close to a bound for float64 to tell where they are."""
        values = self.constrain(u, cuts)[0]
        values = values if self.space.named else {"x": values}
        touching = (
            parameter.box.touches(values[name].reshape(len(u), -1))
            for name, parameter in self.space.parameters.items()
        )
        return np.any(list(touching), axis=0)

    def move_cuts(self, u: Any, cuts: Any) -> Any:
        """Turn the periodic coordinates of `u` (..., dim) by `cuts`, in NumPy or in JAX."""
        if not self.periodic:
            return u
        xp, normal = u.__array_namespace__(), special if isinstance(u, np.ndarray) else jax_special
        index = np.array(self.periodic)
        turned = normal.ndtri(((normal.ndtr(u[..., index]) + cuts) % 1).clip(1e-16, 1 - 1e-16))
        source = np.arange(self.space.dim)
        source[index] = self.space.dim + np.arange(len(index))
        return xp.concatenate([u, turned], axis=-1)[..., source]

    @cached_property
    def differentiable(self) -> bool:
        """Whether JAX can take the gradient of `log_density`."""
        if not self.compiled or self.space.has_host_prior:
            return False
        example = np.zeros((self._gradient_chunk, self.space.dim)), np.zeros(len(self.periodic))
        try:
            with jax.enable_x64(True):
                self._gradient_batch.trace(*example, self.constants)
        except (ValueError, TypeError, NotImplementedError):
            return False
        return True

    def log_density(self, u: jax.Array, cuts: Any, constants: list[Any]) -> jax.Array:
        """The log density at one point, in JAX; only for a `differentiable` model."""
        value, log_factor = self._constrain_one(u, cuts)
        if self.function is None or self.function.recorded is None:
            return log_factor
        return log_factor + self.function.recorded.apply(constants, value)["log_density"].sum()

    def over_rows(self, function: Callable[[jax.Array], Any], u: jax.Array) -> Any:
        """Map over a batch, in JAX, a function that calls `log_density`."""
        return over_rows(function, u, self.function.recorded if self.function else None)

    def gradient(self, u: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities and their gradients at points (n, dim)."""
        log_density, gradient = in_chunks(
            lambda rows: self._gradient_batch(rows, cuts, self.constants), u, self._gradient_chunk
        )
        return np.where(_is_positive(log_density), log_density, -np.inf), gradient

    def _constrain_one(self, u: jax.Array, cuts: Any) -> tuple[Any, jax.Array]:
        turned = self.move_cuts(u, cuts)
        value, log_factor = self.space.constrain(turned)
        if self.periodic:
            log_factor += ((turned - u) * (turned + u)).sum() / 2
        return value, log_factor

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

    @cached_property
    def _is_identity(self) -> bool:
        return not self.space.named and bool(np.isinf(self.space.bounds).all())

    @property
    def _gradient_chunk(self) -> int:
        recorded = self.function and self.function.recorded
        return min(recorded.chunk, _GRADIENT_CHUNK) if recorded else _GRADIENT_CHUNK

    @cached_property
    def _constrain_batch(self) -> Callable[..., Any]:
        return jit(jax.vmap(self._constrain_one, (0, None)))

    @cached_property
    def _gradient_batch(self) -> Any:
        def gradients(u: jax.Array, cuts: Any, constants: list[Any]) -> Any:
            at_one = jax.value_and_grad(lambda row: self.log_density(row, cuts, constants))
            return self.over_rows(at_one, u)

        return jit(gradients, rarely_run=self.seconds < _WORTH_OPTIMISING_SECONDS)


def _is_positive(log_density: np.ndarray) -> np.ndarray:
    return (log_density > _SENTINEL) & (log_density < np.inf)


def _concatenate(batches: Any) -> Any:
    if isinstance(batches[0], dict):
        return {key: _concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)
