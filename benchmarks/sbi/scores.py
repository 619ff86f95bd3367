"""C2ST of `fit_posterior` at its defaults, for each task and simulation budget.

python -m benchmarks.sbi.scores --data FOLDER
"""

import time

import numpy as np

import flowqmc as fq
from benchmarks.harness import Study
from benchmarks.sbi.c2st import add_observations_option, c2st
from benchmarks.sbi.published import BUDGETS, FMPE, NPE
from benchmarks.sbi.tasks import NAMES, load_task


def measure(name, budget, seed, options):
    task = load_task(options.data, name)
    theta, x = task.simulate(int(budget))
    start = time.process_time()
    posterior = fq.fit_posterior(theta, x, bounds=task.prior.bounds, seed=seed)
    seconds = time.process_time() - start
    scores = [
        c2st(task.references[i], posterior.given(task.observations[i]).sample(10_000, seed=i))
        for i in range(options.observations)
    ]
    return {"c2st": scores, "cpu_seconds": round(seconds)}


def tabulate(records):
    def ours(name, budget):
        return np.mean([np.mean(run["c2st"]) for run in records.of(name, budget)] or np.nan)

    scores = np.array(
        [[(ours(n, b), FMPE[n][i], NPE[n][i]) for i, b in enumerate(BUDGETS)] for n in NAMES]
    )
    for name, row in zip([*NAMES, "mean"], [*scores, scores.mean(axis=0)], strict=True):
        cells = (f"**{a:.3f}** / {b:.3f} / {c:.3f}" for a, b, c in row)
        yield {"flowqmc / FMPE / NPE": name} | dict(zip(("10³", "10⁴", "10⁵"), cells, strict=True))


STUDY = Study(
    name="sbi_scores",
    description=__doc__,
    problems=NAMES,
    columns=tuple(map(str, BUDGETS)),
    measure=measure,
    tabulate=tabulate,
    with_data=NAMES,
    add_options=add_observations_option,
)

if __name__ == "__main__":
    STUDY.main()
