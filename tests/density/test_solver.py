"""The steps of a flow, their Jacobians and their inverse, on fields that need no training."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

from flowqmc.density.batches import in_batches
from flowqmc.density.newton import find_preimages
from flowqmc.density.solver import Solver
from flowqmc.fields.gated import GatedNetwork
from flowqmc.fields.networks import Linear

MATRIX = np.array([[0.6, -2.0], [1.4, -1.6]])  # large enough that RK4 errs by more than rounding


class Turn(eqx.Module):
    """Its flow is the exponential of MATRIX, since 2t integrates to 1."""

    def __call__(self, t, x, context):
        return 2 * t * (MATRIX @ x)


@pytest.mark.parametrize(
    ("stepper", "order"), [("euler", 1), ("heun", 2), ("midpoint", 2), ("rk4", 4)]
)
def test_each_rule_converges_at_its_order(stepper, order):
    def error(steps):
        return np.abs(Solver(Turn(), steps, stepper).forward(np.eye(2)).T - linalg.expm(MATRIX))

    assert np.log2(error(5).max() / error(10).max()) > order - 0.5


def test_the_jacobian_of_a_linear_flow_is_that_of_its_steps_both_ways():
    solver, z = Solver(Turn(), 6, "heun"), np.random.default_rng(0).normal(size=(1100, 2))
    steps = solver.forward(np.eye(2))
    y, log_jacobian = solver.forward_with_log_jacobian(z)
    back, log_jacobian_back = solver.inverse_with_log_jacobian(y)
    np.testing.assert_allclose(y, z @ steps, atol=1e-5)
    np.testing.assert_allclose(back, z, atol=1e-5)
    exact = np.log(np.linalg.det(steps))
    np.testing.assert_allclose([log_jacobian, log_jacobian_back], exact, atol=1e-5)


def test_a_stiff_step_is_still_inverted():
    class Ridge(eqx.Module):
        def __call__(self, t, x, context):
            return jnp.tanh(12 * x)

    solver = Solver(Ridge(), steps=2)
    z = np.linspace(-0.2, 0.2, 15)[:, None]
    y, log_jacobian = solver.forward_with_log_jacobian(z)
    assert np.abs(solver.backward(y) - z).max() > 0.01
    back, log_jacobian_back = solver.inverse_with_log_jacobian(y)
    np.testing.assert_allclose(back, z, atol=1e-5)
    np.testing.assert_allclose(log_jacobian_back, log_jacobian, atol=1e-3)


def test_newtons_method_is_damped_and_owns_up_to_what_it_cannot_solve():
    def arctan(x):
        return np.arctan(x), 1 / (1 + x[..., None] ** 2)

    # Undamped, it diverges from 3. No x has an arctangent of 2.
    targets, guesses = np.array([[0.5], [0.5], [2.0], [0.5]]), np.array([[0.5], [3], [0], [np.nan]])
    x, log_jacobian, solved = find_preimages(arctan, targets, guesses, trials=8)
    assert solved.tolist() == [True, True, False, False]
    np.testing.assert_allclose(x[:2], np.tan(0.5), atol=1e-8)
    np.testing.assert_allclose(log_jacobian[:2], 2 * np.log(np.cos(0.5)), atol=1e-4)


@pytest.mark.parametrize("conditional", [False, True])
def test_a_folded_network_is_the_same_field(conditional):
    rng = np.random.default_rng(0)
    network = GatedNetwork(3, 8, 3, conditional, rng)
    network = eqx.tree_at(lambda n: n.last, network, Linear(*network.last.weight.shape, rng))
    context = np.float32(rng.normal(size=8)) if conditional else None
    rows = rng.random(20), rng.normal(size=(20, 3))

    def velocity(field, row):
        return field(*row, context)

    plain, folded = (in_batches(velocity, f, rows) for f in (network, network.folded(context)))
    assert np.abs(plain).mean() > 0.1
    np.testing.assert_allclose(folded, plain, atol=1e-5)


def test_any_number_of_points_steps_and_contexts_shares_two_programs():
    traces = []

    class Shift(eqx.Module):
        def __call__(self, t, x, context):
            traces.append(x.dtype)
            return context + 0 * x

    def use(n, steps):
        solver = Solver(Shift(), steps, context=np.full(2, float(steps)))
        z, log_jacobian = solver.inverse_with_log_jacobian(solver.forward(np.zeros((n, 2))))
        assert z.shape == (n, 2)
        np.testing.assert_allclose(np.column_stack([z, log_jacobian]), 0, atol=1e-5)

    use(1, 2)
    traces.clear()
    with jax.enable_x64(True):
        use(3000, 5)
    use(0, 3)
    assert not traces
