"""The map from R^dim to the points that the user's function takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special as jax_special
from scipy import special

from flowqmc.execution.chunks import chunk_size, in_chunks
from flowqmc.execution.compiling import jit
from flowqmc.maps.box import Box
from flowqmc.targets.parameters import Space

_SECONDS_PER_COORDINATE = 1e-8
_HOST_PRIOR_FACTOR = 5
_SECONDS_PER_TRANSFORM = 5e-8  # at most, for one coordinate
_GRADIENT_CHUNK = 64


@dataclass(frozen=True, eq=False)
class Support:
    """A `space`, some of whose coordinates are `periodic`.

    Methods take `cuts`: for each periodic coordinate, the share of a turn by which its wrap is
    moved, so that it can be kept away from the mass. A log factor is the log of the Jacobian times
    the priors that JAX can evaluate.
    """

    space: Space
    periodic: tuple[int, ...] = ()
    programs: dict[Any, Any] = field(default_factory=dict)  # those built on this one, kept with it

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the compiled code."""
        return type(self), (self.space, self.periodic)

    @cached_property
    def seconds(self) -> float:
        """The modelled cost of one point."""
        factor = _HOST_PRIOR_FACTOR if self.space.has_host_prior else 1
        return factor * _SECONDS_PER_COORDINATE * self.space.dim

    def constrain(self, u: np.ndarray, cuts: np.ndarray) -> tuple[Any, np.ndarray]:
        """The user's view of points (n, dim), and their log factors."""
        if self._is_unbounded and not self.space.named:
            return u, np.zeros(len(u))
        if self._box is not None:  # nothing to compile, and small batches are far quicker
            with np.errstate(all="ignore"):
                turned, log_factor = self._turned(u, cuts)
                x, log_jacobian = self._box.constrain(turned)
            x = np.ascontiguousarray(x)
            return self.space.split(x) if self.space.named else x, log_factor + log_jacobian
        chunk = chunk_size(self.space.dim, _SECONDS_PER_TRANSFORM * self.space.dim)
        values, log_factor = in_chunks(lambda rows: self._constrain_batch(rows, cuts), u, chunk)
        if self.space.named:  # JAX sorts the keys
            values = {name: values[name] for name in self.space.parameters}
        return values, log_factor

    def constrain_one(self, u: jax.Array, cuts: Any) -> tuple[Any, jax.Array]:
        """The same for one point, in JAX."""
        turned, log_jacobian = self._turned(u, cuts)
        value, log_factor = self.space.constrain(turned)
        return value, log_factor + log_jacobian

    def pull_back(self, u: np.ndarray, cuts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The gradients on R^dim of the log factor plus a function of the user's view.

        `slopes` (n, elements) are that function's derivatives by each element of a point.
        """
        if self._is_unbounded:
            return slopes
        return in_chunks(
            lambda rows: self._pull_back_batch(*rows, cuts), (u, slopes), _GRADIENT_CHUNK
        )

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

    def _turned(self, u: Any, cuts: Any) -> tuple[Any, Any]:
        """`move_cuts`, and the log of its Jacobian."""
        turned = self.move_cuts(u, cuts)
        return turned, ((turned - u) * (turned + u)).sum(axis=-1) / 2 if self.periodic else 0.0

    @cached_property
    def _box(self) -> Box | None:
        """The whole support, if it is a box and no prior needs JAX."""
        parameters = self.space.parameters.values()
        is_plain = all(p.transform is None and p.log_prior is None for p in parameters)
        return Box(*self.space.bounds.T) if is_plain else None

    @cached_property
    def _is_unbounded(self) -> bool:
        return self._box is not None and bool(np.isinf(self.space.bounds).all())

    @cached_property
    def _constrain_batch(self) -> Callable[..., Any]:
        return jit(jax.vmap(self.constrain_one, (0, None)))

    @cached_property
    def _pull_back_batch(self) -> Callable[..., Any]:
        def linearised(u: jax.Array, slopes: jax.Array, cuts: Any) -> jax.Array:
            value, log_factor = self.constrain_one(u, cuts)
            elements = jnp.concatenate([array.ravel() for array in self.space.arrays(value)])
            return log_factor + slopes @ elements

        return jit(jax.vmap(jax.grad(linearised), (0, 0, None)), rarely_run=True)
