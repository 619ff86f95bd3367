"""flowqmc beside sbi's FMPE, both at their defaults, on the same 10⁴ simulations.

    python -m benchmarks.sbi.race --data FOLDER --sbi-python PYTHON

PYTHON is an interpreter that has sbi. Times are wall-clock, so keep the machine idle. Imports are
not timed, and compilation is. Each library is called once for each of the five observations.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Study, median
from benchmarks.sbi.c2st import add_observations_option, c2st
from benchmarks.sbi.tasks import load_task

TASKS = ("two_moons", "gaussian_mixture", "slcp")
LIBRARIES = ("flowqmc", "sbi")
ENTRANT = Path(__file__).with_name("race_entrant.py").resolve()


def add_options(parser):
    add_observations_option(parser, default=2)
    parser.add_argument("--sbi-python", type=Path, default=Path(sys.executable))
    parser.add_argument("--budget", type=int, default=10_000)


def measure(name, library, seed, options):
    task = load_task(options.data, name)
    theta, x = task.simulate(options.budget)
    python = options.sbi_python.absolute() if library == "sbi" else sys.executable
    with tempfile.TemporaryDirectory() as folder:  # sbi writes its logs where it runs
        source, destination = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(
            source,
            theta=theta,
            x=x,
            bounds=task.prior.bounds,
            observations=task.observations,
            references=task.references,
            seed=seed,
        )
        subprocess.run([python, ENTRANT, library, source, destination], cwd=folder, check=True)
        entry = dict(np.load(destination))
    scores = list(map(c2st, task.references[: options.observations], entry.pop("draws")))
    versions = {library: str(entry.pop("version"))}
    seconds = {job: times.round(4).tolist() for job, times in entry.items()}
    return {"c2st": scores, **seconds, "versions": versions}


def seconds(runs):
    sample, log_prob = median(runs, "sample"), median(runs, "log_prob")
    return {
        "Training, s": median(runs, "train"),
        "10,000 draws, s": np.median(sample[1:]),
        "First draws, s": sample[0],
        "1,000 log densities, s": np.median(log_prob[1:]),
        "First log densities, s": log_prob[0],
    }


def tabulate(records):
    for name in TASKS:
        entries = [records.of(name, library) for library in LIBRARIES]
        if all(entries):
            scores = " / ".join(f"{median(runs, 'c2st').mean():.3f}" for runs in entries)
            ours, theirs = map(seconds, entries)
            yield {"flowqmc / sbi": name, "C2ST": scores} | {
                job: f"{ours[job]:.3g} / {theirs[job]:.3g} ({theirs[job] / ours[job]:.1f}×)"
                for job in ours
            }


STUDY = Study(
    name="sbi_race",
    description=__doc__,
    problems=TASKS,
    columns=LIBRARIES,
    measure=measure,
    tabulate=tabulate,
    with_data=TASKS,
    add_options=add_options,
)

if __name__ == "__main__":
    STUDY.main()
