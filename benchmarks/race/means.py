"""Posterior means to 1e-3 and 1e-4 sd, beside NUTS and Laplace importance sampling.

Errors are in units of each posterior sd, against the stored runs of `benchmarks.reference_sampler`.
Those are good to 3e-4 at worst; the scatter over seeds judges finer errors. NUTS needs just one.
"""

import numpy as np

from benchmarks.harness import Study, median, rms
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
    figure = Figure(figsize=(9, 1 + 1.7 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, name in zip(grid, names, strict=False):
        _draw_panel(axes, records, name)
    for axes in grid[len(names) :]:
        axes.remove()
    keys = [Line2D([], [], marker="o", color=c, label=label) for label, c in COLOURS.items()]
    keys.append(Line2D([], [], linestyle=":", color="0.3", label="extrapolated"))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel("seconds from starting Python")
    figure.supylabel("scatter of the means over seeds, in posterior sd\n(NUTS: error of one run)")
    return figure


def _draw_panel(axes, records, name):
    ours = [[run["marks"][0] for run in records.of(name, column)] for column in OURS.values()]
    stages = {"flowqmc": [marks for marks in ours if marks]}
    stages |= {peer: _shared_stages(records.of(name, peer)) for peer in PEERS}
    for label, by_stage in stages.items():
        if not by_stage:
            continue
        seconds = [median(marks, "seconds") for marks in by_stage]
        errors = [_error(marks) for marks in by_stage]
        layer = 2 if label in PEERS else 3
        axes.loglog(seconds, errors, "o-", markersize=3.5, color=COLOURS[label], zorder=layer)
        marks = [marks[0] for marks in by_stage]
        if label in PEERS and marks[-1]["claimed"] > min(OURS):
            tols = np.geomspace(marks[-1]["claimed"], min(OURS), 30)
            later = [timing.finish(marks, tol).seconds for tol in tols]
            axes.loglog(later, errors[-1] * tols / tols[0], ":", color=COLOURS[label])
    axes.set_title(name, fontsize="medium")
    axes.grid(color="0.92")


def _shared_stages(runs):
    """The marks of all the runs, for each amount of work that they all reached."""
    by_work = [{mark["work"]: mark for mark in run["marks"]} for run in runs]
    shared = [work for work in by_work[0] if all(work in run for run in by_work)] if runs else []
    return [[run[work] for run in by_work] for work in shared]


def _error(marks):
    """The scatter over seeds where there are several, as the reference has an error of its own."""
    errors = np.array([mark["errors"] for mark in marks])
    return rms(errors.std(axis=0, ddof=1) if len(marks) > 1 else errors)


STUDY = Study(
    name="race_means",
    description=f"{__doc__}{timing.LEGEND}",
    problems=NAMES,
    columns=tuple(CONTESTANTS),
    seeds=range(3),
    with_data=NAMES,
    add_options=add_options,
    measure=measure,
    tabulate=lambda records: timing.compare(records, NAMES, OURS, PEERS),
    draw=draw,
)
