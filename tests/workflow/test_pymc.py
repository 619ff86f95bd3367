import os

import jax
import numpy as np
import pytest
from scipy import special, stats

import flowqmc as fq
from flowqmc.budget import Budget
from flowqmc.execution import Runner
from flowqmc.execution.parcels import Packer, unpack
from flowqmc.targets.density import Density
from flowqmc.targets.samples import read_samples

from .models import SCHOOLS, assert_evidence, schools_by_quadrature

pm = pytest.importorskip("pymc")


@pytest.fixture(autouse=True)
def _settings_are_left_alone():
    flags = os.environ.get("XLA_FLAGS")
    yield
    assert not jax.config.jax_enable_x64
    assert os.environ.get("XLA_FLAGS") == flags


def test_eight_schools_has_its_exact_evidence_and_means():
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, pm.Data("sigma", SCHOOLS["sigma"]), observed=SCHOOLS["y"])
    target = fq.Target.from_pymc(model)
    result = fq.integrate(target, tol=3e-3)
    log_evidence, tau = schools_by_quadrature()
    assert_evidence(result, log_evidence, 3e-3)
    assert list(result.mean) == ["mu", "tau", "z", "theta"]
    assert abs(result.mean["tau"] - tau) < 5 * result.stderr["tau"]

    examined = Density(target, Budget(), Runner()).model
    parcels = dict(Packer().pack(examined))
    on_worker, u = unpack(list(parcels), parcels, None), np.ones((1, 10))
    assert on_worker.compiled
    assert on_worker.evaluate(u, np.empty(0))[0] == examined.evaluate(u, np.empty(0))[0]


def test_simplex_angle_potential_and_dependent_support_keep_their_constants():
    counts = np.array([3.0, 1.0, 6.0])
    with pm.Model() as model:
        pm.Potential("counts", (counts * pm.math.log(pm.Dirichlet("shares", np.ones(3)))).sum())
        pm.VonMises("angle", 3.0, 2.0)
        pm.Uniform("below", 0, pm.Gamma("top", 5.0, 1.0))
    target = fq.Target.from_pymc(model)
    result = fq.integrate(target, tol=3e-3)
    exact = np.log(2) + special.gammaln(counts + 1).sum() - special.gammaln(counts.sum() + 3)
    assert_evidence(result, exact, 3e-3)
    assert abs(result.mean["below"] - 2.5) < 5 * result.stderr["below"]

    draws = result.sample(50)
    u, _ = read_samples(target, result.to_arviz(52), None)
    assert u.shape == (52, 5)
    again = target.model.evaluate(read_samples(target, draws, None)[0], np.zeros(1)).point
    for name, values in draws.items():
        np.testing.assert_allclose(again[name], values, rtol=1e-8)


def test_invalid_parameters_have_zero_density():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("sigma", 1, 1), observed=0.5)
    evaluation = fq.Target.from_pymc(model).model.evaluate(np.array([[-1.0]]), np.empty(0))
    assert evaluation.log_density[0] == -np.inf
    assert not evaluation.invalid[0]


def test_a_black_box_operation_and_a_flat_prior():
    import pytensor
    from pytensor.graph import Op

    class LogNormal(Op):
        itypes = otypes = (pytensor.tensor.dscalar,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.array(-0.5 * (inputs[0] - 3) ** 2)

    with pm.Model() as model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        pm.Potential("box", LogNormal()(pm.Flat("x")))
        target = fq.Target.from_pymc(model)
    assert_evidence(fq.integrate(target), -stats.norm.logpdf(0))


def test_a_discrete_variable_is_refused_by_name():
    with pm.Model() as model:
        pm.Poisson("k", 3)
    with pytest.raises(ValueError, match="'k' is discrete"):
        fq.Target.from_pymc(model)
