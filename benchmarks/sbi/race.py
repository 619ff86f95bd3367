"""flowqmc beside sbi's FMPE, both at their defaults, on the same 10⁴ simulations.

    python -m benchmarks.sbi.race --data FOLDER --sbi-python PYTHON

PYTHON is an interpreter that has sbi. Times are wall-clock, so keep the machine idle until the
scoring starts. Imports are not timed. Training includes compilation.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.sbi import store
from benchmarks.sbi.c2st import c2st
from benchmarks.sbi.tasks import load_task

TASKS = ("two_moons", "gaussian_mixture", "slcp")
ENTRANT = Path(__file__).with_name("race_entrant.py").resolve()


def enter(task, options, library, python):
    theta, x = task.simulate(options.budget, store.SIMULATION_SEED)
    some = slice(options.observations)
    with tempfile.TemporaryDirectory() as folder:  # sbi writes its logs where it runs
        source, destination = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(
            source,
            theta=theta,
            x=x,
            bounds=task.prior.bounds,
            observations=task.observations[some],
            references=task.references[some],
        )
        subprocess.run([python, ENTRANT, library, source, destination], cwd=folder, check=True)
        return dict(np.load(destination))


def table(results):
    rows = []
    for name in (name for name in TASKS if f"{name}/sbi" in results):
        ours, theirs = results[f"{name}/flowqmc"], results[f"{name}/sbi"]
        row = [name, f"{np.mean(ours['c2st']):.3f} / {np.mean(theirs['c2st']):.3f}"]
        for job in "train", "sample", "log_prob":
            # The last call, since the first one compiles. The results file has them all.
            a, b = np.ravel(ours[job])[-1], np.ravel(theirs[job])[-1]
            row.append(f"{a:.3g} / {b:.3g} (**{b / a:.1f}×**)")
        rows.append(row)
    header = ["flowqmc / sbi", "C2ST", "training, s", "10,000 draws, s", "1,000 log densities, s"]
    return store.markdown(header, rows)


def main():
    parser = store.parser(__doc__, "sbi_race", TASKS)
    parser.add_argument("--sbi-python", type=Path, required=True)
    parser.add_argument("--budget", type=int, default=10_000)
    parser.set_defaults(observations=2)
    options = parser.parse_args()
    pythons = {"flowqmc": sys.executable, "sbi": options.sbi_python.absolute()}
    tasks = {name: load_task(options.data, name) for name in options.tasks}
    entries = {
        (name, library): enter(task, options, library, python)
        for name, task in tasks.items()
        for library, python in pythons.items()
    }
    print("The timed part is over.", flush=True)
    for (name, library), entry in entries.items():
        scores = list(map(c2st, tasks[name].references, entry.pop("draws")))
        result = {key: store.rounded(value) for key, value in {"c2st": scores, **entry}.items()}
        store.record(options.results, f"{name}/{library}", result)
    print(table(store.read(options.results)))


if __name__ == "__main__":
    main()
