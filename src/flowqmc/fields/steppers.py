"""Fixed-step explicit Runge-Kutta rules."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax

StepperName = Literal["euler", "heun", "midpoint", "rk4"]


class Tableau(NamedTuple):
    """A rule in which each stage looks ahead along the stage before it."""

    times: tuple[float, ...]
    lookaheads: tuple[float, ...]
    weights: tuple[float, ...]


TABLEAUX: dict[StepperName, Tableau] = {
    # Euler reads the field at the middle of the step: a few coarse steps then fit much better.
    "euler": Tableau((0.5,), (), (1.0,)),
    "heun": Tableau((0.0, 1.0), (1.0,), (0.5, 0.5)),
    "midpoint": Tableau((0.0, 0.5), (0.5,), (0.0, 1.0)),
    "rk4": Tableau((0.0, 0.5, 0.5, 1.0), (0.5, 0.5, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
}


def take_step(
    stepper: StepperName,
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    t: jax.Array,
    h: jax.Array,
    x: jax.Array,
) -> jax.Array:
    """Advance one point `x` from time `t` to `t + h` along `velocity(t, x)`."""
    times, lookaheads, weights = TABLEAUX[stepper]
    slope = velocity(t + times[0] * h, x)
    total = weights[0] * slope
    for time, lookahead, weight in zip(times[1:], lookaheads, weights[1:], strict=True):
        slope = velocity(t + time * h, x + lookahead * h * slope)
        total += weight * slope
    return x + h * total
