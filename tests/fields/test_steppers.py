import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowqmc.fields.steppers import TABLEAUX, take_step

ORDERS = {"euler": 1, "heun": 2, "midpoint": 2, "rk4": 4}


@pytest.mark.parametrize("stepper", TABLEAUX)
def test_the_order_of_convergence(stepper):
    def error(steps):
        x = np.array([0.5])
        for i in range(steps):
            x = take_step(stepper, lambda t, x: np.cos(t) * x**2, i / steps, 1 / steps, x)
        return abs(x[0] - 1 / (2 - np.sin(1)))

    steps = [16, 32, 64, 128]
    slope = np.polyfit(np.log(steps), np.log([error(n) for n in steps]), 1)[0]
    assert -slope == pytest.approx(ORDERS[stepper], abs=0.15)


@pytest.mark.parametrize("stepper", TABLEAUX)
@given(t=st.floats(0, 1), h=st.floats(-1, 1))
def test_a_field_that_is_linear_in_time_is_followed_exactly(stepper, t, h):
    moved = take_step(stepper, lambda t, x: 1 + 2 * t, t, h, 0.0)
    assert moved == pytest.approx(h + (t + h) ** 2 - t**2, abs=1e-14)
