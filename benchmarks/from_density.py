"""Problems with exact answers, from the density alone and at default settings.

    python -m benchmarks.from_density

A z-score is the distance from the truth in reported standard errors. The last two problems may take
ten minutes each; the third of that kind, motorcycle_gp, is in `benchmarks.posteriors`.
"""

from functools import partial

import numpy as np

from benchmarks import outcome
from benchmarks.harness import Study, cell
from benchmarks.problems import exact

USUAL, STRETCH = {"tol": 1e-3}, {"tol": 1e-2, "max_seconds": 600}
BY_THEIR_MEANS = ("banana", "square", "mixture2", "needle", "mixture30", "warped", "bananas10")
BY_THEIR_MEANS += ("turned30", "shells2")
CASES = {name: (partial(exact.of_problem, name), USUAL) for name in BY_THEIR_MEANS} | {
    "funnel": (exact.funnel, USUAL),
    "student": (exact.student, USUAL),
    "banana_tail": (partial(exact.banana_beyond, 1e-5), {"rtol": 1e-2}),
    "asian_option": (exact.asian_option, {"rtol": 1e-4}),
    "rosenbrock": (partial(exact.of_problem, "rosenbrock"), STRETCH),
    "shells10": (partial(exact.of_problem, "shells10"), STRETCH),
}


def measure(name, column, seed, options):
    build, settings = CASES[name]
    case = build()
    result, record = outcome.integrate(case.target, case.f, seed=seed, **settings)
    errors = case.errors(result)
    estimate = result.estimate
    unit = np.abs(estimate.mean) if "rtol" in settings else estimate.spread
    return record | {
        "dim": case.target.dim,
        "worst_stderr": np.max(estimate.stderr / unit),
        "worst_z": max(np.abs(errors[k] / result.stderr[k]).max() for k in case.outputs),
        "evidence_error": abs(errors["log Z"]),
        "z_evidence": abs(errors["log Z"]) / result.log_evidence_stderr,
    }


def tabulate(records):
    for name, (_, settings) in CASES.items():
        kind = "rtol" if "rtol" in settings else "tol"
        for run in records.of(name):
            yield {
                "problem": name,
                "dim": run["dim"],
                "asked": f"{kind} {cell(settings[kind])}",
                "reached": run["worst_stderr"],
                "worst z": run["worst_z"],
                "error of log Z": run["evidence_error"],
                "z of log Z": run["z_evidence"],
            } | outcome.cells(run)


if __name__ == "__main__":
    Study(
        name="from_density",
        description=__doc__,
        problems=tuple(CASES),
        measure=measure,
        tabulate=tabulate,
    ).main()
