from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import flowqmc as fq

NORMAL = stats.norm(0, 1)


def with_rng(theta, rng):
    return rng.normal(theta)


def test_a_dict_of_priors_fills_the_columns_in_order():
    prior = {"rate": dist.Exponential(2.0), "fixed": 3.0, "pair": stats.norm([10, 20], 1)}
    theta, x = fq.simulate(prior, lambda p: np.outer(p["pair"], [p["rate"], p["fixed"]]), 400)
    assert (theta.shape, x.shape) == ((400, 4), (400, 2, 2))
    np.testing.assert_allclose(theta.mean(axis=0), [0.5, 3, 10, 20], atol=4 / 20)
    np.testing.assert_allclose(x[:, 1, 0], theta[:, 3] * theta[:, 0])


@pytest.mark.parametrize(
    ("simulator", "vectorized"),
    [
        (with_rng, False),
        (with_rng, True),
        (lambda theta, noise: noise.normal(theta), False),
        (lambda key, theta: theta + jax.random.normal(key), False),
        (lambda theta, *, seed: np.random.default_rng(seed).normal(theta), False),
    ],
)
def test_the_noise_is_fresh_for_each_run_and_fixed_by_the_seed(simulator, vectorized):
    theta, x = fq.simulate(NORMAL, simulator, 300, vectorized=vectorized)
    noise = x - theta[:, 0]
    assert len(np.unique(noise.round(7))) == 300
    assert stats.kstest(noise, "norm").pvalue > 1e-4
    assert abs(np.corrcoef(noise, theta[:, 0])[0, 1]) < 4 / np.sqrt(300)
    np.testing.assert_array_equal(fq.simulate(NORMAL, simulator, 300, vectorized=vectorized)[1], x)


def test_an_executor_changes_nothing():
    with ThreadPoolExecutor(2) as pool:
        _, x = fq.simulate(NORMAL, with_rng, 100, executor=pool)
    np.testing.assert_array_equal(x, fq.simulate(NORMAL, with_rng, 100)[1])


def test_a_simulator_cannot_spoil_the_parameters():
    def overwrite(theta):
        theta[:] = 0
        return theta

    assert fq.simulate(stats.norm([0, 0]), overwrite, 5)[0].all()


def test_an_exception_keeps_its_type_and_shows_the_parameters():
    with pytest.raises(ZeroDivisionError) as caught:
        fq.simulate({"a": NORMAL}, lambda p: 1 / 0, 5)
    assert "'a'" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("simulator", "vectorized", "cause"),
    [
        (lambda theta: np.zeros(1 + int(theta > 0)), False, "keep to one"),
        (lambda theta: None, False, "returned None"),
        (lambda theta: {"x": theta}, False, "array of real numbers"),
        (lambda theta: np.zeros(3), True, "40 rows"),
    ],
)
def test_bad_outputs_are_named(simulator, vectorized, cause):
    with pytest.raises(ValueError, match=cause):
        fq.simulate(NORMAL, simulator, 40, vectorized=vectorized)
