"""Parameters: how each is reached from R^d, and the space that they make together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flowqmc.execution.chunks import in_chunks
from flowqmc.execution.compiling import jit
from flowqmc.maps.box import Box
from flowqmc.maps.unit_box import UnitBox

PRIOR_CHUNK = 512  # programs for priors are compiled at this one size


@dataclass(frozen=True, eq=False)
class Parameter:
    """An array of the given `shape` whose elements lie in `box`.

    A support that is no box, such as a simplex, has a NumPyro `transform` from R^k as well, and
    `box` merely encloses it. A prior brings `sample` and one of the two log densities.
    """

    shape: tuple[int, ...]
    box: Box
    transform: Any = None
    log_prior: Callable[[jax.Array], jax.Array] | None = None  # one value, in JAX
    host_log_prior: Callable[[np.ndarray], np.ndarray] | None = None  # a batch, in NumPy
    sample: Callable[[int, np.random.Generator], np.ndarray] | None = None
    circular: bool = False
    is_unconstrained_form: bool = False  # of a constrained variable that an adapter holds
    joint: bool = False  # `host_log_prior` gives one term for the array, not one for each element

    @cached_property
    def dim(self) -> int:
        """The number of free real coordinates."""
        if self.transform is None:
            return self.box.dim
        return int(np.prod(self.transform.inverse_shape(self.shape)))

    def constrain(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The value at `u`, and the log of the Jacobian times any prior that JAX can evaluate."""
        if not self.dim:
            return jnp.asarray(self.box.lower).reshape(self.shape), jnp.zeros(())
        if self.transform is None:
            value, log_factor = self.box.constrain(u)
            value = value.reshape(self.shape)
        else:
            u = u.reshape(self.transform.inverse_shape(self.shape))
            value = self.transform(u)
            log_factor = self.transform.log_abs_det_jacobian(u, value).sum()
        if self.log_prior is not None:
            log_factor += self.log_prior(value).sum()
        return value, log_factor

    def touches_bounds(self, values: np.ndarray) -> np.ndarray:
        """Which of a batch of values are too close to a bound for float64 to tell where."""
        # An entry of a simplex that rounds to 1 is still known by the others.
        box = self.box if self.transform is None else Box(self.box.lower, self.box.upper + np.inf)
        return box.touches(values.reshape(len(values), -1))

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` independent values from the prior, which must have a `sample`."""
        assert self.sample is not None
        return np.asarray(self.sample(n, rng), float).reshape(n, *self.shape)

    def unconstrain(self, values: np.ndarray) -> np.ndarray:
        """Coordinates (n, dim) of a batch of values; NaN for those outside the support."""
        flat = values.reshape(len(values), -1)
        if self.transform is None:
            u, inside = self.box.unconstrain(flat), self.box.contains(flat) | (self.dim == 0)
        else:
            u, inside = in_chunks(self._invert, values, PRIOR_CHUNK)
        return np.where(inside[:, None], u.reshape(len(values), self.dim), np.nan)

    @cached_property
    def _invert(self) -> Callable[[np.ndarray], tuple[jax.Array, jax.Array]]:
        def invert(value: jax.Array) -> tuple[jax.Array, jax.Array]:
            u = self.transform.inv(value)
            # A simplex that was written with six digits no longer sums to exactly 1.
            is_rounded = jnp.allclose(self.transform(u), value, rtol=1e-4, atol=1e-5)
            return u, jnp.all(self.transform.codomain(value)) | is_rounded

        return jit(jax.vmap(invert), rarely_run=True)


@dataclass(frozen=True, eq=False)
class Space:
    """Named parameters, or with `named=False` a single array, laid end to end in R^dim."""

    parameters: Mapping[str, Parameter]
    named: bool = True

    @classmethod
    def of_box(cls, box: Box) -> "Space":
        """The space of one flat array."""
        return cls({"x": Parameter(box.lower.shape, box)}, named=False)

    @cached_property
    def dim(self) -> int:
        """The number of free real coordinates."""
        return sum(parameter.dim for parameter in self.parameters.values())

    @property
    def bounds(self) -> np.ndarray:
        """The smallest box around the support, over all elements in order."""
        return np.concatenate([parameter.box.bounds for parameter in self.parameters.values()])

    @cached_property
    def unit_box(self) -> UnitBox:
        """The kind of each coordinate's bounds; those under another transform count as free."""
        boxes = [
            parameter.box if parameter.transform is None else Box.unbounded(parameter.dim)
            for parameter in self.parameters.values()
        ]
        sides = np.concatenate([np.isfinite(box.bounds[box.free]).sum(axis=1) for box in boxes])
        return UnitBox(sides == 2, sides == 1)

    @property
    def constrained_coordinates(self) -> list[np.ndarray]:
        """For each parameter, those of its coordinates that are logs, logits or the like."""
        is_bounded, found = self.unit_box.intervals | self.unit_box.half_lines, []
        for name, parameter in self.parameters.items():
            own = np.arange(self.dim)[self.coordinates[name]]
            is_whole = parameter.is_unconstrained_form or parameter.transform is not None
            found.append(own if is_whole else own[is_bounded[own]])
        return found

    @cached_property
    def has_host_prior(self) -> bool:
        """Whether part of the prior is outside JAX."""
        return any(parameter.host_log_prior for parameter in self.parameters.values())

    @cached_property
    def coordinates(self) -> dict[str, slice]:
        """Where each parameter lies in R^dim."""
        ends = np.cumsum([parameter.dim for parameter in self.parameters.values()]).tolist()
        return {
            name: slice(end - parameter.dim, end)
            for (name, parameter), end in zip(self.parameters.items(), ends, strict=True)
        }

    def constrain(self, u: jax.Array) -> tuple[Any, jax.Array]:
        """The user's view of one point, and the log factor that `Parameter.constrain` gives."""
        values, total = {}, jnp.zeros(())
        for name, parameter in self.parameters.items():
            values[name], log_factor = parameter.constrain(u[self.coordinates[name]])
            total += log_factor
        return values if self.named else values["x"], total

    def arrays(self, values: Any) -> list[Any]:
        """The user's view of a point or a batch, as the array of each parameter in order."""
        return [values[name] for name in self.parameters] if self.named else [values]

    def unconstrain(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Coordinates (n, dim) of a batch of values, with NaN in rows outside the support."""
        free = {name: parameter for name, parameter in self.parameters.items() if parameter.dim}
        return np.hstack([parameter.unconstrain(values[name]) for name, parameter in free.items()])

    def split(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of `table`, one per element in order, as a batch of each parameter."""
        sizes = [parameter.box.lower.size for parameter in self.parameters.values()]
        columns = np.split(table, np.cumsum(sizes)[:-1], axis=1)
        return {
            name: block.reshape(len(table), *parameter.shape)
            for (name, parameter), block in zip(self.parameters.items(), columns, strict=True)
        }
