"""The stop rule, the error bars, and everything that a result offers."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import flowqmc as fq
from flowqmc.fitting.report import checked

from .checks import Counted, assert_right, assert_within, integrate_quietly, plain, standard_normal

# (log g, log g + z) for a gamma variable g and a standard normal z, times a constant.
SHAPE, LOG_EVIDENCE = 3.0, 1.5
MEAN = np.full(2, special.digamma(SHAPE))
COVARIANCE = special.polygamma(1, SHAPE) + np.diag([0.0, 1.0])
SD = np.sqrt(np.diag(COVARIANCE))


def log_density(x, xp=jnp):
    log_gamma = SHAPE * x[0] - xp.exp(x[0]) - math.lgamma(SHAPE)
    return LOG_EVIDENCE + log_gamma + standard_normal(x[1:] - x[0])


@pytest.fixture(scope="module")
def target():
    return fq.Target(log_density, names=["a", "b"])


@pytest.fixture(scope="module")
def result(target):
    return fq.integrate(target, n=4096, method=fq.Method(flow=False))


@pytest.fixture(scope="module")
def transport(result):
    return result.transport


@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-6])
def test_the_tolerance_is_met(target, transport, tol):
    result = fq.integrate(target, tol=tol, transport=transport)
    assert result.stop_reason == "tolerance"
    assert_right(result, LOG_EVIDENCE, MEAN, SD, tol)


def test_a_relative_tolerance_is_met(target, transport):
    result = fq.integrate(target, lambda x: jnp.exp(x[0]) - 2.99, rtol=1e-4, transport=transport)
    assert_within(result.mean, result.stderr, 0.01, 1.01e-6)


def test_doubling_reuses_the_points_already_done(target, transport, monkeypatch):
    audits = []  # their evaluations, which follow the goal

    def counted(problem, *args):
        run = checked(problem, *args)
        audits.append(problem.density.budget.evaluations)
        return run

    def kinked(x):
        return jnp.abs(x - 1)

    monkeypatch.setattr("flowqmc.fitting.multilevel.fit.checked", counted)
    grown = fq.integrate(target, kinked, tol=1e-5, transport=transport)
    fixed = fq.integrate(target, kinked, n=grown.diagnostics.n, transport=transport)
    assert len(grown.diagnostics.history) > 1
    assert grown.n_evaluations - audits[0] == pytest.approx(16 * grown.diagnostics.n, rel=0.01)
    np.testing.assert_allclose(grown.replicate_means, fixed.replicate_means, rtol=1e-12)


def test_n_and_replicates_fix_the_work(target, transport):
    result = fq.integrate(target, n=512, replicates=5, transport=transport)
    assert (result.stop_reason, result.diagnostics.n) == ("n", 512)
    assert result.replicate_means.shape == (5, 2)
    pooled = special.logsumexp(result.replicate_log_evidence, b=1 / 5)
    assert pooled == pytest.approx(result.log_evidence, abs=1e-12)


def test_a_seed_fixes_the_result(dialect):
    def run(seed):
        target = dialect.target(lambda x: log_density(x, dialect.xp), 2)
        return fq.integrate(target, tol=dialect.tol, seed=seed)

    first, again, other = run(1), run(1), run(2)
    np.testing.assert_array_equal(first.replicate_means, again.replicate_means)
    assert (first.log_evidence, first.n_evaluations) == (again.log_evidence, again.n_evaluations)
    assert first.log_evidence != other.log_evidence


@pytest.mark.slow
def test_intervals_cover_95_percent_of_the_time(target, unaudited):
    transport = fq.integrate(target).transport
    covered = []
    for seed in range(150):
        result = fq.integrate(target, seed=seed, transport=transport, search=256)
        lower, upper = map(np.append, result.error_interval(), result.log_evidence_interval())
        exact = np.append(MEAN, LOG_EVIDENCE)
        covered.append((lower <= exact) & (exact <= upper))
    assert np.all(np.mean(covered, axis=0) > 0.88)
    assert 0.91 < np.mean(covered) < 0.995


@pytest.mark.parametrize(
    ("points", "rates"),
    [("sobol", (-3, -0.85)), ("lattice", (-6, -0.85)), ("random", (-0.7, -0.3))],
)
@pytest.mark.slow
def test_the_rate_of_convergence(target, points, rates):
    method = fq.Method(points=points, base="logistic", widening=2.0)
    transport = fq.integrate(target, n=64, method=method).transport
    sizes, errors = [64, 256, 1024, 4096], []
    for n in sizes:
        result = fq.integrate(target, n=n, replicates=32, transport=transport)
        errors.append(np.median(np.abs(result.replicate_means - MEAN)))
    assert rates[0] < np.polyfit(np.log(sizes), np.log(errors), 1)[0] < rates[1]
    assert result.transport.point_set == points
    assert result.diagnostics.convergence_rate < rates[1] / 2


def test_the_integral_is_unbiased_even_from_one_point_per_replicate(target):
    transport = fq.integrate(target, n=64, method=fq.Method(charts=1)).transport
    result = integrate_quietly(
        target, lambda x: jnp.exp(x[0]), n=1, replicates=4096, transport=transport
    )
    exact = SHAPE * math.exp(LOG_EVIDENCE)
    assert_within(result.integral, result.integral_stderr, exact, 0.03 * exact)


def test_estimates_are_shaped_like_the_output(target, transport):
    def f(x):
        return {"z": x[0], "outer": jnp.outer(x, x)}

    result = fq.integrate(target, f, transport=transport)
    assert_right(result, mean={"z": MEAN[0], "outer": COVARIANCE + np.outer(MEAN, MEAN)}, sd=3)
    assert list(result.mean) == ["z", "outer"]
    assert isinstance(result.mean["z"], float)
    assert result.replicate_means["outer"].shape == (16, 2, 2)
    assert result.integral["outer"].shape == result.error_interval()[0]["outer"].shape == (2, 2)
    assert "outer[1, 0]" in repr(result)


def test_quantiles_and_credible_intervals(result):
    q = np.array([0.025, 0.5, 0.975])
    exact = stats.loggamma(SHAPE).ppf(q)
    assert_within(result.quantile(q)[:, 0], result.quantile_stderr(q)[:, 0], exact, 1e-2)
    np.testing.assert_allclose(result.credible_interval(0.95), result.quantile(q[[0, 2]]))


def test_the_covariance(result):
    np.testing.assert_allclose(result.covariance(), COVARIANCE, rtol=1e-3)


def test_equal_weight_draws(result):
    draws = result.sample(4000, seed=1)
    assert stats.kstest(draws[:, 0], stats.loggamma(SHAPE).cdf).pvalue > 1e-4
    assert stats.kstest(draws[:, 1] - draws[:, 0], "norm").pvalue > 1e-4
    assert abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 5 / math.sqrt(len(draws))
    np.testing.assert_array_equal(draws, result.sample(4000, seed=1))


def test_the_weighted_sample_is_capped(target, transport):
    result = fq.integrate(target, n=2**15, transport=transport)
    assert len(result.points) == len(result.log_weights) <= 2**17
    np.testing.assert_allclose(np.exp(result.log_weights) @ result.points, MEAN, atol=1e-4)


def test_a_result_prints_as_a_table(result):
    rows = [line.split() for line in repr(result).splitlines()]
    assert [row[0] for row in rows[:4]] == ["mean", "a", "b", "log"]
    assert_within(float(rows[1][1]), float(rows[1][2]), MEAN[0], 1e-4)
    assert "Reliable" in repr(result)


@pytest.mark.parametrize("other_seed", [0, 1000], ids=["shared seed", "own seeds"])
@pytest.mark.slow
def test_the_error_of_a_bayes_factor_is_its_true_scatter(other_seed, unaudited):
    method = fq.Method(points="random")
    a, b = (fq.Target(lambda x, s=s: standard_normal(x / s), 1) for s in (1.0, 1.05))
    transport = fq.integrate(a, n=64, method=method).transport
    options = {"n": 64, "transport": transport, "search": 256}
    factors = [
        fq.bayes_factor(
            fq.integrate(a, seed=seed, **options),
            fq.integrate(b, seed=seed + other_seed, **options),
        )
        for seed in range(24)
    ]
    scores = [(factor.log_value + math.log(1.05)) / factor.log_stderr for factor in factors]
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.6
    assert_within(factors[0].value, factors[0].stderr, 1 / 1.05, 0.05)


def test_a_transport_is_reused_as_it_is(transport):
    target, calls = fq.Target(density := Counted(lambda x: log_density(x, np)), 2), []
    for n in 256, 512:
        density.calls = 0
        result = fq.integrate(target, lambda x: x[0] ** 2, n=n, transport=transport)
        assert_right(result, LOG_EVIDENCE, COVARIANCE[0, 0] + MEAN[0] ** 2)
        assert result.transport.mixture is transport.mixture
        assert result.transport.strata == transport.strata
        calls.append(density.calls)
    assert calls[1] - calls[0] == pytest.approx(16 * 256, abs=200)  # the checks cost the same


def test_a_transport_serves_a_target_that_changed_a_little(dialect, transport):
    target = dialect.target(lambda x: log_density(x - 0.3, dialect.xp) + 5, 2)
    dialect.solves(target, LOG_EVIDENCE + 5, MEAN + 0.3, SD, transport=transport)


def test_a_transport_keeps_the_cut_of_an_angle():
    target = fq.Target(plain(lambda x: 30 * np.cos(x[0])), bounds=[(0, 2 * np.pi)], periodic=[0])
    transport = fq.integrate(target, tol=1e-2).transport
    result = fq.integrate(target, lambda x: jnp.sin(x[0]), n=128, transport=transport)
    assert_right(result, math.log(2 * math.pi * special.i0(30)), 0.0, 0.2, 5e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 0}, "tol must be a positive"),
        ({"rtol": math.nan}, "rtol must be a positive"),
        ({"n": 1000}, "power of two, such as 512 or 1024"),
        ({"n": 0}, "n must be"),
        ({"replicates": 1}, "replicates must be"),
        ({"seed": -1}, "seed must be"),
        ({"f": 3}, "f must be a function"),
        ({"method": "paper"}, "must be a Method"),
        ({"transport": "map"}, "Transport or a Flow"),
        ({"weights": [1.0]}, "needs samples="),
        ({"max_seconds": 0}, "max_seconds must be"),
        ({"n": 1024, "max_evaluations": 1000}, "exceed max_evaluations"),
    ],
)
def test_an_impossible_option_is_named(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fq.integrate(target, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "dim= or bounds="),
        ({"dim": 0}, "dim must be"),
        ({"dim": 2.5}, "dim must be"),
        ({"dim": 3, "bounds": [(0, 1)]}, "dim=3, but"),
        ({"bounds": (0, 1)}, "pair per coordinate"),
        ({"bounds": [(0, 1), (0,)]}, "pair per coordinate"),
        ({"bounds": [(0, 1), (2, 1)]}, r"bounds\[1\]"),
        ({"bounds": [(0, math.nan)]}, r"bounds\[0\]"),
        ({"bounds": [(-1e308, 1e308)]}, r"bounds\[0\]"),
        ({"bounds": [(1, 1)]}, "free coordinates"),
        ({"names": ["a", "a"]}, "distinct names"),
        ({"dim": 1, "periodic": [0]}, "two finite bounds"),
    ],
)
def test_an_impossible_target_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fq.Target(standard_normal, **options)


def test_a_transport_that_cannot_apply_is_named(target, transport):
    with pytest.raises(ValueError, match="transport has 2 dimensions"):
        fq.integrate(fq.Target(standard_normal, 3), transport=transport)
    with pytest.raises(ValueError, match="used as it is"):
        fq.integrate(target, transport=transport, method=fq.Method())


@pytest.mark.parametrize("method", ["quantile", "credible_interval", "error_interval"])
def test_a_probability_out_of_range_is_named(result, method):
    with pytest.raises(ValueError, match="between 0 and 1"):
        getattr(result, method)(95)
