"""Which components would get a flow, how it would be tuned, and what that would cost."""

import numpy as np

from flowqmc.fitting.method import Method
from flowqmc.maps.mixture import Mixture
from flowqmc.targets.density import Density, is_costly

SCORE_POINTS = 2048
TUNING_BATCH = 256

_COMPILING_SECONDS = 4.0
_SECONDS_PER_STEP = 1e-3
_GRADIENT_FACTOR = 3
_MOST_GRADIENT_SECONDS = 15.0  # in tuning one component
_FEWEST_STEPS = 1000
_SMALLEST_MASS = 0.01


def flow_seconds(density: Density, count: int, method: Method) -> float:
    """The modelled cost of fitting `count` flows."""
    per_step = _SECONDS_PER_STEP * (1 + min(density.dim, 12) ** 2 / 100)
    if uses_gradients(density, method):
        per_step += _gradient_seconds(density)
    steps = method.training_steps / 2 + tuning_steps(density, method)
    return _COMPILING_SECONDS + count * steps * per_step


def tuning_steps(density: Density, method: Method) -> int:
    """Those of `method`; or fewer, if gradients are dear and the flow was not asked for."""
    if method.flow or not uses_gradients(density, method):
        return method.tuning_steps
    affordable = max(int(_MOST_GRADIENT_SECONDS / _gradient_seconds(density)), _FEWEST_STEPS)
    return min(method.tuning_steps, affordable)


def uses_gradients(density: Density, method: Method) -> bool:
    """Whether tuning takes the density itself, and not a surrogate."""
    needed = method.tuning_steps * TUNING_BATCH + SCORE_POINTS
    affordable = not is_costly(density) and density.budget.evaluations_left > 2 * needed
    return affordable and density.model.traceable


def worthy_components(mixture: Mixture, method: Method) -> list[int]:
    """The components that hold enough mass for a flow."""
    masses = np.exp(mixture.log_masses)
    return np.flatnonzero(masses > (1e-6 if method.flow else _SMALLEST_MASS)).tolist()


def _gradient_seconds(density: Density) -> float:
    """What the density adds to one step of tuning."""
    return _GRADIENT_FACTOR * TUNING_BATCH * density.seconds
