"""Inputs on which a fit has missed mass, each over ten seeds.

    python -m benchmarks.hard_inputs

A run is right if it is reliable, and within four standard errors in log Z and in the input's
headline number, if it has one. It is flagged if it is marked unreliable, whatever its error.
"""

import numpy as np

from benchmarks import outcome
from benchmarks.harness import median
from benchmarks.problems.hard import HARD_INPUTS
from benchmarks.resumable import ResumableStudy

FAR_OFF = 4  # standard errors


def measure(name, column, seed, options):
    case = HARD_INPUTS[name]()
    result, record = outcome.integrate(
        case.target, case.f, seed=seed, max_evaluations=options.max_evaluations, **case.settings
    )
    error = result.log_evidence - case.log_evidence
    scores = [error / np.hypot(result.log_evidence_stderr, case.log_evidence_error)]
    if case.headline is not None:
        pick, exact = case.headline
        scores.append((pick(result.mean) - exact) / pick(result.stderr))
    return record | {"log_evidence_error": float(error), "worst_z": float(np.abs(scores).max())}


def tabulate(records):
    for name in HARD_INPUTS:
        attempts = sum(key.startswith(f"{name}/") for key in records.rows)
        if not attempts:
            continue
        runs = records.of(name)
        reliable = [run for run in runs if run["reliable"]]
        right = sum(run["worst_z"] <= FAR_OFF for run in reliable)
        row = {
            "input": name,
            "right": right,
            "flagged": len(runs) - len(reliable),
            "wrong and reliable": len(reliable) - right,
            "raised": attempts - len(runs),
        }
        if runs:
            row["worst error of log Z"] = max(abs(run["log_evidence_error"]) for run in runs)
            row["evaluations"] = int(median(runs, "evaluations"))
            row["seconds"] = float(median(runs, "seconds"))
        yield row


def add_options(parser):
    parser.add_argument("--max-evaluations", type=int, help="a budget for each run, to try it out")


if __name__ == "__main__":
    ResumableStudy(
        name="hard_inputs",
        description=__doc__,
        problems=tuple(HARD_INPUTS),
        seeds=range(10),
        add_options=add_options,
        measure=measure,
        tabulate=tabulate,
    ).main()
