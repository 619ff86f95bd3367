"""Likelihood calls that nautilus and pocoMC need for log Z to a reported error of 1e-2.

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/requirements.txt
    PEERS/bin/python -m benchmarks.peers.evidence --data FOLDER

Both run at their defaults, on one thread, until their own error estimate meets the tolerance.
"""

import argparse
import importlib
import itertools
import json
import platform
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.problems import numpy_likelihoods

TOLERANCE = 1e-2
MAX_CALLS = 500_000
PACKAGES = ("nautilus-sampler", "pocomc", "torch", "scikit-learn", "numpy", "scipy")
RESULTS = Path(__file__).parents[1] / "results" / "evidence_peers.json"


def run_nautilus(problem, seed, pool=None):
    """Yield log Z, its error, and the effective sample size, as that size doubles.

    The error is 1/√n_eff, and the estimate is unbiased only with the exploration phase discarded.
    """
    import nautilus

    prior = nautilus.Prior()
    for name, distribution in problem.priors.items():
        prior.add_parameter(name, distribution)
    likelihood = problem.log_likelihood
    sampler = nautilus.Sampler(prior, likelihood, vectorized=True, pool=pool, seed=seed)
    for doublings in itertools.count(-1):
        n_eff = 2.0**doublings / TOLERANCE**2
        sampler.run(n_eff=n_eff, n_like_max=MAX_CALLS, discard_exploration=True)
        yield sampler.log_z, sampler.n_eff**-0.5, sampler.n_eff


def run_pocomc(problem, seed):
    """Yield log Z, its error, and the number of batches of importance sampling behind them.

    Running a finished sampler again repeats only that last step. Pooling such batches amounts to
    a larger `n_evidence`, without having to guess how large.
    """
    import pocomc

    prior = pocomc.Prior(list(problem.priors.values()))
    likelihood = problem.log_likelihood_of_rows
    sampler = pocomc.Sampler(prior, likelihood, vectorize=True, random_state=seed)
    batches = []
    while True:
        sampler.run(progress=False)
        batches.append(sampler.evidence())
        log_zs, errors = np.transpose(batches)
        log_total = np.logaddexp.reduce(log_zs)
        error = np.linalg.norm(np.exp(log_zs - log_total) * errors)
        yield log_total - np.log(len(batches)), error, len(batches)


def measure(run, problem, seed):
    started = time.process_time()
    with threadpool_limits(1):
        log_evidence, error, _ = next(
            stage
            for stage in run(problem, seed)
            if stage[1] <= TOLERANCE or problem.calls >= MAX_CALLS
        )
    return {
        "log_evidence": float(log_evidence),
        "reported_error": float(error),
        "exact_log_evidence": problem.log_evidence,
        "calls": problem.calls,
        "cpu_seconds": round(time.process_time() - started, 1),
    }


def main():
    parser = argparse.ArgumentParser(description="Run nautilus and pocoMC for the evidence.")
    parser.add_argument("--data", type=Path, required=True, help="folder of posteriordb files")
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    for peer in "nautilus", "pocomc":  # a thread limit reaches only the libraries already loaded
        importlib.import_module(peer)
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    report = {"tolerance": TOLERANCE, "seed": args.seed, "versions": versions, "problems": {}}
    for name in numpy_likelihoods.NAMES:
        for peer, run in {"nautilus": run_nautilus, "pocomc": run_pocomc}.items():
            row = measure(run, numpy_likelihoods.load(name, args.data), args.seed)
            print(name, peer, row, flush=True)
            report["problems"].setdefault(name, {})[peer] = row
            args.output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
