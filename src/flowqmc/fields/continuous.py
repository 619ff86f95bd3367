"""The continuous flow: its density from the ODE augmented with the field's divergence.

That density is not the one that fixed steps produce, so it never enters an importance weight.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flowqmc.fields.steppers import take_step

_MOST_SOLVER_STEPS = 2048


def augmented(field: Any, context: Any, probes: Array | None) -> Callable[[Any, Array], Array]:
    """The velocity of the state (x, log volume), for one point.

    The divergence is exact without `probes`. Given rows of random signs (k, dim), it is
    Hutchinson's unbiased estimate, which costs k passes through the network instead of dim.
    """

    def velocity(t: Any, state: Array) -> Array:
        x = state[:-1]
        slope, pull_back = jax.vjp(lambda x: field(t, x, context), x)
        rows = jnp.eye(len(x), dtype=x.dtype) if probes is None else probes
        trace = jnp.sum(jax.vmap(pull_back)(rows)[0] * rows)
        return jnp.append(slope, trace if probes is None else trace / len(probes))

    return velocity


def solve_to_noise(
    field: Any, x: Array, context: Any, probes: Array | None, tolerance: Array
) -> tuple[Array, Array]:
    """The noise behind one point and log |∂noise/∂x|, by adaptive steps; NaN if they run out."""
    import diffrax

    velocity = augmented(field, context, probes)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, state, _: velocity(t, state)),
        diffrax.Tsit5(),
        t0=1.0,
        t1=0.0,
        dt0=-0.01,
        y0=jnp.append(x, 0),
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
        adjoint=diffrax.ForwardMode(),
        max_steps=_MOST_SOLVER_STEPS,
        throw=False,
    )
    assert solution.ys is not None
    state = jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys[0], jnp.nan)
    return state[:-1], state[-1]


def step_to_noise(
    field: Any, x: Array, context: Any, probes: Array | None, steps: int
) -> tuple[Array, Array]:
    """As `solve_to_noise`, by fixed RK4 steps, which are cheap to differentiate."""
    velocity = augmented(field, context, probes)
    h = jnp.asarray(-1 / steps, x.dtype)

    def retreat(state: Array, t: Array) -> tuple[Array, None]:
        return take_step("rk4", velocity, t, h, state), None

    state = jax.lax.scan(retreat, jnp.append(x, 0), 1 + h * jnp.arange(steps))[0]
    return state[:-1], state[-1]
