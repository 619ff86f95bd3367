from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from flowqmc.maps.flattened import Flattened, SoftWalls
from flowqmc.maps.triangular import Triangular, feature_count
from flowqmc.maps.unit_box import UnitBox

seeds = st.integers(0, 2**32 - 1)
DIM = 4


def curved(rng, drivers, residuals):
    """A random map, in which each coordinate depends on earlier ones only."""
    root = 2 * np.eye(DIM) + 0.4 * rng.normal(size=(DIM, DIM))
    known = [feature_count(min(i, drivers)) for i in range(DIM)]
    allowed = np.arange(feature_count(drivers))[:, None] < known
    coupling = 0.3 * np.tril(rng.normal(size=(DIM, DIM)), -1)
    shape = {
        "normal": {},
        "skewed": {"skew": 0.2 * rng.normal(size=DIM), "power": rng.uniform(0.7, 1.3, DIM)},
        "radial": {"radial": np.array(rng.uniform(0, 0.2))},
    }
    return replace(
        Triangular.affine(rng.normal(size=DIM), root, rng.permutation(DIM)),
        shift=0.3 * rng.normal(size=allowed.shape) * allowed,
        log_scale=0.05 * rng.normal(size=allowed.shape) * allowed,
        coupling=coupling,
        uncoupling=np.linalg.inv(np.eye(DIM) - coupling),
        offset=rng.normal(size=DIM),
        **shape[residuals],
    )


@given(seeds)
def test_the_affine_map_gives_the_gaussian_in_any_order(seed):
    rng = np.random.default_rng(seed)
    centre, root, x = rng.normal(size=DIM), rng.normal(size=(DIM, 9)), rng.normal(size=(5, DIM))
    expected = stats.multivariate_normal(centre, root @ root.T).logpdf(x)
    actual = Triangular.affine(centre, root, rng.permutation(DIM)).log_prob(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@given(seeds)
def test_scales_far_apart_do_not_interfere(seed):
    rng, scales = np.random.default_rng(seed), np.logspace(-8, 8, DIM)[:, None]
    affine = Triangular.affine(np.zeros(DIM), scales * rng.normal(size=(DIM, 9)))
    z = rng.normal(size=(5, DIM))
    np.testing.assert_allclose(affine.inverse(affine.forward(z)[0])[0], z, atol=1e-10)


@given(seeds, st.integers(0, 3), st.sampled_from(["normal", "skewed", "radial"]), st.booleans())
def test_the_round_trip_and_the_jacobian_against_differences(seed, drivers, residuals, is_flat):
    rng = np.random.default_rng(seed)
    bijection, z = curved(rng, drivers, residuals), rng.normal(size=(5, DIM))
    if is_flat:
        kinds = rng.integers(3, size=DIM)
        walls = SoftWalls(kinds == 1, kinds == 2, 10 ** rng.uniform(-1.5, 0, DIM))
        bijection = Flattened.of(bijection, bijection, walls)
    x, log_jacobian = bijection.forward(z)
    back, log_jacobian_back = bijection.inverse(x)
    np.testing.assert_allclose(back, z, atol=1e-8)
    np.testing.assert_allclose(log_jacobian_back, log_jacobian, atol=1e-8)
    columns = [
        (bijection.forward(z + h)[0] - bijection.forward(z - h)[0]) / 2e-5
        for h in 1e-5 * np.eye(DIM)
    ]
    np.testing.assert_allclose(np.linalg.slogdet(np.stack(columns, 2))[1], log_jacobian, atol=1e-6)


def test_flat_coordinates_are_those_of_the_box_away_from_its_walls():
    box = UnitBox(np.array([True, False, False]), np.array([False, True, False]))
    y = np.random.default_rng(0).uniform(0.3, 0.7, (20, 3))
    u = SoftWalls(*box, np.full(3, 0.01)).from_flat(y)[0]
    np.testing.assert_allclose(box.constrain(u)[0], y, atol=1e-12)


jitted_forward = jax.jit(Triangular.forward)


@settings(max_examples=5)
@given(seeds)
def test_jax_and_numpy_agree(float64, seed):
    rng = np.random.default_rng(seed)
    bijection, z = curved(rng, 2, "skewed"), rng.normal(size=(5, DIM))
    in_jax = jitted_forward(bijection, jnp.asarray(z))
    for actual, expected in zip(in_jax, bijection.forward(z), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10)


@given(seeds)
def test_turning_an_affine_map_rotates_its_argument(seed):
    rng = np.random.default_rng(seed)
    affine, z = curved(rng, 0, "normal"), rng.normal(size=(5, DIM))
    rotation = np.linalg.qr(rng.normal(size=(DIM, DIM))).Q
    turned = affine.turned(rotation)
    x, log_jacobian = turned.forward(z)
    for actual, expected in zip((x, log_jacobian), affine.forward(z @ rotation.T), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    np.testing.assert_allclose(turned.inverse(x)[0], z, atol=1e-8)
