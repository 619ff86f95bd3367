"""The posterior learned from 10⁴ simulations, importance-corrected with the task's likelihood.

python -m benchmarks.sbi.corrected --data FOLDER
"""

import warnings

import numpy as np

import flowqmc as fq
from benchmarks.sbi import store
from benchmarks.sbi.c2st import c2st
from benchmarks.sbi.scores import fit
from benchmarks.sbi.tasks import load_task

TASKS = ("two_moons", "gaussian_mixture", "slcp", "bernoulli_glm", "sir")
POINTS = 2**13  # in each of 16 replicates


def correct(task, posterior, i):
    observation = task.observations[i]

    def log_density(theta):
        theta = np.asarray(theta)
        return task.prior.log_prob(theta) + task.log_likelihood(theta, observation)

    target = fq.Target(log_density, bounds=task.prior.bounds, vectorized=True)
    flow, evaluations = posterior.given(observation), 0
    # Charts alone take a second or two. Only if that fails its checks is a flow tuned on top.
    for method in fq.Method(flow=False), fq.Method():
        with warnings.catch_warnings(action="ignore", category=fq.UnreliableResultWarning):
            result = fq.integrate(target, transport=flow, n=POINTS, method=method, seed=i)
        evaluations += int(result.n_evaluations)
        if result.reliable:
            break
    return {
        "c2st": round(c2st(task.references[i], result.sample(10_000, seed=i)), 4),
        "log_evidence": round(float(result.log_evidence), 5),
        "log_evidence_stderr": float(f"{result.log_evidence_stderr:.2g}"),
        "evaluations": evaluations,
        "reliable": bool(result.reliable),
    }


def table(results):
    rows = []
    for name in TASKS:
        if runs := [run for key, run in results.items() if key.startswith(f"{name}/")]:
            column = {key: np.array([run[key] for run in runs]) for key in runs[0]}
            rows.append(
                [
                    name,
                    f"{column['c2st'].mean():.3f}",
                    f"{column['c2st'].max():.3f}",
                    f"{column['log_evidence_stderr'].max():.6f}",
                    f"{np.median(column['evaluations']):,.0f}",
                    f"{column['reliable'].sum()} of {len(runs)}",
                ]
            )
    header = [
        "task",
        "mean C2ST",
        "worst",
        "largest error of log Z",
        "likelihood calls",
        "reliable",
    ]
    return store.markdown(header, rows)


def main():
    options = store.parser(__doc__, "sbi_corrected", TASKS).parse_args()
    for name in options.tasks:
        done = store.read(options.results)
        if wanted := [i for i in range(options.observations) if f"{name}/{i + 1}" not in done]:
            task = load_task(options.data, name)
            posterior = fit(task, *task.simulate(10_000, store.SIMULATION_SEED))
            for i in wanted:
                store.record(options.results, f"{name}/{i + 1}", correct(task, posterior, i))
    print(table(store.read(options.results)))


if __name__ == "__main__":
    main()
