"""Time and peak memory against the dimension, the points, the outputs and the training rows.

    python -m benchmarks.scaling

Each point is a new process. The target is a logistic regression, and settings are the defaults
unless a job's own description says otherwise.
"""

import flowqmc as fq
from benchmarks import cold, outcome
from benchmarks.harness import Study, median
from benchmarks.problems import synthetic


def dimension(dim):
    """To 1e-2 sd, with ten rows of data for each coefficient and at least 200."""
    return outcome.integrate(synthetic.regression(dim, max(10 * dim, 200)), tol=1e-2)[1]


def points(count):
    """In 8-D, with no flow and a tolerance that leaves the count to end the run."""
    target, method = synthetic.regression(8, 200), fq.Method(flow=False)
    settings = {"tol": outcome.UNREACHABLE, "max_evaluations": count, "method": method}
    return outcome.integrate(target, **settings)[1]


def outputs(count):
    """Predicted probabilities, to 1e-3 sd in 8-D."""
    import jax

    design, _ = synthetic.trials(8, count)
    return outcome.integrate(synthetic.regression(8, 200), lambda x: jax.nn.sigmoid(design @ x))[1]


def rows(count):
    """In 4-D."""
    fq.fit_density(synthetic.spiral(count))
    return {}


AXES = {
    dimension: ("integrate: dimension", (2, 5, 10, 20, 50, 100, 200)),
    points: ("integrate: evaluations", (10**4, 10**5, 10**6, 10**7)),
    outputs: ("integrate: outputs", (1, 100, 1000, 10_000, 30_000)),
    rows: ("fit_density: rows", (1000, 10_000, 100_000)),
}
JOBS = {f"{job.__name__}_{size}": (job, size) for job, (_, sizes) in AXES.items() for size in sizes}


def measure(name, column, seed, options):
    job, size = JOBS[name]
    return cold.call(f"benchmarks.scaling.{job.__name__}", size)


def tabulate(records):
    for name, (job, size) in JOBS.items():
        if runs := records.of(name):
            yield {
                "axis": AXES[job][0],
                "size": size,
                "process (s)": median(runs, "seconds"),
                "peak memory (MB)": median(runs, "peak_mb"),
                "evaluations": runs[0].get("evaluations"),
                "reliable": runs[0].get("reliable"),
            }


def draw(records):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    grid = figure.subplots(2, len(AXES), sharex="col", sharey="row")
    table = list(tabulate(records))
    for column, (label, _) in zip(grid.T, AXES.values(), strict=True):
        own = [row for row in table if row["axis"] == label]
        for axes, heading in zip(column, ("process (s)", "peak memory (MB)"), strict=True):
            axes.plot([row["size"] for row in own], [row[heading] for row in own], "o-")
            axes.set(xscale="log", ylabel=heading)
            axes.grid(color="0.92")
        column[0].set_yscale("log")
        column[1].set_xlabel(label)
    grid[1, 0].set_ylim(0, 1.1 * max(row["peak memory (MB)"] for row in table))
    for axes in grid.ravel():
        axes.label_outer()
    return figure


if __name__ == "__main__":
    Study(
        name="scaling",
        description=__doc__,
        problems=tuple(JOBS),
        measure=measure,
        tabulate=tabulate,
        draw=draw,
    ).main()
