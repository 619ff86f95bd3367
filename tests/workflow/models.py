"""Small targets, and comparisons, that the tests of users' workflows share."""

import numpy as np
from scipy import integrate, stats

import flowqmc as fq
from flowqmc.storage.codec import digest

NO_FLOW = fq.Method(flow=False)
MODEL = """
import numpy as np
import flowqmc as fq

print("loading")
target = fq.Target(lambda x: -0.5 * float(x @ x), names=["a", "b"])
square = lambda x: x[0] ** 2
method = fq.Method(flow=False)

if __name__ == "__main__":
    raise SystemExit("run as a script")
"""
SCHOOLS = {
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def schools_by_quadrature():
    """The log evidence and E[tau] of Rubin's eight schools, which are Gaussian given tau."""

    def density(tau):
        marginal = stats.multivariate_normal(cov=25 + np.diag(SCHOOLS["sigma"] ** 2 + tau**2))
        return marginal.pdf(SCHOOLS["y"]) * stats.halfcauchy.pdf(tau, scale=5)

    moments = integrate.quad_vec(lambda tau: density(tau) * np.array([1, tau]), 0, 2000, 0)[0]
    return np.log(moments[0]), moments[1] / moments[0]


def banana_target(on_call=None, *, traced=False, **options):
    """A curved target. Its function is a closure, so that it is sent to workers by value."""

    def log_density(x):
        if not traced:
            x = np.asarray(x)
        if on_call is not None:
            on_call(x)
        return -0.5 * x[0] ** 2 - 0.5 * (x[1] - np.float64(0.3) * abs(x[0]) ** 1.5) ** 2

    return fq.Target(log_density, dim=2, **options)


def run(target, f=None, **options):
    """A run that fits a map and then doubles its points twice."""
    return fq.integrate(target, f, **{"n": 512, "method": NO_FLOW, "search": "quick"} | options)


def assert_evidence(result, exact, tol=1e-3):
    assert result.reliable
    assert result.log_evidence_stderr <= tol
    # PyMC keeps some of its constants in float32.
    assert abs(result.log_evidence - exact) < 5 * result.log_evidence_stderr + 1e-6


def assert_identical(result, expected):
    """Every number of two results is the same, to the last bit."""
    assert result.log_evidence == expected.log_evidence
    assert result.n_evaluations == expected.n_evaluations
    assert result.diagnostics.history == expected.diagnostics.history
    assert digest(result.estimate) == digest(expected.estimate)
    np.testing.assert_array_equal(result.flat_points, expected.flat_points)
