"""The posterior learned from 10⁴ simulations, importance-corrected with the task's likelihood.

python -m benchmarks.sbi.corrected --data FOLDER
"""

import warnings

import numpy as np

import flowqmc as fq
from benchmarks.harness import Study
from benchmarks.sbi.c2st import add_observations_option, c2st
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
        "c2st": c2st(task.references[i], result.sample(10_000, seed=i)),
        "log_evidence": round(float(result.log_evidence), 5),
        "log_evidence_stderr": float(f"{result.log_evidence_stderr:.2g}"),
        "evaluations": evaluations,
        "reliable": bool(result.reliable),
    }


def measure(name, column, seed, options):
    task = load_task(options.data, name)
    posterior = fq.fit_posterior(*task.simulate(10_000), bounds=task.prior.bounds, seed=seed)
    return {"observations": [correct(task, posterior, i) for i in range(options.observations)]}


def tabulate(records):
    for name in TASKS:
        if runs := [run for record in records.of(name) for run in record["observations"]]:
            column = {key: np.array([run[key] for run in runs]) for key in runs[0]}
            yield {
                "Task": name,
                "Mean C2ST": f"{column['c2st'].mean():.3f}",
                "Worst": f"{column['c2st'].max():.3f}",
                "Largest standard error of log Z": column["log_evidence_stderr"].max(),
                "Median likelihood calls": np.median(column["evaluations"]),
                "Reliable": f"{column['reliable'].sum()} of {len(runs)}",
            }


STUDY = Study(
    name="sbi_corrected",
    description=__doc__,
    problems=TASKS,
    measure=measure,
    tabulate=tabulate,
    with_data=TASKS,
    add_options=add_observations_option,
)

if __name__ == "__main__":
    STUDY.main()
