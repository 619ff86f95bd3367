"""What tight tolerances add to the fit, and what repeated calls are spared."""

import contextlib
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import flowqmc as fq
from flowqmc.targets.outputs import MAX_OUTPUTS

from .checks import assert_right, assert_within, log_normal, standard_normal


@contextlib.contextmanager
def compilations():
    names = []

    def listener(event, duration_secs, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_a_ridge_integrand_converges_as_in_one_dimension(dialect):
    """Without turning the chart, 200,000 points in 12-D leave an error of about 1e-3."""
    rng = np.random.default_rng(0)
    root, direction = np.eye(12) + 0.2 * rng.normal(size=(12, 12)), rng.normal(size=12)
    direction /= np.linalg.norm(root.T @ direction)
    inverse = np.linalg.inv(root)
    target = dialect.target(lambda x: standard_normal(x @ inverse.T), 12, vectorized=True)
    f = dialect.wrap(lambda x: dialect.xp.cos(2 * x @ direction))
    result = fq.integrate(target, f, 1e-6, max_evaluations=200_000)
    assert result.stop_reason == "tolerance"
    assert_right(result, np.linalg.slogdet(root)[1], math.exp(-2), tol=1e-6)


def test_each_of_two_modes_is_turned_its_own_way():
    dim, scales = 8, np.linspace(0.5, 1.5, 8)
    modes = [(-20.0, scales), (20.0, scales[::-1])]

    def log_density(x):
        return jnp.logaddexp(*(log_normal(x, mean, sd).sum() for mean, sd in modes))

    result = fq.integrate(fq.Target(log_density, dim), lambda x: jnp.cos(x.sum() / 2), 1e-6)
    exact = math.cos(20.0 * dim / 2) * math.exp(-(scales @ scales) / 8)
    assert_right(result, math.log(2), exact, tol=1e-6)
    assert result.n_evaluations < 10**6


def test_a_long_run_on_a_skewed_density_keeps_its_weights_light():
    """Logs of gamma variables, mixed so that no chart is exact."""
    shapes = np.array([2.0, 3.0, 4.0, 6.0, 8.0, 12.0])
    mixing = np.eye(6) + 0.3 * np.random.default_rng(0).normal(size=(6, 6))
    inverse = np.linalg.inv(mixing)
    target = fq.Target(lambda x: shapes @ (inverse @ x) - jnp.exp(inverse @ x).sum(), 6)
    result = fq.integrate(target, tol=1e-4, method=fq.Method(flow=False))
    log_evidence = special.gammaln(shapes).sum() + np.linalg.slogdet(mixing)[1]
    sd = np.sqrt(mixing**2 @ special.polygamma(1, shapes))
    assert_right(result, log_evidence, mixing @ special.digamma(shapes), sd, 1e-4)
    assert result.stop_reason == "tolerance"


def test_a_parameter_of_astronomical_size():
    prior = {"energy": dist.Normal(1e51, 1e50)}
    result = fq.integrate(fq.Target.from_prior(prior, lambda p: 0 * p["energy"]))
    assert_right(result, 0.0, {"energy": 1e51}, 1e50)


def test_too_many_outputs_are_refused():
    with pytest.raises(fq.DensityError, match="the limit is"):
        fq.integrate(fq.Target(standard_normal, 1), lambda x: np.zeros(MAX_OUTPUTS + 1))


def numpyro_model():
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1.0), obs=0.5)


TARGETS = {
    "density": lambda: fq.Target(lambda x: standard_normal(x) - jnp.sum(x**4) / 9, 2),
    "bounds": lambda: fq.Target(lambda x: jnp.log(x).sum(), bounds=[(0, 1)] * 2),
    "priors": lambda: fq.Target.from_prior({"a": dist.Gamma(2.0)}, lambda p: -p["a"]),
    "numpyro": lambda: fq.Target.from_numpyro(numpyro_model),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_second_call_compiles_nothing(name):
    target = TARGETS[name]()
    with compilations() as first:
        fq.integrate(target)
    with compilations() as second:
        fq.integrate(target, tol=1e-4, seed=1)
    assert first
    assert not second


@pytest.mark.slow
def test_doubling_the_points_of_a_flow_compiles_nothing():
    target, f = TARGETS["density"](), jnp.sin
    method = fq.Method(flow=True, charts=1, training_steps=100, tuning_steps=0)
    transport = fq.fit_transport(target, method=method, max_evaluations=40_000)
    fq.integrate(target, f, n=64, transport=transport)
    with compilations() as later:
        results = [fq.integrate(target, f, n=n, transport=transport) for n in (128, 256, 8192)]
    assert not later
    assert_within(results[-1].mean, results[-1].stderr, 0.0, 1e-3)


def test_priors_of_one_family_share_their_sampler():
    priors = {f"x{i}": dist.Gumbel(float(i), 1.0 + i) for i in range(6)}
    with compilations() as names:
        result = fq.integrate(fq.Target.from_prior(priors, lambda p: 0 * p["x0"]), tol=1e-2)
    assert sum("_block" in name for name in names) <= 1
    means = {f"x{i}": i + (1.0 + i) * np.euler_gamma for i in range(6)}
    assert_right(result, 0.0, means, 8.0, 1e-2)


def test_a_plain_call_leaves_the_slow_libraries_unimported():
    code = (
        "import sys, flowqmc as fq; fq.integrate(fq.Target(lambda x: -x @ x, 2));"
        "print({'arviz_stats', 'equinox', 'optax', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_rare_event_of_a_parameter_with_a_large_offset():
    epoch, sd = 2459000.5, 0.01
    target = fq.Target.from_prior({"t": dist.Normal(epoch, sd)}, lambda p: 0 * p["t"])
    result = fq.integrate(target, lambda p: p["t"] > epoch + 5 * sd, rtol=1e-2)
    assert result.reliable
    assert_within(result.mean, result.stderr, special.ndtr(-5), 1.1e-2 * special.ndtr(-5))
