"""Reading and rewriting the text of Stan programs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import flowqmc as fq
from flowqmc.targets.adapters.stan import loading
from flowqmc.targets.adapters.stan.constants import with_constants
from flowqmc.targets.adapters.stan.priors import doubts_of_priors

FUNCTIONS = """
real shifted_lpdf(real y, real m) { return normal_lupdf(y | m + 1, 2); }
real counts_lpmf(int k, real rate) { return poisson_lupmf(k | rate); }
void prior_lp(real y) { y ~ cauchy(0, 3); }
void half_lp(vector y) { y ~ cauchy(0, 3) T[0, ]; }
real part_lpmf(array[] int k, int first, int last, real rate) { return poisson_lupmf(k | rate); }
"""
A, K = np.array([0.3, 1.1]), np.array([1, 3])
NORMAL, POISSON = stats.norm(1, 2), stats.poisson(1.1)
BOTH = NORMAL.logpdf(A).sum()

STATEMENTS = {
    "a ~ normal(1, 2);": BOTH,
    "a ~ std_normal();": stats.norm.logpdf(A).sum(),
    "target += normal_lupdf(a | 1, 2);": BOTH,
    "k ~ poisson(a[2]);": POISSON.logpmf(K).sum(),
    "k ~ poisson(1.1);": POISSON.logpmf(K).sum(),
    "k ~ binomial_logit(5, a[1]);": stats.binom.logpmf(K, 5, special.expit(0.3)).sum(),
    "a ~ multi_normal([1, 1]', [[4, 0], [0, 4]]);": BOTH,
    "a ~ uniform(-1, 3);": -2 * np.log(4),
    "a ~ normal(1, 2) T[0, ];": BOTH - 2 * NORMAL.logsf(0),
    "a ~ normal(a[1], 2) T[-1, 4];": stats.truncnorm.logpdf(A, -0.65, 1.85, 0.3, 2).sum(),
    "a[1:1] ~ std_normal() T[0, ];": stats.halfnorm.logpdf(0.3),
    "a ~ normal(1, 2) T[, ];": BOTH,
    "half_lp(a);": stats.halfcauchy.logpdf(A, 0, 3).sum(),
    "k ~ poisson(a) T[1, ];": np.log(stats.poisson.pmf(K, A) / -np.expm1(-A)).sum(),
    "a[1] ~ normal(1, 2) T[, a[2]];": NORMAL.logpdf(0.3) - NORMAL.logcdf(1.1),
    "a ~ normal(a, 2) T[0, 4];": stats.truncnorm.logpdf(A, -A / 2, (4 - A) / 2, A, 2).sum(),
    "k ~ poisson(a[2]) T[1, 5];": np.log(POISSON.pmf(K) / (POISSON.cdf(5) - POISSON.cdf(0))).sum(),
    "for (i in 1:2) a[i] ~ normal(1, 2);": BOTH,
    "for (x in {a[1], a[2]}) (x + 0) ~ normal(1, 2);": BOTH,
    "if (k[1] > 1) a ~ cauchy(0, 1) T[0, ]; else a ~ normal(1, 2);": BOTH,
    "{ real unused = 1; } {a[1], a[2]} ~ normal(1, 2);": BOTH,
    "{} -(-a) ~ normal(1, 2);": BOTH,
    "(k[1] ? a : -a) ~ normal(1, 2);": BOTH,
    '/* ~ ; */ a // ~ {\n ~ normal(1, /* ) */ 2); if (0) print("a ~ b; //");': BOTH,
    "a[1] ~ shifted(0); k[2] ~ counts(a[2]);": NORMAL.logpdf(0.3) + POISSON.logpmf(3),
    "prior_lp(a[1]);": stats.cauchy.logpdf(0.3, 0, 3),
    "target += reduce_sum(part_lupmf, k, 1, a[2]);": POISSON.logpmf(K).sum(),
}


def program(model):
    declarations = "data { array[2] int k; } parameters { vector[2] a; }"
    return f"functions {{ {FUNCTIONS} }} {declarations} model {{ {model} }}"


def log_density(target):
    return target.model.evaluate(A[None], np.empty(0)).log_density[0]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_every_constant_is_kept(statement):
    target = fq.Target.from_stan(program(statement), {"k": K})
    assert target.evidence.is_known
    assert log_density(target) == pytest.approx(STATEMENTS[statement], abs=1e-12)


@given(st.lists(st.sampled_from(sorted(STATEMENTS)), min_size=2, max_size=4))
def test_statements_add_up_in_any_order(statements):
    target = fq.Target.from_stan(program(" ".join(statements)), {"k": K})
    assert log_density(target) == pytest.approx(sum(map(STATEMENTS.get, statements)), abs=1e-11)


@pytest.mark.parametrize("bounds", ["T[0.5, ]", "T[, 1]"])
def test_the_density_is_zero_beyond_a_truncation(bounds):
    target = fq.Target.from_stan(program(f"a ~ normal(1, 2) {bounds};"), {"k": K})
    assert log_density(target) == -np.inf


def test_the_gradient_has_the_truncation_of_every_element():
    target = fq.Target.from_stan(
        program("a ~ normal(0, a[2]) T[0, ]; a ~ normal(a[1], 2) T[-1, ];"), {"k": K}
    )
    (gradient,) = target.model.differentiate(A[None], np.empty(0)).derived["gradient"]

    def exact(a):
        shifted = stats.truncnorm.logpdf(a, (-1 - a[0]) / 2, np.inf, a[0], 2)
        return np.sum(stats.halfnorm.logpdf(a, 0, a[1]) + shifted)

    np.testing.assert_allclose(gradient, optimize.approx_fprime(A, exact), atol=1e-6)


def test_a_program_with_all_its_constants_is_left_as_it_is():
    code = "parameters { real a; } model { target += normal_lpdf(a | 0, 1); } // a ~ b_lupdf"
    assert with_constants(code) == code


def test_included_files_keep_their_constants(tmp_path):
    (tmp_path / "outer.stan").write_text("#include <inner.stan>\n")
    (tmp_path / "inner.stan").write_text("a ~ normal(1, 2); // with no new line")
    (path := tmp_path / "model.stan").write_text(program('\n#include "outer.stan"\n'))
    assert log_density(fq.Target.from_stan(path, {"k": K})) == pytest.approx(BOTH)


def test_the_evidence_is_withheld_if_the_rewritten_program_is_refused(monkeypatch):
    monkeypatch.setattr(loading, "with_constants", lambda code: code.replace("~", "+"))
    target = fq.Target.from_stan("parameters { real a; } model { a ~ normal(1, 2); }")
    assert not target.evidence.is_known
    assert "could not be put back" in target.evidence.notes[0]


@pytest.mark.parametrize(
    ("parameters", "model", "doubt"),
    [
        ("real<lower=0> s;", "s ~ normal(0, 1);", "cut"),
        ("real t, s;", "t ~ normal(0, 1);", "flat"),
        ("real<lower=0, upper=100> s;", "", "flat"),
        ("array[2] vector<lower=0.>[3] s;", "for (i in 1:2) s[i] ~ cauchy(0, 1);", "cut"),
        ("real<lower=1> s;", "target += gamma_lpdf(s | 2, 1);", "cut"),
        ("ordered[2] s;", "s ~ std_normal();", "cut"),
        ("real<lower=0> s;", "s ~ normal(0, 1) T[0, ];", None),
        ("real<lower=0> s;", "target += normal_lpdf(s | 0, 1) - normal_lccdf(0 | 0, 1);", None),
        ("real<lower=0.0> s;", "s ~ exponential(1);", None),
        ("real<lower=0, upper=1> s;", "", None),
        ("real<offset=1, multiplier=2> s;", "target += std_normal_lpdf(s);", None),
    ],
)
def test_priors_that_may_not_integrate_to_1_are_pointed_out(parameters, model, doubt):
    code = f"parameters {{ {parameters} }} transformed parameters {{ real u; }} model {{ {model} }}"
    doubts = doubts_of_priors(code)
    assert len(doubts) == bool(doubt)
    assert all(doubt in sentence and "['s']" in sentence for sentence in doubts)
