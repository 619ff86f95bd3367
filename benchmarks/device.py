"""Checks and times the paths that use JAX's default device, such as a GPU.

    python -m benchmarks.device
    JAX_PLATFORMS=cpu python -m benchmarks.device

A z is the distance from the exact value in standard errors, the worst over all outputs. "Again" is
a second call in the same process, which compiles nothing.
"""

from functools import partial

import jax
import numpy as np

import flowqmc as fq
from benchmarks.harness import markdown, timed
from benchmarks.problems import exact, synthetic


def known_answer(name, **settings):
    case = exact.of_problem(name)
    run = partial(fq.integrate, case.target, case.f, **settings)
    (result, first), (_, again) = timed(run), timed(run, seed=1)
    stderr = result.stderr | {"log Z": result.log_evidence_stderr}
    worst = max(np.abs(error / stderr[key]).max() for key, error in case.errors(result).items())
    return {"first (s)": first, "again (s)": again, "reliable": result.reliable, "worst z": worst}


def large_regression():
    run = partial(fq.integrate, synthetic.regression(8, 100_000), tol=1e-3)
    (result, first), (_, again) = timed(run), timed(run, seed=1)
    value = f"log Z = {result.log_evidence:.5f} ± {result.log_evidence_stderr:.0e}"
    return {"first (s)": first, "again (s)": again, "reliable": result.reliable, "value": value}


def learned_density():
    flow, seconds = timed(fq.fit_density, synthetic.spiral(2000))
    x, log_prob = flow.sample(10_000, with_log_prob=True)
    gap = np.abs(flow.log_prob(x) - log_prob).max()
    return {"first (s)": seconds, "value": f"log_prob is within {gap:.0e} of the draws' own"}


JOBS = {
    "banana": partial(known_answer, "banana"),
    "mixture30": partial(known_answer, "mixture30"),
    "regression on 100,000 rows": large_regression,
    "bananas10 with a flow": partial(
        known_answer, "bananas10", n=2**16, method=fq.Method(charts=1, flow=True, curved=False)
    ),
    "fit_density": learned_density,
}

if __name__ == "__main__":
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__, flush=True)
    print(markdown([{"job": name} | job() for name, job in JOBS.items()]))
