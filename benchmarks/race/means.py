"""Posterior means to 1e-3 and 1e-4 sd, beside NUTS and Laplace importance sampling.

Errors are in units of each posterior sd, against the stored runs of `benchmarks.reference_sampler`.
Those are good to 3e-4 at worst; to judge finer errors, give several --seeds and read the scatter.
"""

import numpy as np

from benchmarks.harness import Study, rms
from benchmarks.problems import references
from benchmarks.race import timing
from benchmarks.race.process import Contestant, add_options

NAMES = tuple(references.all_sampled())
OURS = {1e-3: "flowqmc_1e-3", 1e-4: "flowqmc_1e-4"}
PEERS = {"NUTS": Contestant("nuts.means", 1e-4), "Laplace": Contestant("laplace.means", 1e-4)}
CONTESTANTS = {column: Contestant("ours.means", tol) for tol, column in OURS.items()} | PEERS
COLOURS = {"flowqmc": "tab:blue", "NUTS": "tab:orange", "Laplace": "tab:green"}


def measure(name, column, seed, options):
    run, reference = CONTESTANTS[column].run(name, seed, options), references.sampled(name)
    for mark in run["marks"]:
        errors = np.subtract(mark.pop("estimate"), reference["mean"]) / reference["sd"]
        mark["errors"] = errors.round(8).tolist()
    return run


def draw(records):
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = [name for name in NAMES if any(records.of(name, column) for column in CONTESTANTS)]
    rows, columns = -(-len(names) // 3), min(len(names), 3)
    figure = Figure(figsize=(10, 1.4 + 2 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, name in zip(grid, names, strict=False):
        _draw_panel(axes, records, name)
    for axes in grid[len(names) :]:
        axes.remove()
    keys = [Line2D([], [], marker="o", color=c, label=label) for label, c in COLOURS.items()]
    keys.append(Line2D([], [], linestyle=":", color="0.3", label="extrapolated"))
    keys.append(Line2D([], [], color="0.8", label="the reference's own error"))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel("seconds from starting Python")
    figure.supylabel("RMS error of the means, in posterior sd")
    return figure


def _draw_panel(axes, records, name):
    def first_marks(column):
        return next((run["marks"] for run in records.of(name, column)), [])

    ours = [mark for column in OURS.values() for mark in first_marks(column)]
    for label, marks in ({"flowqmc": ours} | {p: first_marks(p) for p in PEERS}).items():
        if not marks:
            continue
        seconds, errors = np.transpose([(m["seconds"], rms(m["errors"])) for m in marks])
        axes.loglog(seconds, errors, "o-", markersize=4, color=COLOURS[label])
        if label in PEERS and marks[-1]["claimed"] > min(OURS):
            tols = np.geomspace(marks[-1]["claimed"], min(OURS), 30)
            later = [timing.finish(marks, tol).seconds for tol in tols]
            axes.loglog(later, errors[-1] * tols / tols[0], ":", color=COLOURS[label])
    reference = references.sampled(name)
    resolution = rms(np.divide(reference["mean_stderr"], reference["sd"]))
    axes.axhline(resolution, color="0.8", zorder=0)
    axes.set_title(name, fontsize="medium")


STUDY = Study(
    name="race_means",
    description=f"{__doc__}{timing.LEGEND}",
    problems=NAMES,
    columns=tuple(CONTESTANTS),
    with_data=NAMES,
    add_options=add_options,
    measure=measure,
    tabulate=lambda records: timing.compare(records, NAMES, OURS, PEERS),
    draw=draw,
)
