"""The discrete map, its determinants and its default network."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowqmc.fields.determinant import step_determinants
from flowqmc.fields.discrete import DiscreteMap, cast
from flowqmc.fields.ridge import RidgeNetwork
from flowqmc.fields.steppers import TABLEAUX

pytestmark = pytest.mark.usefixtures("float64")
seeds = st.integers(0, 2**32 - 1)
DIM = 3


@pytest.fixture(scope="module")
def fresh(float64):
    return cast(RidgeNetwork(DIM, key=jax.random.key(0), width=8), float)


def shaken(network, rng):
    return jax.tree.map(lambda a: np.asarray(a) + 0.2 * rng.normal(size=a.shape), network)


def differences(function, x):
    """Jacobians (n, out, in) of a function of a batch, by central differences."""
    steps = 1e-5 * np.eye(x.shape[1])
    return np.stack([np.subtract(function(x + h), function(x - h)) / 2e-5 for h in steps], axis=2)


forward = eqx.filter_jit(DiscreteMap.forward)
with_determinants = eqx.filter_jit(DiscreteMap.forward_with_determinants)
inverse = eqx.filter_jit(DiscreteMap.inverse)
determinants_of = jax.jit(step_determinants)


@pytest.mark.parametrize("dim", [1, 2, 5, 14])
@given(seed=seeds, size=st.floats(0, 1.5))
def test_determinants_keep_their_sign(dim, seed, size):
    matrices = np.eye(dim) + size * np.random.default_rng(seed).normal(size=(16, dim, dim))
    actual = determinants_of(np.moveaxis(matrices, 0, -1))
    np.testing.assert_allclose(actual, np.linalg.det(matrices), rtol=1e-8)


def test_a_fresh_network_is_the_identity_map(fresh):
    z = np.random.default_rng(0).normal(size=(8, DIM))
    x, determinants = with_determinants(DiscreteMap.uniform(fresh, 4), z)
    np.testing.assert_array_equal(x, z)
    np.testing.assert_array_equal(determinants, 1)


@given(seed=seeds, t=st.floats(0, 1))
def test_the_networks_own_jacobians(fresh, seed, t):
    rng = np.random.default_rng(seed)
    network, x = shaken(fresh, rng), rng.normal(size=(8, DIM))
    one_by_one = jax.vmap(lambda point: network(t, point))
    velocities, jacobians = network.with_jacobians(t, x)
    np.testing.assert_allclose(velocities, one_by_one(x), atol=1e-12)
    np.testing.assert_allclose(np.moveaxis(jacobians, -1, 0), differences(one_by_one, x), atol=1e-7)


@given(seed=seeds)
def test_the_network_is_bounded(fresh, seed):
    rng = np.random.default_rng(seed)
    network, x = shaken(fresh, rng), rng.normal(size=DIM)
    np.testing.assert_allclose(network(0.3, 1e12 * x), network(0.3, 1e100 * x), atol=1e-12)


@pytest.mark.parametrize("stepper", TABLEAUX)
@given(seed=seeds)
def test_determinants_are_those_of_the_steps_taken(fresh, stepper, seed):
    rng = np.random.default_rng(seed)
    steps, z = DiscreteMap.uniform(shaken(fresh, rng), 4, stepper), rng.normal(size=(8, DIM))
    x, determinants = with_determinants(steps, z)
    np.testing.assert_allclose(x, forward(steps, z), atol=1e-12)
    expected = np.linalg.det(differences(lambda z: forward(steps, z), z))
    np.testing.assert_allclose(np.prod(determinants, axis=0), expected, rtol=1e-6)


@pytest.mark.parametrize("stepper", ["euler", "heun"])
@given(seed=seeds)
def test_the_inverse_undoes_the_steps(fresh, stepper, seed):
    rng = np.random.default_rng(seed)
    steps, z = DiscreteMap.uniform(shaken(fresh, rng), 8, stepper), rng.normal(size=(8, DIM))
    np.testing.assert_allclose(inverse(steps, forward(steps, z)), z, atol=1e-9)


def test_untying_the_steps_keeps_the_map(fresh):
    rng = np.random.default_rng(0)
    steps, z = DiscreteMap.uniform(shaken(fresh, rng), 4), rng.normal(size=(8, DIM))
    for tied, untied in zip(
        *(with_determinants(s, z) for s in (steps, steps.untie())), strict=True
    ):
        np.testing.assert_allclose(tied, untied, atol=1e-12)


def test_a_fold_has_a_negative_determinant():
    z = np.linspace(-3, 3, 7)[:, None]
    steps = DiscreteMap.uniform(lambda t, x, context: -2 * jnp.tanh(x), 1)
    np.testing.assert_allclose(with_determinants(steps, z)[1], 1 - 2 / np.cosh(z.T) ** 2)
