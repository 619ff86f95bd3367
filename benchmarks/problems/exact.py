"""Expectations with exact answers, from closed forms or one-dimensional quadrature."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize, special, stats

import flowqmc as fq
from benchmarks.problems import numpy_likelihoods, posteriordb
from benchmarks.problems.files import read_data
from benchmarks.problems.integrals import AsianOption
from flowqmc.problems import get_problem


@dataclass(frozen=True)
class Case:
    """A target, and for each output its label, its function of one point and its expectation."""

    target: fq.Target
    outputs: dict[str, tuple[Callable, float | np.ndarray]]
    log_evidence: float = 0.0

    def f(self, point):
        return {label: function(point) for label, (function, _) in self.outputs.items()}

    def errors(self, result):
        """Each estimate minus the truth, by label, with that of "log Z" last."""
        errors = {label: result.mean[label] - exact for label, (_, exact) in self.outputs.items()}
        return errors | {"log Z": result.log_evidence - self.log_evidence}


def of_problem(name, outputs=None):
    """One of `flowqmc.problems`, judged by its mean unless there are other `outputs`."""
    problem = get_problem(name)
    target = fq.Target(problem.log_density, dim=problem.dim)
    return Case(target, outputs or {"x": (lambda x: x, problem.mean)}, problem.log_evidence)


def funnel():
    return of_problem("funnel", {"v": (lambda x: x[0], 0.0), "v²": (lambda x: x[0] ** 2, 9.0)})


def student():
    """Its variance barely exists, so it is judged by a bounded function of each coordinate."""

    def bump(x):
        return 1 / (1 + (x - 1) ** 2)

    exact = _quadrature(lambda x: bump(x) * stats.t.pdf(x, 3))
    return of_problem("student", {"bump(x)": (bump, exact)})


def banana_beyond(probability):
    """The banana, with the indicator of x₂ above the level that it passes with this probability."""

    def beyond(level):
        def given(x1):
            return stats.norm.pdf(x1) * special.ndtr(np.sqrt(2) * (0.3 * x1**2 - 1 - level))

        return _quadrature(given, -12, 12)

    level = optimize.brentq(lambda t: beyond(t) - probability, -10, 20)
    return of_problem("banana", {f"x[1] > {level:.2f}": (lambda x: x[1] > level, beyond(level))})


def gamma(shape=3.0, level=4.0):
    """A skewed density on a half-line. In one dimension a step is at its most treacherous."""
    target = fq.Target(lambda x: (shape - 1) * jnp.log(x[0]) - x[0], bounds=[(0, np.inf)])
    outputs = {
        "x": (lambda x: x[0], shape),
        f"x > {level:g}": (lambda x: x[0] > level, special.gammaincc(shape, level)),
    }
    return Case(target, outputs, special.gammaln(shape))


def asian_option(principal=False):
    option = AsianOption(principal=principal)
    target = fq.Target(lambda z: -0.5 * jnp.sum(z**2), dim=option.dates)
    outputs = {"price": (lambda z: option.payoff(z, jnp), option.price)}
    return Case(target, outputs, option.dates / 2 * np.log(2 * np.pi))


def ridge(dim=12):
    """A function with a kink, of one combination of standard normals."""
    target = fq.Target(lambda z: -0.5 * jnp.sum(z**2), dim=dim)
    exact = _quadrature(lambda t: t * (stats.norm.pdf(1 + t) + stats.norm.pdf(1 - t)), 0)
    outputs = {"abs(s - 1)": (lambda z: jnp.abs(z.sum() / np.sqrt(dim) - 1), exact)}
    return Case(target, outputs, dim / 2 * np.log(2 * np.pi))


def eight_schools(folder):
    data = read_data("eight_schools", folder)
    evidence = numpy_likelihoods.eight_schools_moment(data, 0)
    outputs = {
        "tau": (lambda p: p["tau"], numpy_likelihoods.eight_schools_moment(data, 1) / evidence)
    }
    return Case(posteriordb.load("eight_schools", folder).target(), outputs, np.log(evidence))


def _quadrature(function, lower=-np.inf, upper=np.inf):
    return integrate.quad(function, lower, upper, epsabs=0, epsrel=1e-11, limit=200)[0]
