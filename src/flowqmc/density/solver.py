"""The learned part of a flow: fixed steps of its field, their exact Jacobian and their inverse."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowqmc.density.batches import in_batches
from flowqmc.fields.discrete import DiscreteMap
from flowqmc.fields.steppers import StepperName

_STEP_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
_PROBES = 2048
_STEP_TOLERANCE = 0.04  # standard deviations of the noise, for 99.8% of the probes
_INVERSE_TOLERANCE = 3e-5
_INVERSE_ITERATIONS = 8
_NEWTON_DAMPINGS = (1, 0.5, 0.2, 0.05, 0)
_SUBSTEPS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Solver:
    """`steps` steps of `field` under one `context`, on NumPy batches (n, dim), in float32.

    Steps shorten towards t = 1, where narrow features form.
    """

    field: Any
    steps: int
    stepper: StepperName = "rk4"
    context: Any = None

    @property
    def times(self) -> np.ndarray:
        """The ends of the steps."""
        return _time(np.arange(self.steps + 1), self.steps)

    def forward(self, z: np.ndarray, steps_taken: int | None = None) -> np.ndarray:
        """The images of noise `z`, after all steps or the first few."""
        return self._run(_travel, z, 0, self.steps if steps_taken is None else steps_taken)

    def backward(self, y: np.ndarray) -> np.ndarray:
        """The noise behind `y`, by the same steps in reverse: close to the inverse, and cheap."""
        return self._run(_travel, y, self.steps, 0)

    def forward_with_log_jacobian(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images of `z`, and log |∂y/∂z|."""
        return self._run(_forward_with_log_jacobian, z)

    def inverse_with_log_jacobian(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The noise that `forward` takes to `y`, and log |∂y/∂z| there."""
        z, log_jacobian, solved = self._run(_inverse, y, _invert_by_iteration)
        if not solved.all():
            z[~solved], log_jacobian[~solved], _ = self._run(
                _inverse, y[~solved], _invert_by_newton
            )
        return z, log_jacobian

    def _run(self, function: Any, points: np.ndarray, *options: Any) -> Any:
        # Step counts are traced, so that all of them share one compiled program.
        options = tuple(np.int32(o) if isinstance(o, int) else o for o in options)
        steps = _Steps(self.field, np.int32(self.steps), self.context, self.stepper)
        return in_batches(partial(function, steps, *options), points)


def fewest_steps(
    field: Any, stepper: StepperName, contexts: list[Any], dim: int, rng: np.random.Generator
) -> int:
    """The fewest steps that take nearly all noise to where the continuous flow takes it.

    Errors are measured by a fine solve back to the noise. That puts them on the scale of the
    distribution's local features, and makes a fold a large error.
    """
    noise = rng.standard_normal((len(contexts), _PROBES // len(contexts), dim))

    def errors(steps: int, context: Any, z: np.ndarray) -> np.ndarray:
        y = Solver(field, steps, stepper, context).forward(z)
        fine = Solver(field, 3 * steps + 6, "rk4", context)
        return np.sqrt(np.mean((fine.backward(y) - z) ** 2, axis=1))

    for steps in _STEP_COUNTS:
        if np.quantile(list(map(partial(errors, steps), contexts, noise)), 0.998) < _STEP_TOLERANCE:
            return steps
    return _STEP_COUNTS[-1]


def _time(index: Any, steps: Any) -> Any:
    u = index / steps
    return u + u * (1 - u) * 0.8


class _Steps(eqx.Module):
    field: Any
    count: Any
    context: Any
    stepper: StepperName = eqx.field(static=True)

    def between(self, start: Array, end: Array) -> DiscreteMap:
        return DiscreteMap(self.field, _time(jnp.stack([start, end]), self.count), self.stepper)

    def move(self, start: Array, end: Array, x: Array) -> Array:
        return self.between(start, end).forward(x, self.context)

    def move_with_log_jacobian(self, start: Array, x: Array) -> tuple[Array, Array]:
        x, determinants = self.between(start, start + 1).forward_with_determinants(x, self.context)
        return x, jnp.log(jnp.abs(determinants[0]))


@eqx.filter_jit
def _travel(steps: _Steps, start: Array, end: Array, x: Array) -> Array:
    sign = jnp.sign(end - start)
    return jax.lax.fori_loop(
        0,
        sign * (end - start),
        lambda i, x: steps.move(start + sign * i, start + sign * (i + 1), x),
        x,
    )


@eqx.filter_jit
def _forward_with_log_jacobian(steps: _Steps, z: Array) -> tuple[Array, Array]:
    def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, log_jacobian = steps.move_with_log_jacobian(i, carry[0])
        return x, carry[1] + log_jacobian

    return jax.lax.fori_loop(0, steps.count, advance, (z, jnp.zeros(len(z))))


@eqx.filter_jit
def _inverse(steps: _Steps, invert: Any, y: Array) -> tuple[Array, Array, Array]:
    def retreat(done: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        end, total, solved = carry
        i = steps.count - 1 - done
        start = invert(steps, i, end)
        image, log_jacobian = steps.move_with_log_jacobian(i, start)
        solved &= _is_small(image - end, end)
        return start, total + log_jacobian, solved

    return jax.lax.fori_loop(
        0, steps.count, retreat, (y, jnp.zeros(len(y)), jnp.ones(len(y), bool))
    )


def _invert_by_iteration(steps: _Steps, i: Array, end: Array) -> Array:
    """Solve step(x) = end without Jacobians: the reversed step undoes all but a sliver of it."""
    first_guess = steps.move(i + 1, i, end)

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, done, count = carry
        change = first_guess - steps.move(i + 1, i, steps.move(i, i + 1, x))
        # A point stops by itself, so that its result does not depend on the rest of the batch.
        return jnp.where(done[:, None], x, x + change), done | _is_small(change, x), count + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return ~carry[1].all() & (carry[2] < _INVERSE_ITERATIONS)

    start = first_guess, jnp.zeros(len(end), bool), jnp.int32(0)
    return jax.lax.while_loop(unfinished, refine, start)[0]


def _invert_by_newton(steps: _Steps, i: Array, end: Array) -> Array:
    """Solve step(x) = end where the step is stiff, as it is on the ridge between two modes."""

    def miss(x: Array, end: Array) -> Array:
        return steps.move(i, i + 1, x[None])[0] - end

    def refine(x: Array, end: Array) -> Array:
        direction = jnp.linalg.solve(jax.jacfwd(miss)(x, end), miss(x, end))
        trials = x - jnp.nan_to_num(direction) * jnp.array(_NEWTON_DAMPINGS, x.dtype)[:, None]
        return trials[jnp.argmin(jnp.sum(jax.vmap(miss, (0, None))(trials, end) ** 2, axis=1))]

    def substep(k: Array, x: Array) -> Array:
        return steps.move(i + 1 - k / _SUBSTEPS, i + 1 - (k + 1) / _SUBSTEPS, x)

    guess = jax.lax.fori_loop(0, _SUBSTEPS, substep, end)
    return jax.lax.fori_loop(0, _INVERSE_ITERATIONS, lambda _, x: jax.vmap(refine)(x, end), guess)


def _is_small(change: Array, x: Array) -> Array:
    return jnp.all(jnp.abs(change) <= _INVERSE_TOLERANCE * jnp.maximum(1, jnp.abs(x)), axis=1)
