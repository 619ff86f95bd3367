"""The time to a tolerance, measured or extrapolated, and the table that compares such times."""

from typing import NamedTuple

import numpy as np

from benchmarks.harness import cell, rms

LEGEND = """
A time is that at which the contestant's own standard error met the tolerance; "~" marks one that is
extrapolated from its rate of convergence. Beside it is the actual RMS error then, or at the end of
the run if the time is extrapolated. A lead is the peer's time over ours.
"""


class Finish(NamedTuple):
    seconds: float
    extrapolated: bool
    mark: dict


def rate(marks):
    """The r in error ∝ work^-r: that of Monte Carlo, unless the last marks show a better one."""
    if "rate" in marks[-1]:
        return marks[-1]["rate"]
    work, claimed = np.log([(mark["work"], mark["claimed"]) for mark in marks[-5:]]).T
    return float(np.clip(-np.polyfit(work, claimed, 1)[0], 0.5, 1))


def finish(marks, tol):
    """When the claimed error met `tol`. It is never, for a run that gave up with one mark."""
    for mark in marks:
        if mark["claimed"] <= tol:
            return Finish(mark["seconds"], False, mark)
    first, last = marks[0], marks[-1]
    if first is last:
        return Finish(np.inf, False, last)
    pace = (last["seconds"] - first["seconds"]) / (last["work"] - first["work"])
    needed = last["work"] * (last["claimed"] / tol) ** (1 / rate(marks))
    return Finish(last["seconds"] + pace * (needed - last["work"]), True, last)


def compare(records, problems, ours, peers):
    """A row for each tolerance and problem, and the geometric mean of the leads.

    `ours` maps each tolerance to our column for it. Every mark holds its actual "errors".
    """
    for tol, our_column in ours.items():
        leads, doubted = {peer: [] for peer in peers}, False
        for problem in problems:
            row, times = {}, {}
            for name, column in ({"flowqmc": our_column} | {p: p for p in peers}).items():
                if runs := records.of(problem, column):
                    times[name], cells = _summary(name, [finish(r["marks"], tol) for r in runs])
                    row |= cells
                if "flowqmc" in times and name in times and name in peers:
                    leads[name].append(times[name] / times["flowqmc"])
                    row[f"lead over {name}"] = leads[name][-1]
            doubted |= "unreliable" in row.get("flowqmc (s)", "")
            if row:
                yield {"problem": problem, "tol": tol} | row
        with np.errstate(divide="ignore"):
            means = {f"lead over {p}": np.exp(np.log(v).mean()) for p, v in leads.items() if v}
        means = {heading: mean for heading, mean in means.items() if np.isfinite(mean)}
        if means:
            label = "geometric mean" + " (with unreliable runs)" * doubted
            yield {"problem": label, "tol": tol} | means


def _summary(name, finishes):
    seconds = float(np.median([f.seconds for f in finishes]))
    errors = np.array([f.mark["errors"] for f in finishes])
    prefix = "~" if any(f.extrapolated for f in finishes) else ""
    suffix = "" if all(f.mark.get("reliable", True) for f in finishes) else " (unreliable)"
    cells = {f"{name} (s)": prefix + cell(seconds) + suffix, f"{name} error": rms(errors)}
    if len(finishes) > 1:  # the scatter over seeds is free of the reference's own error
        cells[f"{name} scatter"] = rms(errors.std(axis=0, ddof=1))
    return seconds, cells
