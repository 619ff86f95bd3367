"""How often a result is reliable, and a reliable result right, on random targets.

    python -m benchmarks.fresh_fits
    python -m benchmarks.fresh_fits --seeds 0 1 2 --columns 1e-2 --results FILE

Every run fits its own map at default settings. Seeds below 2000 are for development, and the rest
for reporting. Stored runs are skipped, so the same command continues a study, or shares it with
another process.

"Converged" is the share of all runs that are reliable and met the tolerance; a run that raised
counts against it. The next four columns are over the reliable runs, each counting equally however
many outputs it has, with log Z as one of them. The width needed is that of the reported intervals,
scaled so that exactly 95% cover.
"""

import zlib

import numpy as np

from benchmarks import outcome
from benchmarks.generated import FAMILIES, MULTILEVEL_FAMILIES, generate
from benchmarks.harness import median
from benchmarks.resumable import ResumableStudy

COLUMNS = ("1e-2", "1e-3")
REPORTED_SEEDS = range(2000, 2036)
LEVEL = 0.95
FAR_OFF = 5  # standard errors
TRUTH_ERROR = 1e-9  # relative; it matters only where a map is exact, as for a Gaussian


def measure(family, column, seed, options):
    problem = generate(family, seed)
    result, record = outcome.integrate(
        problem.target(),
        problem.f,
        # Runs that shared a seed would share randomizations, and so would miss together.
        seed=zlib.crc32(f"{family}/{column}/{seed}".encode()) >> 1,
        max_seconds=options.max_seconds,
        **problem.settings(float(column)),
    )
    scores, misses = errors(problem, result)
    return {
        "dim": problem.dim,
        "dialect": problem.dialect,
        "f": problem.integrand.kind,
        "seconds": round(record["seconds"], 1),
        "evaluations": record["evaluations"],
        "stop_reason": record["stop_reason"],
        "reliable": bool(record["reliable"]),
        "z_log_evidence": round(float(scores[0]), 2),
        "worst_z": round(float(np.abs(scores).max()), 2),
        "transport": record["transport"],
        "misses": misses.round(3).tolist(),
    }


def errors(problem, result):
    """Each error in standard errors, and as a multiple of the interval's reach towards the truth.

    Log Z comes first. An output with no estimate or no error bar is infinitely far off.
    """
    exact = np.r_[problem.log_evidence, problem.mean]
    estimate = np.r_[result.log_evidence, result.mean[problem.scored]]
    stderr = np.r_[result.log_evidence_stderr, result.stderr[problem.scored]]
    ends = zip(result.log_evidence_interval(LEVEL), result.error_interval(LEVEL), strict=True)
    lower, upper = (np.r_[evidence, means[problem.scored]] for evidence, means in ends)
    floor = TRUTH_ERROR * np.r_[1, np.abs(problem.mean)]
    with np.errstate(invalid="ignore"):
        reach = np.where(exact > estimate, upper - estimate, estimate - lower)
        scores = (estimate - exact) / np.hypot(stderr, floor)
        misses = np.abs(estimate - exact) / np.hypot(reach, floor)
    return (np.where(np.isnan(ratios), np.inf, ratios) for ratios in (scores, misses))


def summary(attempts):
    runs = [run for run in attempts if "failure" not in run]
    reliable = [run for run in runs if run["reliable"]]
    converged = sum(run["stop_reason"] == "tolerance" for run in reliable)
    cells = {"runs": len(attempts), "converged": f"{converged / len(attempts):.1%}"}
    if reliable:
        misses = np.concatenate([run["misses"] for run in reliable])
        sizes = np.array([len(run["misses"]) for run in reliable])
        weights = np.repeat(1 / sizes, sizes)
        needed = np.quantile(misses, LEVEL, weights=weights, method="inverted_cdf")
        far_off = np.mean([run["worst_z"] > FAR_OFF for run in reliable])
        cells |= {
            "covered": f"{np.average(misses <= 1, weights=weights):.1%}",
            "log Z covered": f"{np.mean([run['misses'][0] <= 1 for run in reliable]):.1%}",
            "width / width needed": float(1 / max(needed, 1e-3)),
            f"over {FAR_OFF} errors off": f"{far_off:.1%}",
        }
    if runs:
        cells["evaluations"] = int(median(runs, "evaluations"))
        cells["seconds"] = float(median(runs, "seconds"))
    return cells


def tabulate(records):
    totals = [f"all at {column}" for column in COLUMNS]
    names = *FAMILIES, *totals, "all", *MULTILEVEL_FAMILIES, "all multilevel"
    groups = {name: [] for name in names}
    for key, run in records.rows.items():
        family, column, _ = key.split("/")
        for name in [f"all at {column}", "all"] if family in FAMILIES else ["all multilevel"]:
            groups[name].append(run)
        groups[family].append(run)
    return [{"family": name} | summary(runs) for name, runs in groups.items() if runs]


def add_options(parser):
    parser.add_argument("--max-seconds", type=float, help="a budget for each run, for development")


STUDY = ResumableStudy(
    name="fresh_fits",
    description=__doc__,
    problems=(*FAMILIES, *MULTILEVEL_FAMILIES),
    columns=COLUMNS,
    seeds=REPORTED_SEEDS,
    add_options=add_options,
    measure=measure,
    tabulate=tabulate,
)

if __name__ == "__main__":
    STUDY.main()
