"""Stan programs, from Python and from the command."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stanli
from scipy import special, stats
from typer.testing import CliRunner

import flowqmc as fq
from flowqmc.cli import app
from flowqmc.targets.adapters.stan import program

from .models import SCHOOLS, assert_evidence, assert_identical, run, schools_by_quadrature

EIGHT_SCHOOLS = """
data { vector[8] y, sigma; }
parameters { real mu; real<lower=0> tau; vector[8] z; }
transformed parameters { vector[8] theta = mu + tau * z; }
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5) T[0, ];
  z ~ std_normal();
  y ~ normal(theta, sigma);
}
generated quantities { real next = normal_rng(mu, tau); }
"""
MEAN = """
data { int<lower=0> N; vector[N] y; real ceiling; }
parameters { real mu; }
model { mu ~ normal(0, 2) T[, ceiling]; y ~ normal(mu, 1); }
"""
Y = np.array([0.4, 1.3, 2.0])
DATA = {"N": 3, "y": Y, "ceiling": np.inf}
LOG_EVIDENCE = stats.multivariate_normal.logpdf(Y, cov=4 + np.eye(3))


def test_eight_schools_has_its_exact_evidence_and_means():
    result = fq.integrate(fq.Target.from_stan(EIGHT_SCHOOLS, SCHOOLS), tol=1e-2)
    log_evidence, tau = schools_by_quadrature()
    assert_evidence(result, log_evidence, 1e-2)
    assert result.mean["tau"] == pytest.approx(tau, abs=5 * result.stderr["tau"])
    assert list(result.mean) == ["mu", "tau", "z", "theta"]
    assert not result.diagnostics.evidence_notes


@pytest.mark.parametrize(
    ("parameters", "model"),
    [
        ("simplex[3] x;", "x ~ dirichlet([2, 3, 1.5]');"),
        ("corr_matrix[3] x;", "x ~ lkj_corr(2);"),
        ("cholesky_factor_corr[3] x;", "x ~ lkj_corr_cholesky(1);"),
        ("cov_matrix[2] x;", "x ~ wishart(5, [[1, 0.3], [0.3, 2]]);"),
        ("real<lower=0, upper=3> a; real<lower=a> x;", "a ~ uniform(0, 3); x ~ pareto(a, 9);"),
    ],
    ids=["simplex", "correlation", "its factor", "covariance", "dependent bound"],
)
def test_a_prior_alone_has_unit_evidence(parameters, model):
    target = fq.Target.from_stan(f"parameters {{ {parameters} }} model {{ {model} }}")
    assert_evidence(fq.integrate(target, tol=1e-2, search="quick"), 0.0, 1e-2)


def test_results_and_draws_go_by_the_declared_shapes():
    centres = np.arange(6.0).reshape(1, 2, 3)
    code = """
    data { array[1] matrix[2, 3] centres; }
    parameters { array[1] matrix[2, 3] x; vector[0] nothing; real<lower=0> s; }
    transformed parameters { matrix[3, 2] t = x[1]'; }
    model { to_vector(x[1]) ~ normal(to_vector(centres[1]), 1); s ~ exponential(2); }
    """
    target = fq.Target.from_stan(code, {"centres": centres})
    first = fq.integrate(target, tol=1e-2, search="quick")
    draws = first.sample(500)
    for result in first, fq.integrate(target, tol=1e-2, search="quick", samples=draws):
        assert_evidence(result, 0.0, 1e-2)
        for name, exact in {"x": centres, "s": np.array(0.5), "t": centres[0].T}.items():
            assert result.mean[name].shape == exact.shape
            assert np.all(np.abs(result.mean[name] - exact) < 5 * result.stderr[name])
    u = target.variables.to_space(draws)
    point = target.model.evaluate(np.hstack(list(u.values())), np.empty(0)).point
    np.testing.assert_allclose(point["x"], draws["x"])
    with pytest.raises(ValueError, match="outside the support"):
        fq.integrate(target, samples=draws | {"s": -draws["s"]})


def test_the_density_is_zero_where_the_program_rejects():
    code = 'parameters { real x; } model { if (x < -1) reject("low"); x ~ std_normal(); }'
    assert_evidence(fq.integrate(fq.Target.from_stan(code), tol=1e-2), stats.norm.logcdf(1), 1e-2)


def test_a_program_that_rejects_every_point_gets_stans_reason():
    target = fq.Target.from_stan("parameters { real x; } model { x ~ normal(0, -1); }")
    with pytest.raises(fq.DensityError, match="Scale parameter is -1"):
        fq.integrate(target, search=256)


@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        (MEAN.replace("(mu,", "(nu,"), DATA, ValueError, r'(?s)line 4.*"nu" not in scope'),
        (MEAN[:-3], DATA, ValueError, "Syntax error"),
        (MEAN, DATA | {"N": 2.5}, ValueError, "non-int values"),
        (MEAN, DATA | {"N": 4}, ValueError, r"\by\b"),
        (MEAN, None, ValueError, r"\bN\b"),
        (MEAN, [1, 2], TypeError, "data must be a dict"),
        ("model {}", None, ValueError, "no parameters"),
        ("missing.stan", None, FileNotFoundError, "missing.stan"),
        (3, None, TypeError, "model must be a path"),
    ],
)
def test_bad_programs_and_data_are_named(model, data, error, message):
    with pytest.raises(error, match=message) as raised:
        fq.Target.from_stan(model, data)
    assert raised.value.__cause__ is None


def test_a_withheld_evidence_leaves_the_means_and_is_saved(tmp_path):
    model = stanli.bridgestan_model(stan_code=MEAN, data=DATA | {"ceiling": 99})
    fq.integrate(fq.Target.from_stan(model)).save(tmp_path / "result.fq")
    result = fq.load(tmp_path / "result.fq")
    assert result.converged
    assert result.mean["mu"] == pytest.approx(Y.sum() / 3.25, abs=5 * result.stderr["mu"])
    assert math.isnan(result.log_evidence)
    assert math.isnan(result.integral["mu"])
    assert "withheld" in repr(result).splitlines()[2]
    with pytest.raises(ValueError, match="built by stanli drops constants"):
        fq.bayes_factor(result, result)


def test_a_unit_vector_withholds_the_evidence():
    assert not fq.Target.from_stan("parameters { unit_vector[3] x; } model {}").evidence.is_known


def test_the_result_does_not_depend_on_threads_workers_or_checkpoints(monkeypatch, tmp_path):
    target = fq.Target.from_stan(MEAN, DATA)
    alone = run(target)
    assert_identical(run(target, executor=2), alone)
    with ThreadPoolExecutor(3) as threads:
        assert_identical(run(target, executor=threads), alone)
    monkeypatch.setattr(program, "_SLOWER_THAN_PYTHON", 0)
    monkeypatch.setattr(program, "_SECONDS_WORTH_SHARING", 0)
    for _ in range(2):
        resumed = run(fq.Target.from_stan(MEAN, DATA), checkpoint=tmp_path / "checkpoint")
        assert_identical(resumed, alone)
    with pytest.raises(fq.CheckpointError):
        run(fq.Target.from_stan(MEAN, DATA | {"y": -Y}), checkpoint=tmp_path / "checkpoint")


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mean.stan").write_text(MEAN.replace("\n", "\r\n"), encoding="utf-8-sig")
    (tmp_path / "data.json").write_text(json.dumps(DATA | {"y": Y.tolist()}), encoding="utf-8-sig")
    outcome = CliRunner().invoke(app, "integrate mean.stan --data data.json --json")
    record = json.loads(outcome.stdout)
    assert abs(record["log_evidence"] - LOG_EVIDENCE) < 5 * record["log_evidence_stderr"] < 5e-3

    (tmp_path / "wrong.stan").write_text("model { x ~ normal(0, 1); }")
    outcome = CliRunner().invoke(app, "integrate wrong.stan")
    assert outcome.exit_code == 1
    assert outcome.stderr.startswith("Error: Semantic error in 'wrong.stan', line 1")
    assert (
        "is not a JSON file"
        in CliRunner().invoke(app, "integrate mean.stan --data mean.stan").stderr
    )


@pytest.mark.slow
def test_a_multilevel_program_gives_the_same_on_workers():
    code = """
    data { int J; vector[J] y; }
    parameters { real<lower=0> tau; vector[J] a; }
    model { tau ~ exponential(1); a ~ normal(0, tau); y ~ normal(a, 1); }
    """
    y = np.random.default_rng(0).normal(0, 1.5, 300)
    target = fq.Target.from_stan(code, {"J": len(y), "y": y})
    here, there = (fq.integrate(target, tol=1e-2, executor=workers) for workers in (None, 2))
    tau, step = np.linspace(0, 4, 4001, retstep=True)
    log_masses = stats.norm.logpdf(y[:, None], 0, np.hypot(1, tau)).sum(axis=0) - tau
    error = here.log_evidence - special.logsumexp(log_masses) - np.log(step)
    assert abs(error) < 5 * here.log_evidence_stderr < 5e-2
    np.testing.assert_array_equal(there.mean["a"], here.mean["a"])
