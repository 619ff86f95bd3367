"""C2ST of `fit_posterior` at its defaults, for each task and simulation budget.

    python -m benchmarks.sbi.scores --data FOLDER

A run resumes from the results file and the cached draws; delete both to measure afresh.
"""

import time
from pathlib import Path

import numpy as np

import flowqmc as fq
from benchmarks.sbi import store
from benchmarks.sbi.c2st import c2st
from benchmarks.sbi.published import BUDGETS, FMPE, NPE
from benchmarks.sbi.tasks import NAMES, load_task


def fit(task, theta, x):
    return fq.fit_posterior(theta, x, bounds=task.prior.bounds, seed=0)


def draws_and_seconds(task, budget, path):
    """Draws for every observation, and the CPU time of the fit, stored at `path`."""
    if not path.exists():
        theta, x = task.simulate(budget, store.SIMULATION_SEED)
        start = time.process_time()
        posterior = fit(task, theta, x)
        seconds = time.process_time() - start
        draws = [posterior.given(x).sample(10_000, seed=i) for i, x in enumerate(task.observations)]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, draws=np.float32(draws), seconds=seconds)
    with np.load(path) as file:
        return file["draws"], float(file["seconds"])


def measure(options, name, budget):
    key = f"{name}/{budget}"
    scores = store.read(options.results).get(key, {}).get("c2st", [])
    if len(scores) < options.observations:
        task = load_task(options.data, name)
        draws, seconds = draws_and_seconds(task, budget, options.draws / f"{name}-{budget}.npz")
        scores += [
            c2st(task.references[i], draws[i]) for i in range(len(scores), options.observations)
        ]
        store.record(
            options.results, key, {"c2st": store.rounded(scores), "cpu_seconds": round(seconds)}
        )


def table(results):
    def ours(name, budget):
        return np.mean(results.get(f"{name}/{budget}", {}).get("c2st", np.nan))

    scores = np.array(
        [[(ours(n, b), FMPE[n][i], NPE[n][i]) for i, b in enumerate(BUDGETS)] for n in NAMES]
    )
    rows = [
        [name, *(f"**{a:.3f}** / {b:.3f} / {c:.3f}" for a, b, c in row)]
        for name, row in zip([*NAMES, "mean"], [*scores, scores.mean(axis=0)], strict=True)
    ]
    return store.markdown(["flowqmc / FMPE / NPE", "10³", "10⁴", "10⁵"], rows)


def main():
    parser = store.parser(__doc__, "sbi_scores")
    parser.add_argument("--budgets", nargs="*", type=int, default=BUDGETS)
    parser.add_argument("--draws", type=Path, default=Path("build/sbi-draws"), help="a cache")
    options = parser.parse_args()
    for budget in options.budgets:
        for name in options.tasks:
            measure(options, name, budget)
    print(table(store.read(options.results)))


if __name__ == "__main__":
    main()
