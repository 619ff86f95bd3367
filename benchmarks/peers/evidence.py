"""Likelihood calls that nautilus and pocoMC need for log Z to a reported error of 1e-2.

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/evidence-requirements.txt
    PEERS/bin/python -m benchmarks.peers.evidence --data FOLDER

Both run at their defaults, on one thread, until their own error estimate meets the tolerance.
"""

import argparse
import json
import platform
import time
from importlib.metadata import version
from pathlib import Path

import nautilus
import numpy as np
import pocomc
from threadpoolctl import threadpool_limits

from benchmarks.problems import numpy_likelihoods

TOLERANCE = 1e-2
MAX_CALLS = 500_000
PACKAGES = ("nautilus-sampler", "pocomc", "torch", "scikit-learn", "numpy", "scipy")
RESULTS = Path(__file__).parents[1] / "results" / "evidence_peers.json"


def run_nautilus(problem, seed):
    """Its error is 1/√n_eff, and it is unbiased only with the exploration phase discarded."""
    prior = nautilus.Prior()
    for name, distribution in problem.priors.items():
        prior.add_parameter(name, distribution)
    sampler = nautilus.Sampler(prior, problem.log_likelihood, vectorized=True, seed=seed)
    sampler.run(n_eff=TOLERANCE**-2, n_like_max=MAX_CALLS, discard_exploration=True)
    return sampler.log_z, sampler.n_eff**-0.5


def run_pocomc(problem, seed):
    """It ends by importance sampling from its flow, so more of those draws lower the error.

    Running a finished sampler again repeats only that last step. Pooling such batches amounts to
    a larger `n_evidence`, without having to guess how large.
    """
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
        if error <= TOLERANCE or problem.calls >= MAX_CALLS:
            return log_total - np.log(len(batches)), error


def measure(run, problem, seed):
    started = time.process_time()
    with threadpool_limits(1):
        log_evidence, error = run(problem, seed)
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
