"""A posterior with a closed form, learned from untidy simulations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import flowqmc as fq

NOISE = 0.15
PRIOR = {"a": stats.uniform(-1, 2), "b": stats.norm(0, 1)}
OBSERVED = np.array([0.9, -0.4, 3.0])


def simulator(p, rng):
    signal = np.column_stack([p["a"], p["b"]])
    return np.column_stack([rng.normal(signal, NOISE), np.full(len(signal), 3.0)])


def exact_marginals(x):
    a = stats.truncnorm((-1 - x[0]) / NOISE, (1 - x[0]) / NOISE, x[0], NOISE)
    return a, stats.norm(x[1] / (1 + NOISE**2), NOISE / np.hypot(1, NOISE))


@pytest.fixture(scope="module")
def posterior():
    theta, x = fq.simulate(PRIOR, simulator, 6000, vectorized=True)
    x[:25, 0], x[25:30, 1] = np.nan, np.inf
    x[30:36, :2] = 1e30
    method = fq.DensityMethod(width=32, blocks=2, steps=3000)
    with pytest.warns(UserWarning, match="dropped 30 of 6000"):
        return fq.fit_posterior(theta, x, prior=PRIOR, method=method)


@pytest.fixture(scope="module")
def fresh():
    return fq.simulate(PRIOR, simulator, 200, seed=1, vectorized=True)


@pytest.mark.parametrize("x", [OBSERVED, [0.0, 1.0, 3.0], [-1.05, 0.0, 3.0]])
def test_failed_runs_outliers_and_a_constant_column_do_no_harm(posterior, x):
    theta, log_q = posterior.given(x).sample(2048, with_log_prob=True)
    log_p = sum(law.logpdf(column) for law, column in zip(exact_marginals(x), theta.T, strict=True))
    assert np.mean(log_q - log_p) < 0.05
    assert posterior.dropped == 30


@pytest.mark.parametrize("x", [[40, 0, 3], [0, -1e300, 3], [2.2, 0, 3]])
def test_a_far_observation_gets_a_warning_and_draws_inside_the_prior(posterior, x):
    with pytest.warns(fq.UnusualObservationWarning, match="unlike the simulations"):
        theta = posterior.given(x).sample(500)
    assert np.isfinite(theta).all()
    assert (np.abs(theta[:, 0]) < 1).all()


def test_ordinary_observations_seldom_get_a_warning(posterior, fresh, recwarn):
    for x in fresh[1]:
        posterior.given(x)
    assert len(recwarn) <= stats.binom.ppf(0.999, 200, 0.005)


@pytest.mark.parametrize(("x", "cause"), [([0, np.nan, 3], "NaN"), ([0, 0], r"shape \(3,\)")])
def test_a_bad_observation_is_refused(posterior, x, cause):
    with pytest.raises(ValueError, match=cause):
        posterior.given(x)


def test_the_likelihood_corrects_the_posterior_and_gives_the_evidence(posterior):
    def log_likelihood(p):
        squares = (p["a"] - OBSERVED[0]) ** 2 + (p["b"] - OBSERVED[1]) ** 2
        return -squares / (2 * NOISE**2) - np.log(2 * np.pi * NOISE**2)

    target = fq.Target.from_prior(PRIOR, log_likelihood)
    result = fq.integrate(target, transport=posterior.given(OBSERVED))
    inside = np.diff(stats.norm.cdf([-1, 1], OBSERVED[0], NOISE))[0]
    exact = np.log(inside / 2) + stats.norm.logpdf(OBSERVED[1], 0, np.hypot(1, NOISE))
    assert result.reliable
    assert result.log_evidence_stderr <= 1e-3
    assert result.log_evidence == pytest.approx(exact, abs=5 * result.log_evidence_stderr)
    mean = exact_marginals(OBSERVED)[0].mean()
    assert result.mean["a"] == pytest.approx(mean, abs=5 * result.stderr["a"])


def test_a_good_posterior_passes_calibration_and_is_plotted(posterior, fresh, tmp_path):
    check = fq.check_calibration(posterior, *fresh, draws=15, names=["$\\oops$", "_b"])
    assert check.passed
    assert check.coverage(0.9) == pytest.approx(0.9, abs=4 * np.sqrt(0.09 / 200))
    assert "passed" in repr(check)
    legend = check.plot(tmp_path / "check.png").axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["$\\oops$", "_b"]
    assert (tmp_path / "check.png").stat().st_size


def test_an_overconfident_posterior_fails_calibration(posterior, fresh):
    narrow = replace(posterior, template=replace(posterior.template, noise_scale=0.6))
    check = fq.check_calibration(narrow, *fresh, draws=15)
    assert not check.passed
    assert check.coverage(0.9) < 0.75


def test_priors_that_no_box_describes_are_refused():
    with pytest.raises(ValueError, match="not a box"):
        fq.fit_posterior([], [], prior={"shares": stats.dirichlet([1, 1, 1])})
    with pytest.raises(ValueError, match="not both"):
        fq.fit_posterior([], [], prior=PRIOR, bounds=[(0, 1)])
