import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from flowqmc.targets.numpyro_sampler import NumPyroSampler

SCALES = np.array([0.5, 3.0])


class Gamma(dist.Normal):
    """A user's own class, which shares no more than a name with NumPyro's."""


FAMILIES = {
    "normal": (lambda: dist.Normal(1.0, SCALES), stats.norm(1, SCALES)),
    "log-normal": (lambda: dist.LogNormal(1.0, SCALES), stats.lognorm(SCALES, scale=np.e)),
    "half-normal": (lambda: dist.HalfNormal(SCALES), stats.halfnorm(0, SCALES)),
    "Cauchy": (lambda: dist.Cauchy(1.0, SCALES), stats.cauchy(1, SCALES)),
    "half-Cauchy": (lambda: dist.HalfCauchy(SCALES), stats.halfcauchy(0, SCALES)),
    "Student": (lambda: dist.StudentT(3.0, 1.0, SCALES), stats.t(3, 1, SCALES)),
    "uniform": (lambda: dist.Uniform(-1.0, SCALES), stats.uniform(-1, 1 + SCALES)),
    "exponential": (lambda: dist.Exponential(SCALES), stats.expon(0, 1 / SCALES)),
    "gamma": (lambda: dist.Gamma(2.0, SCALES), stats.gamma(2, 0, 1 / SCALES)),
    "expanded": (lambda: dist.Normal(1.0, 2.0).expand([2]).to_event(1), stats.norm(1, 2)),
    "compiled": (lambda: dist.Laplace(1.0, SCALES), stats.laplace(1, SCALES)),
    "own class": (lambda: Gamma(1.0, SCALES), stats.norm(1, SCALES)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_draws_are_independent_and_follow_the_prior(family):
    prior, exact = FAMILIES[family]
    draws = NumPyroSampler(prior())(5000, np.random.default_rng(0))
    levels = exact.cdf(draws)
    assert draws.shape == (5000, 2)
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-4
    assert abs(np.corrcoef(levels.T)[0, 1]) < 5 / np.sqrt(5000)
