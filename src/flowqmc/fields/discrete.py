"""The map made by a fixed number of ODE steps, with its exact Jacobian."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from flowqmc.fields.determinant import step_determinants
from flowqmc.fields.ridge import RidgeNetwork
from flowqmc.fields.steppers import StepperName, take_step

_NEWTON_ITERATIONS = 8


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """`tree` with its floating-point arrays converted to `dtype`."""
    return jax.tree.map(lambda a: a.astype(dtype) if eqx.is_inexact_array(a) else a, tree)


class DiscreteMap(eqx.Module):
    """Steps of `field(t, x, context)` between consecutive `times`, from noise (0) to data (1).

    Methods take a batch of points (n, dim), with one context for all of them, and compute in the
    precision of those points. Determinants belong to the steps as taken, not to the ODE that they
    approximate, so importance weights built on them are exact for any number of steps.
    """

    field: Any
    times: jax.Array
    stepper: StepperName = eqx.field(static=True, default="euler")
    untied: bool = eqx.field(static=True, default=False)

    @classmethod
    def uniform(cls, field: Any, steps: int, stepper: StepperName = "euler") -> "DiscreteMap":
        """`steps` equal steps."""
        return cls(field, jnp.linspace(0, 1, steps + 1, dtype=jnp.float32), stepper)

    def untie(self) -> "DiscreteMap":
        """The same map with a copy of the field for each step, so that they can be tuned apart."""
        steps = len(self.times) - 1
        copies = jax.tree.map(
            lambda a: jnp.stack([a] * steps) if eqx.is_array(a) else a, self.field
        )
        return DiscreteMap(copies, self.times, self.stepper, untied=True)

    def forward(self, z: jax.Array, context: ArrayLike | None = None) -> jax.Array:
        """The images of `z`."""

        def advance(field: Any, t: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
            return jax.vmap(self._step(field, t, h, context))(x), None

        return self._scan(advance, z)[0]

    def forward_with_determinants(
        self, z: jax.Array, context: ArrayLike | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The images of `z`, and each step's signed Jacobian determinant, shaped (steps, n)."""

        def advance(field: Any, t: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
            x, jacobians = self._step_with_jacobians(field, t, h, x, context)
            return x, step_determinants(jacobians)

        return self._scan(advance, z)

    def inverse(self, x: jax.Array, context: ArrayLike | None = None) -> jax.Array:
        """The preimages of `x`, by Newton's method on each step; one of several, in a fold."""

        def retreat(field: Any, t: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
            def refine(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                guess, _, turn = state
                image, jacobians = self._step_with_jacobians(field, t, h, guess, context)
                moves = jnp.linalg.solve(jnp.moveaxis(jacobians, -1, 0), (image - x)[..., None])
                return guess - moves[..., 0], jnp.abs(moves).max(), turn + 1

            def unconverged(state: tuple[jax.Array, ...]) -> jax.Array:
                # Newton's method squares the error, so the last move need not be tiny itself.
                return ~(state[1] < jnp.finfo(x.dtype).eps ** 0.5) & (state[2] < _NEWTON_ITERATIONS)

            guess = jax.vmap(self._step(field, t + h, -h, context))(x)
            start = guess, jnp.array(jnp.inf, x.dtype), jnp.int32(0)
            return jax.lax.while_loop(unconverged, refine, start)[0], None

        return self._scan(retreat, x, reverse=True)[0]

    def _step(
        self, field: Any, t: jax.Array, h: jax.Array, context: ArrayLike | None
    ) -> Callable[[jax.Array], jax.Array]:
        return lambda x: take_step(self.stepper, lambda s, y: field(s, y, context), t, h, x)

    def _step_with_jacobians(
        self, field: Any, t: jax.Array, h: jax.Array, x: jax.Array, context: ArrayLike | None
    ) -> tuple[jax.Array, jax.Array]:
        if self.stepper == "euler" and isinstance(field, RidgeNetwork):
            velocities, jacobians = field.with_jacobians(t + h / 2, x)
            return x + h * velocities, jnp.eye(x.shape[1], dtype=x.dtype)[..., None] + h * jacobians
        step = self._step(field, t, h, context)
        differentiate = jax.jacfwd(lambda point: (step(point),) * 2, has_aux=True)
        jacobians, images = jax.vmap(differentiate, out_axes=(2, 0))(x)
        return images, jacobians

    def _scan(self, move: Callable[..., Any], x: jax.Array, reverse: bool = False) -> Any:
        field, times = cast((self.field, self.times), x.dtype)
        times = jax.lax.stop_gradient(times)
        per_step, shared = eqx.partition(field, eqx.is_array if self.untied else False)

        def body(x: jax.Array, inputs: Any) -> Any:
            own, t, h = inputs
            return move(eqx.combine(own, shared), t, h, x)

        return jax.lax.scan(body, x, (per_step, times[:-1], jnp.diff(times)), reverse=reverse)
