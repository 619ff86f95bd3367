import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import flowqmc as fq
from flowqmc.targets.samples import read_samples

from .models import SCHOOLS, assert_evidence, schools_by_quadrature


def eight_schools(sigma, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        z = numpyro.sample("z", dist.Normal())
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def test_eight_schools_has_its_exact_evidence_and_means():
    target = fq.Target.from_numpyro(eight_schools, (SCHOOLS["sigma"],), {"y": SCHOOLS["y"]})
    result = fq.integrate(target, tol=3e-3)
    log_evidence, tau = schools_by_quadrature()
    assert log_evidence == pytest.approx(-31.311347352, abs=1e-8)
    assert_evidence(result, log_evidence, 3e-3)
    assert list(result.mean) == ["mu", "tau", "z", "theta"]
    assert result.mean["theta"].shape == (8,)
    assert abs(result.mean["tau"] - tau) < 5 * result.stderr["tau"]
    assert not jax.config.jax_enable_x64


def test_simplex_angle_factor_and_dependent_support_keep_their_constants():
    counts = np.array([3.0, 1.0, 6.0])

    def model():
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        numpyro.factor("counts", counts @ jnp.log(shares))
        numpyro.sample("angle", dist.VonMises(3.0, 2.0))
        top = numpyro.sample("top", dist.Gamma(5.0, 1.0))
        numpyro.sample("below", dist.Uniform(0, top))

    target = fq.Target.from_numpyro(model)
    result = fq.integrate(target, tol=3e-3)
    exact = np.log(2) + special.gammaln(counts + 1).sum() - special.gammaln(counts.sum() + 3)
    assert_evidence(result, exact, 3e-3)
    assert abs(result.mean["below"] - 2.5) < 5 * result.stderr["below"]

    draws = result.sample(50)
    u, _ = read_samples(target, draws, None)
    again = target.model.evaluate(u, np.zeros(1)).point
    for name, values in draws.items():
        np.testing.assert_allclose(again[name], values, rtol=1e-8)


def test_draws_of_nuts_start_a_run_and_leave_float32_sampling_working():
    y = np.array([0.3, 1.9, 1.1, -0.4])

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 2)), 1), obs=y)

    mcmc = numpyro.infer.MCMC(
        numpyro.infer.HMC(model), num_warmup=100, num_samples=200, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    result = fq.integrate(fq.Target.from_numpyro(model), samples=mcmc.get_samples())
    assert_evidence(result, stats.multivariate_normal(np.zeros(4), np.eye(4) + 4).logpdf(y))
    log_joint = jax.jit(lambda mu: numpyro.infer.util.log_density(model, (), {}, {"mu": mu})[0])
    assert log_joint(0.5).dtype == np.float32


def _discrete():
    numpyro.sample("k", dist.Bernoulli(0.5))


def _subsampled():
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("y", dist.Normal(mu), obs=np.zeros(2))


@pytest.mark.parametrize(
    ("model", "message"),
    [(_discrete, "'k' is discrete"), (_subsampled, "'rows' subsamples"), (lambda: 0, "no latent")],
)
def test_models_that_cannot_be_integrated_are_refused_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        fq.Target.from_numpyro(model)
