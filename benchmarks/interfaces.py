"""Every interface that users call, at a usual size and at ten times that size.

    python -m benchmarks.interfaces

Each cell is a new process, at default settings. "Again" is a second call in that process. The jobs
that need a saved flow read the one that an earlier job left in --folder.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import flowqmc as fq
from benchmarks import cold
from benchmarks.harness import Study, median, timed
from benchmarks.problems import synthetic

SCALES = {"usual": 1, "tenfold": 10}
COEFFICIENTS = 8
MODEL_FILE = """
from benchmarks.problems.synthetic import regression
target = regression({}, {})
"""


def twice(function):
    return {"call": timed(function)[1], "again": timed(function)[1]}


def integrate(dialect, rows, folder):
    target = synthetic.regression(COEFFICIENTS, rows, dialect)
    return twice(partial(fq.integrate, target))


def fit_transport(rows, folder):
    return {"call": timed(fq.fit_transport, synthetic.regression(COEFFICIENTS, rows))[1]}


def fit_density(rows, folder):
    flow, seconds = timed(fq.fit_density, synthetic.spiral(rows))
    flow.save(folder / "flow.fq")
    return {"call": seconds}


def fit_posterior(rows, folder):
    return {"call": timed(fq.fit_posterior, *synthetic.decays(rows), bounds=[(0, 1)] * 3)[1]}


def sample(draws, folder):
    return twice(partial(fq.load(folder / "flow.fq").sample, draws))


def log_prob(points, folder):
    return twice(partial(fq.load(folder / "flow.fq").log_prob, synthetic.spiral(points)))


def save(numbers, folder):
    return twice(partial(fq.load(folder / "result.fq").save, folder / "saved.fq"))


def load(numbers, folder):
    return twice(partial(fq.load, folder / "result.fq"))


def store_result(numbers, folder):
    """Save a result whose weighted sample holds so many numbers."""
    target = fq.Target(lambda x: -x @ x / 2, numbers // 8192)
    fq.integrate(target, n=512).save(Path(folder, "result.fq"))
    return {}


def integrate_command(rows, folder):
    (folder / "model.py").write_text(MODEL_FILE.format(COEFFICIENTS, rows))
    return "integrate", folder / "model.py"


def fit_command(rows, folder):
    np.savetxt(folder / "rows.csv", synthetic.spiral(rows), delimiter=",")
    return "fit", folder / "rows.csv", "--output", folder / "fitted.fq", "--force"


def sample_command(draws, folder):
    return "sample", folder / "flow.fq", "-n", draws, "--output", folder / "draws.csv", "--force"


# Each has its label, the usual size, what that size counts, and its function.
CALLS = {
    "integrate_numpy": ("`integrate`, NumPy", 300, "data rows", partial(integrate, "numpy")),
    "integrate_numpyro": ("`integrate`, NumPyro", 300, "data rows", partial(integrate, "numpyro")),
    "integrate": ("`integrate`, JAX", 300, "data rows", partial(integrate, "jax")),
    "fit_transport": ("`fit_transport`", 300, "data rows", fit_transport),
    "fit_density": ("`fit_density`", 2000, "rows", fit_density),
    "fit_posterior": ("`fit_posterior`", 2000, "simulations", fit_posterior),
    "sample": ("`Flow.sample`", 10_000, "draws", sample),
    "log_prob": ("`Flow.log_prob`", 10_000, "points", log_prob),
    "save": ("`Result.save`", 81_920, "numbers", save),
    "load": ("`load`", 81_920, "numbers", load),
}
COMMANDS = {
    "integrate_command": ("`flowqmc integrate`", 300, "data rows", integrate_command),
    "fit_command": ("`flowqmc fit`", 2000, "rows", fit_command),
    "sample_command": ("`flowqmc sample`", 10_000, "draws", sample_command),
}
JOBS = CALLS | COMMANDS


def perform(name, size, folder):
    return CALLS[name][-1](size, Path(folder))


def measure(name, column, seed, options):
    (folder := options.folder.resolve() / column).mkdir(parents=True, exist_ok=True)
    _, usual, _, function = JOBS[name]
    size = usual * SCALES[column]
    if name in ("save", "load"):
        # Not here, since a new process starts with its parent's memory as its peak.
        cold.call("benchmarks.interfaces.store_result", size, str(folder))
    if name in CALLS:
        return cold.call("benchmarks.interfaces.perform", name, size, str(folder))
    return cold.run(sys.executable, "-m", "flowqmc", *map(str, function(size, folder)))[1]


def tabulate(records):
    for name, (label, usual, unit, _) in JOBS.items():
        runs = [found for column in SCALES if (found := records.of(name, column))]
        if runs:
            headings = {"seconds": "process (s)", "call": "call (s)", "again": "again (s)"}
            yield {"interface": label, "usual size": f"{usual:,} {unit}"} | {
                heading: [median(found, field) for found in runs]
                for field, heading in (headings | {"peak_mb": "peak memory (MB)"}).items()
                if field in runs[0][0]
            }


def add_options(parser):
    parser.add_argument("--folder", type=Path, default=Path("build/interfaces"))


if __name__ == "__main__":
    Study(
        name="interfaces",
        description=__doc__,
        problems=tuple(JOBS),
        columns=tuple(SCALES),
        add_options=add_options,
        measure=measure,
        tabulate=tabulate,
    ).main()
