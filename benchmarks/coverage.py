"""How often the 95% intervals hold the truth, with the stop rule on.

    python -m benchmarks.coverage --data FOLDER

Each seed is a separate fit: a default `integrate` from the density alone, whose transport then
serves further runs with new seeds. Every run counts, whether or not it was marked unreliable. The
width needed is that of the reported intervals, scaled so that exactly 95% of them cover.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks import outcome
from benchmarks.harness import Study
from benchmarks.problems import exact

LEVEL = 0.95
# The tolerances keep a run to a fraction of a second.
CASES = {
    "gamma": (exact.gamma, 1e-3),
    "banana": (partial(exact.of_problem, "banana"), 1e-3),
    "banana_step": (partial(exact.banana_beyond, 0.1), 3e-3),
    "square": (partial(exact.of_problem, "square"), 1e-3),
    "needle": (partial(exact.of_problem, "needle"), 1e-3),
    "warped": (partial(exact.of_problem, "warped"), 1e-3),
    "student": (exact.student, 3e-3),
    "funnel": (exact.funnel, 3e-3),
    "eight_schools": (exact.eight_schools, 3e-3),
    "eight_schools_tight": (exact.eight_schools, 2e-4),  # long enough for the map to be polished
    "ridge": (exact.ridge, 1e-5),  # and this, for its chart to be turned
}
LONG = ("eight_schools_tight",)  # these get a third of the runs, and a budget
LONG_BUDGET = 5_000_000
WITH_DATA = ("eight_schools", "eight_schools_tight")


def misses(case, result):
    """Each scalar output's error as a multiple of its interval's half-width; above 1 is a miss."""
    upper = result.error_interval(LEVEL)[1] | {"log Z": result.log_evidence_interval(LEVEL)[1]}
    centre = result.mean | {"log Z": result.log_evidence}
    for label, error in case.errors(result).items():
        ratios = np.abs(error) / (upper[label] - centre[label])
        for index in np.ndindex(ratios.shape):
            yield f"{label}{list(index) or ''}", round(float(ratios[index]), 3)


def measure(name, column, fit, options):
    build, tol = CASES[name]
    case = build(options.data) if name in WITH_DATA else build()
    f, transport = case.f, None  # one function object, so that it is compiled once
    ratios, runs = defaultdict(list), []
    # Problems that shared seeds would share randomizations, and so would miss together.
    first = (fit * len(CASES) + list(CASES).index(name)) * options.runs
    for seed in range(first, first + options.runs // (3 if name in LONG else 1)):
        settings = {"tol": tol, "max_evaluations": LONG_BUDGET if name in LONG else None}
        settings |= {"transport": transport, "search": 256} if transport else {}
        result, record = outcome.integrate(case.target, f, seed=seed, **settings)
        transport = transport or result.transport
        runs.append(record)
        for label, ratio in misses(case, result):
            ratios[label].append(ratio)
    return {
        "runs": len(runs),
        "unreliable": sum(not run["reliable"] for run in runs),
        "reasons": sorted({reason for run in runs for reason in run["reasons"]}),
        "first_seconds": runs[0]["seconds"],
        "later_seconds": sum(run["seconds"] for run in runs[1:]),
        "transport": runs[0]["transport"],
        "misses": dict(ratios),
    }


def summary(fits, ratios):
    runs = sum(fit["runs"] for fit in fits)
    return {
        "fits": len(fits),
        "runs": runs,
        "covered": f"{np.mean(ratios <= 1):.1%}",
        "width / width needed": 1 / max(np.quantile(ratios, LEVEL), 1e-3),
        "unreliable": f"{sum(fit['unreliable'] for fit in fits) / runs:.1%}",
    }


def tabulate(records):
    all_fits, all_ratios = [], []
    for name, (_, tol) in CASES.items():
        fits = records.of(name)
        all_fits += fits
        for label in fits[0]["misses"] if fits else ():
            ratios = np.concatenate([fit["misses"][label] for fit in fits])
            all_ratios.append(ratios)
            yield {"problem": name, "tol": tol, "output": label} | summary(fits, ratios)
    if all_fits:
        yield {"problem": "all"} | summary(all_fits, np.concatenate(all_ratios))


def add_options(parser):
    parser.add_argument("--runs", type=int, default=60, help="for each fit")


if __name__ == "__main__":
    Study(
        name="coverage",
        description=__doc__,
        problems=tuple(CASES),
        seeds=range(5),
        with_data=WITH_DATA,
        add_options=add_options,
        measure=measure,
        tabulate=tabulate,
    ).main()
