"""The learned part of a flow: fixed steps of its field, their exact Jacobian and their inverse.

Only two small programs are compiled: plain steps, and one step with its Jacobian. NumPy does the
rest, which lets the inversion drop each point as soon as it is solved.
"""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowqmc.density.batches import Batched, batch_size, in_batches, on_all_cores
from flowqmc.density.newton import find_preimages, log_abs_determinants
from flowqmc.fields.gated import GatedNetwork
from flowqmc.fields.steppers import TABLEAUX, StepperName

_STEP_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
_PROBES = 2048
_STEP_TOLERANCE = 0.04  # standard deviations of the noise, for 99.8% of the probes
_QUICK_TRIALS, _CAREFUL_TRIALS = 5, 24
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
        end = self.steps if steps_taken is None else steps_taken
        program = self._program(z)
        return on_all_cores(partial(program.travel, start=0, end=end), z, program.share)

    def backward(self, y: np.ndarray) -> np.ndarray:
        """The noise behind `y`, by the same steps in reverse: close to the inverse, and cheap."""
        program = self._program(y)
        return on_all_cores(partial(program.travel, start=self.steps, end=0), y, program.share)

    def backward_under(self, contexts: np.ndarray, y: np.ndarray) -> np.ndarray:
        """As `backward`, with a context for each row."""
        solver = self.field, self.stepper, np.int32(self.steps)
        return in_batches(_backward, solver, (contexts, y))

    def forward_with_log_jacobian(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images of `z`, and log |∂y/∂z|."""
        program = self._program(z)
        return on_all_cores(program.forward_with_log_jacobian, z, program.share)

    def inverse_with_log_jacobian(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The noise that `forward` takes to `y`, and log |∂y/∂z| there."""
        program = self._program(y)
        return on_all_cores(program.inverse_with_log_jacobian, y, program.share)

    def _program(self, points: np.ndarray) -> "_Program":
        field = self.field
        if isinstance(field, GatedNetwork):
            field = field.folded(self.context)
        return _Program(_Stepper(field, self.context, self.stepper), self.steps, points.shape[1])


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


class _Program:
    """A solver's compiled steps, and the loops over them that one thread runs."""

    def __init__(self, stepper: "_Stepper", steps: int, dim: int) -> None:
        self._travel = Batched(_Stepper.travel, stepper, batch_size())
        self._differentiate = Batched(_Stepper.step_with_jacobians, stepper, batch_size(1 + dim))
        self.steps, self.share = steps, max(self._differentiate.share, batch_size())

    def travel(self, x: np.ndarray, start: int, end: int, substeps: int = 1) -> np.ndarray:
        return self._travel(x, substeps * np.array([start, end, self.steps], np.int32))

    def step_with_jacobians(self, i: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._differentiate(x, np.array([i, i + 1, self.steps], np.int32))

    def forward_with_log_jacobian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = np.zeros(len(x))
        for i in range(self.steps):
            x, jacobians = self.step_with_jacobians(i, x)
            total += log_abs_determinants(jacobians)
        return x, total

    def inverse_with_log_jacobian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = np.zeros(len(x))
        for i in reversed(range(self.steps)):
            x, log_jacobian = self._invert_step(i, x)
            total += log_jacobian
        return x, total

    def _invert_step(self, i: int, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts of step `i`, and its log Jacobian there.

        The reversed step undoes all but a sliver of a step, and a round trip measures that sliver.
        Most guesses are then so good that the one Jacobian which the density needs confirms them.
        """
        step, guesses = partial(self.step_with_jacobians, i), self.travel(ends, i + 1, i)
        guesses += guesses - self.travel(self.travel(guesses, i, i + 1), i + 1, i)
        x, log_jacobian, solved = find_preimages(step, ends, guesses, _QUICK_TRIALS)
        if not solved.all():  # the step is stiff here, as on the ridge between two modes
            guesses = self.travel(ends[~solved], i + 1, i, _SUBSTEPS)
            x[~solved], log_jacobian[~solved], _ = find_preimages(
                step, ends[~solved], guesses, _CAREFUL_TRIALS
            )
        return x, log_jacobian


class _Stepper(eqx.Module):
    """What is compiled. A `span` (start, end, steps) is traced, so that all share one program."""

    field: Any
    context: Any
    rule: StepperName = eqx.field(static=True)

    def travel(self, span: Array, x: Array) -> Array:
        start, end, steps = span
        sign = jnp.sign(end - start)

        def advance(k: Array, x: Array) -> Array:
            i = start + sign * k
            return jax.vmap(partial(self._step, _time(i, steps), _time(i + sign, steps)))(x)

        return jax.lax.fori_loop(0, sign * (end - start), advance, x)

    def step_with_jacobians(self, span: Array, x: Array) -> tuple[Array, Array]:
        step = partial(self._step, *_time(span[:2], span[2]))
        jacobians, images = jax.vmap(jax.jacfwd(lambda x: (step(x),) * 2, has_aux=True))(x)
        return images, jacobians

    def _step(self, start: Array, end: Array, x: Array) -> Array:
        """As `take_step`, but as a loop, so that the field is compiled once and not per stage."""
        times, lookaheads, weights = TABLEAUX[self.rule]
        h = end - start

        def stage(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
            (slope, total), (time, lookahead, weight) = carry, row
            slope = self.field(start + time * h, x + lookahead * h * slope, self.context)
            return (slope, total + weight * slope), None

        rows, zero = jnp.array([times, (0, *lookaheads), weights]).T, jnp.zeros_like(x)
        return x + h * jax.lax.scan(stage, (zero, zero), rows)[0][1]


def _backward(solver: tuple[Any, StepperName, Array], row: tuple[Array, Array]) -> Array:
    (field, rule, steps), (context, y) = solver, row
    return _Stepper(field, context, rule).travel(jnp.array([steps, 0, steps]), y[None])[0]
