"""Every expert choice, and flows that are good, barely trained or folded."""

import math
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import flowqmc as fq
from flowqmc.fields.discrete import DiscreteMap
from flowqmc.maps.latent_flow import LatentFlow
from flowqmc.problems import get_problem

from .checks import Counted, assert_right, assert_within, log_normal, standard_normal

BANANA = get_problem("banana")
SD = np.sqrt(np.diag(BANANA.covariance))
FORCED = {"flow": True, "charts": 1, "curved": False}


@pytest.fixture(scope="module")
def banana():
    return fq.Target(BANANA.log_density, 2)


class Pinch(eqx.Module):
    """The field -strength tanh(x); one Euler step of it folds if the strength exceeds 1."""

    strength: jnp.ndarray

    def __call__(self, t, x, context=None):
        return -self.strength * jnp.tanh(x)


@pytest.mark.parametrize(
    "choice",
    [
        {"charts": 3},
        {"curved": False},
        {"base": "normal"},
        {"base": "logistic"},
        {"base": "logistic", "widening": 2.0},
        {"points": "sobol"},
        {"points": "shifted_sobol"},
        {"points": "lattice"},
        {"points": "random"},
    ],
    ids=str,
)
def test_a_choice_of_charts_base_or_points(banana, choice):
    result = fq.integrate(banana, tol=5e-3, method=fq.Method(flow=False, **choice))
    assert_right(result, 0.0, BANANA.mean, SD, 5e-3)
    transport, base = result.transport, result.transport.strata[0].base
    used = {
        "charts": len(transport.strata),
        "curved": transport.mixture.components[0].drivers > 0,
        "base": base.kind,
        "widening": base.scale.max(),
        "points": transport.point_set,
    }
    assert {name: used[name] for name in choice} == choice
    assert not transport.has_flow


def test_the_number_of_charts_follows_the_modes():
    needle = get_problem("needle")
    result = fq.integrate(fq.Target(needle.log_density, 2))
    assert_right(result, 0.0, needle.mean)
    assert len(result.transport.strata) == 4


@pytest.mark.parametrize(
    "choice",
    [
        {"path": "straight", "stepper": "heun", "time_power": 1.0},
        {"path": "diffusion", "stepper": "midpoint", "network": "residual"},
        {"stepper": "rk4", "network": lambda dim, key: Pinch(jnp.zeros(dim))},
    ],
    ids=["straight, Heun", "diffusion, midpoint, residual", "RK4, own network"],
)
@pytest.mark.slow
def test_a_barely_trained_flow_is_still_exact(banana, choice):
    method = fq.Method(
        steps=2, training_steps=5, tuning_steps=0, base="logistic", widening=2.0, points="lattice"
    )
    method = replace(method, **FORCED, **choice)
    result = fq.integrate(banana, n=512, method=method, max_evaluations=30_000)
    assert_right(result, 0.0, BANANA.mean, SD)
    assert result.transport.strata[0].flow.steps.stepper == choice["stepper"]


def test_a_folding_map_is_still_exact():
    target = fq.Target(standard_normal, 1)
    plain = fq.integrate(target, n=256, method=fq.Method(base="logistic", widening=2.0)).transport
    flow = LatentFlow(DiscreteMap.uniform(Pinch(jnp.full(1, 2.0)), 1), jnp.eye(1), jnp.zeros(1), 1)
    folding = replace(plain, strata=(replace(plain.strata[0], flow=flow),))
    result = fq.integrate(target, lambda x: x[0] ** 2, n=1024, transport=folding)
    assert_right(result, 0.0, 1.0, tol=1e-4)
    # The step is z - 2 tanh z, which runs backwards where cosh² z < 2.
    edge = math.acosh(math.sqrt(2)) / (2 * math.sqrt(3) / math.pi)
    # Each replicate's bend of the interval moves its own share by up to 0.01.
    assert result.diagnostics.folded_share == pytest.approx(math.tanh(edge / 2), abs=0.01)


def test_the_papers_method():
    """On a target with Gaussian tails, since nothing widens its base."""
    problem, method = get_problem("mixture2"), fq.Method.paper(training_steps=300, steps=8)
    target, options = fq.Target(problem.log_density, 2), {"n": 2048, "samples": problem.draw(4000)}
    result = fq.integrate(target, method=method, **options)
    assert_within(result.mean, result.stderr, problem.mean, 5e-3)
    assert_within(result.log_evidence, result.log_evidence_stderr, 0.0, 2e-3)
    affine = fq.integrate(target, method=replace(method, flow=False), **options)
    assert result.diagnostics.ess_share > 1.5 * affine.diagnostics.ess_share


@pytest.mark.slow
def test_a_tuned_flow_finds_the_bent_directions_and_evens_the_weights():
    def log_density(x):
        return standard_normal(x[:3]) + BANANA.log_density(x[3:])

    target = fq.Target(log_density, 5)
    method = fq.Method(
        training_steps=200, tuning_steps=300, base="logistic", widening=1.0, **FORCED
    )
    transport = fq.fit_transport(target, method=method)
    flowing = fq.integrate(target, n=2048, transport=transport)
    assert_right(flowing, 0.0, [0, 0, 0, *BANANA.mean], tol=2e-3)
    assert transport.strata[0].flow.active < 5
    assert flowing.diagnostics.folded_share == 0
    assert flowing.diagnostics.ess_share > 0.85


@pytest.mark.slow
def test_a_flow_is_fitted_without_gradients_and_within_the_limit():
    def log_density(x):
        return log_normal(x[:, 0]) + log_normal(x[:, 1], 0.3 * x[:, 0] ** 2 - 1, 0.5**0.5)

    density = Counted(log_density)
    result = fq.integrate(
        fq.Target(density, 2, vectorized=True),
        method=fq.Method(training_steps=100, tuning_steps=100, **FORCED),
        max_evaluations=40_000,
    )
    assert_right(result, 0.0, BANANA.mean, SD)
    assert result.transport.has_flow
    assert density.calls == result.n_evaluations <= 40_000


def test_ctrl_c_while_a_flow_is_made_keeps_the_map_before_it(banana):
    def network(dim, key):
        raise KeyboardInterrupt

    result = fq.integrate(banana, tol=1e-9, method=fq.Method(flow=True, network=network))
    assert result.stop_reason == "interrupted"
    assert_right(result, 0.0, BANANA.mean, SD)
    assert not result.transport.has_flow


@pytest.mark.parametrize(
    "choice",
    [
        {"charts": 0},
        {"flow": "yes"},
        {"path": "curly"},
        {"time_power": -1},
        {"network": "deep"},
        {"stepper": "adaptive"},
        {"steps": 0},
        {"training_steps": -1},
        {"tuning_steps": 0.5},
        {"base": "cauchy"},
        {"widening": 0.5},
        {"points": "halton"},
    ],
    ids=str,
)
def test_an_impossible_choice_is_named(choice):
    with pytest.raises(ValueError, match=next(iter(choice))):
        fq.Method(**choice)
