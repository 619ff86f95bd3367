"""The hard inputs' evidence, by calculations that are told where the mass is."""

import itertools

import jax
import numpy as np
import pytest
from numpyro import handlers
from scipy import integrate, optimize, special, stats

import flowqmc as fq
from benchmarks.problems import kepler
from benchmarks.problems.hard import HARD_INPUTS


class Function:
    """Stands in for `Target`, and keeps the function that it is given."""

    def __init__(self, function, *args, **kwargs):
        self.function = function

    from_numpyro = classmethod(lambda cls, model: cls(model))


def build(name, monkeypatch):
    monkeypatch.setattr(fq, "Target", Function)
    case = HARD_INPUTS[name]()
    return case.target.function, case.log_evidence


def assert_weights_average_to(log_weights, log_evidence):
    ratios = np.exp(log_weights - log_evidence)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.04


@pytest.mark.parametrize(
    ("name", "centres", "scales"),
    [
        ("second_mode_6d_numpy", np.outer([0, 8 / 6**0.5], np.ones(6)), [1, 0.5]),
        ("second_mode_3d_numpy", np.outer([0, 6 / 3**0.5], np.ones(3)), [1, 0.5]),
        ("underflowing_sum", np.outer([-0.02, 0.03], np.ones(40)), [0.052] * 2),
        ("five_unlabelled_means", list(itertools.permutations([-27, -13, 0, 14, 29])), [0.5] * 120),
    ],
)
def test_mixtures_match_draws_around_their_modes(name, centres, scales, monkeypatch):
    log_density, log_evidence = build(name, monkeypatch)
    pairs = list(zip(np.array(centres), scales, strict=True))
    rng, count = np.random.default_rng(0), 120_000 // len(pairs)
    log_weights = []
    for centre, scale in pairs:
        x = rng.normal(centre, scale, (count, len(centre)))
        near = [(c, s) for c, s in pairs if np.linalg.norm(c - centre) < 10]
        parts = [stats.norm.logpdf(x, c, s).sum(axis=1) for c, s in near]
        log_weights.append(log_density(x) - special.logsumexp(parts, axis=0) + np.log(len(pairs)))
    assert_weights_average_to(np.concatenate(log_weights), log_evidence)


def test_the_skewed_wave_matches_draws_along_it(monkeypatch, float64):
    log_density, log_evidence = build("rotated_skewed_wave", monkeypatch)
    proposal = stats.loggamma([0.8, 3.5, 1.3, 1.8, 2.7])
    z = proposal.rvs((50_000, 5), random_state=0)
    log_proposal = proposal.logpdf(z).sum(axis=1)
    z[:, 1] += 1.5 * np.sin(1.5 * z[:, 0])
    log_densities = np.asarray(jax.vmap(log_density)(z @ rotation().T))
    assert_weights_average_to(log_densities - log_proposal, log_evidence)


def test_the_curved_tail_matches_draws_of_the_uncut_gaussian(monkeypatch, float64):
    log_density, log_evidence = build("rotated_curved_tail", monkeypatch)
    proposal = stats.multivariate_normal(np.full(5, 2.0), 0.9 + 0.1 * np.eye(5), seed=0)
    x = proposal.rvs(20_000)
    z = np.c_[np.log(np.abs(x[:, 0])), x[:, 1:]]
    log_weights = np.asarray(jax.vmap(log_density)(z @ rotation().T)) - z[:, 0] - proposal.logpdf(x)
    assert_weights_average_to(np.where(x[:, 0] > 0, log_weights, -np.inf), log_evidence)


def rotation():
    return np.linalg.qr(np.random.default_rng(1).normal(size=(5, 5)))[0]


def test_the_non_centred_hierarchy_matches_quadrature_over_its_scale(monkeypatch, float64):
    model, log_evidence = build("non_centred_hierarchy", monkeypatch)
    sites = handlers.trace(handlers.seed(model, 0)).get_trace()
    y, s, mu_sd = sites["y"]["value"], sites["y"]["fn"].scale, sites["mu"]["fn"].scale

    def given(tau):
        likelihood = stats.multivariate_normal.pdf(y, cov=np.diag(s**2 + tau**2) + mu_sd**2)
        return likelihood * stats.halfnorm.pdf(tau, scale=sites["tau"]["fn"].scale)

    assert np.log(integrate.quad(given, 0, 40, epsabs=0)[0]) == pytest.approx(log_evidence)


def test_the_torus_matches_a_grid(monkeypatch):
    log_density, log_evidence = build("many_modes_in_a_hurry", monkeypatch)
    axis, step = np.linspace(0, 2 * np.pi, 23, endpoint=False, retstep=True)
    values = [log_density(x) for x in itertools.product(axis, repeat=3)]
    assert special.logsumexp(values) + 3 * np.log(step) == pytest.approx(log_evidence)


@pytest.mark.parametrize(
    ("name", "log_evidence", "digits"),
    [("short_period", -206.38, 2), ("centred_hierarchy", -9.0424, 4), ("eggbox", 232.633, 3)],
)
def test_values_that_were_worked_out_separately(name, log_evidence, digits):
    assert round(HARD_INPUTS[name]().log_evidence, digits) == log_evidence


def test_the_chance_of_twenty_regions_is_nearly_their_sum():
    assert HARD_INPUTS["twenty_regions"]().headline[1] == pytest.approx(9.82e-7, rel=1e-3)


@pytest.mark.parametrize("planets", kepler.LOG_EVIDENCE)
def test_the_stored_evidence_of_the_orbits_is_that_of_their_data(planets):
    log_evidence, stderr = kepler.reference(kepler.Survey.simulate(planets), batches=2)
    assert abs(log_evidence - kepler.LOG_EVIDENCE[planets]) < 4 * stderr < 0.05


def test_keplers_equation_is_solved_at_the_highest_eccentricity():
    e, times = 0.9, np.linspace(0.001, 0.999, 41)
    anomalies = np.array(
        [optimize.brentq(lambda a, t=t: a - e * np.sin(a) - 2 * np.pi * t, 0, 7) for t in times]
    )
    expected = (np.cos(anomalies) - e) / (1 - e * np.cos(anomalies)) + e
    np.testing.assert_allclose(kepler.velocity(times, 1.0, 1.0, e, 0.0, 0.0), expected, atol=1e-6)
