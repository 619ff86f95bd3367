import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from flowqmc.fields.paths import DiffusionPath, StraightPath, as_path, power_law_times

NAMES = ["straight", "variance_preserving", "diffusion"]


@pytest.mark.parametrize("name", NAMES)
def test_a_path_runs_from_noise_to_data(name):
    path = as_path(name)
    np.testing.assert_allclose(path.scales(jnp.float32(0)), (0, 1), atol=0.011)
    np.testing.assert_allclose(path.scales(jnp.float32(1)), (1, 0), atol=0.011)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("t", [0.0, 0.4, 1.0])
def test_the_velocity_is_the_slope_of_the_path(name, t):
    with jax.enable_x64(True):
        z, x, h = jnp.array([0.3, -1.2]), jnp.array([2.0, 0.5]), 1e-6
        before, now, after = (as_path(name).interpolate(jnp.array(t + s), z, x) for s in (-h, 0, h))
        np.testing.assert_allclose(now[1], (after[0] - before[0]) / (2 * h), rtol=1e-5)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_variance_is_preserved(name):
    alpha, sigma = as_path(name).scales(jnp.linspace(0, 1, 11))
    np.testing.assert_allclose(alpha**2 + sigma**2, 1, atol=1e-6)


@pytest.mark.parametrize("power", [-0.5, 0.0, 4.0])
def test_times_follow_the_power_law(power):
    u = np.linspace(0.01, 0.99, 9)
    np.testing.assert_allclose(stats.powerlaw(1 + power).cdf(power_law_times(u, power)), u)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: as_path("curved"), "curved"),
        (lambda: StraightPath(sigma_min=1.0), "sigma_min"),
        (lambda: DiffusionPath(beta_min=30.0), "beta_min"),
        (lambda: DiffusionPath(s_min=0.0), "s_min"),
    ],
)
def test_impossible_paths_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
