"""The errors of E[x] and E[x²] on the paper's targets and on harder ones, beside the paper's.

    python -m benchmarks.paper_table

An RMSE is the root of the mean, over replicates of N points, of the squared Euclidean error of the
vector of moments. Each cell is the median over fitting seeds. Times include compilation.
"""

import numpy as np

import flowqmc as fq
from benchmarks.harness import Study, median, timed
from flowqmc.demo.convergence import moment_rmse, moments
from flowqmc.problems import get_problem

DRAWS = 20_000
REPLICATES = 32
POINTS: dict[str, int] = dict.fromkeys(("banana", "square", "mixture2", "needle", "warped"), 8192)
POINTS |= dict.fromkeys(("mixture30", "bananas10", "turned30"), 16384)
METHODS = {
    "defaults": fq.Method(),
    "one_flow": fq.Method(charts=1, flow=True),
    "no_flow": fq.Method(flow=False),
}
# FM-ISQMC, read off the authors' plots to about 10%.
PAPER = {"banana": (1.4e-3, 4.6e-3), "square": (3.2e-3, 1.0e-2), "mixture30": (8.7e-3, 1.2e-2)}
# How many times below the paper we aim to be.
FACTORS = {
    "banana": {"defaults": (500, 500), "one_flow": (100, 100)},
    "square": {"defaults": (500, 500), "one_flow": (4, 4)},
    "mixture30": {"defaults": (15, 8), "one_flow": (10, 5)},
}
CEILINGS: dict[str, tuple] = dict.fromkeys(("mixture2", "needle", "warped"), (1e-5, 3e-5))
CEILINGS["turned30"] = (2e-3, np.inf)


def measure(name, column, seed, options):
    problem = get_problem(name)
    target = fq.Target(problem.log_density, dim=problem.dim)
    draws = problem.draw(DRAWS, seed)
    transport, fit_seconds = timed(fq.fit_transport, target, draws, seed, method=METHODS[column])
    result, seconds = timed(
        fq.integrate,
        target,
        moments,
        seed=seed,
        transport=transport,
        n=POINTS[name],
        replicates=REPLICATES,
    )
    # The scales of turned30 span four decades, so each coordinate gets its own unit.
    unit = np.sqrt(np.diag(problem.covariance)) if name == "turned30" else 1.0
    first, second = moment_rmse(problem, result.replicate_means, unit)
    return {
        "rmse_first": first,
        "rmse_second": second,
        "fit_seconds": fit_seconds,
        "points_per_second": POINTS[name] * REPLICATES / seconds,
        "reliable": result.reliable,
        "transport": repr(transport),
    }


def rmse(runs):
    return np.array([median(runs, "rmse_first"), median(runs, "rmse_second")])


def aim(name, column, without_flow):
    """The two RMSEs to get under, or None where the figure is only reported."""
    if column in FACTORS.get(name, {}):
        return np.divide(PAPER[name], FACTORS[name][column])
    if name == "bananas10" and column != "no_flow" and without_flow is not None:
        return without_flow / 10
    return CEILINGS.get(name) if column == "defaults" else None


def tabulate(records):
    for name, n in POINTS.items():
        baseline = records.of(name, "no_flow")
        without_flow = rmse(baseline) if baseline else None
        for column in METHODS:
            if not (runs := records.of(name, column)):
                continue
            errors, ceiling = rmse(runs), aim(name, column, without_flow)
            yield {
                "target": name,
                "N": n,
                "method": column,
                "RMSE of E[x], E[x²]": errors,
                "times below the paper": PAPER[name] / errors if name in PAPER else None,
                "times below no flow": None if without_flow is None else without_flow / errors,
                "aim": ceiling,
                "met": None if ceiling is None else all(errors <= ceiling),
                "fit (s)": median(runs, "fit_seconds"),
                "points/s": median(runs, "points_per_second"),
                "seeds": len(runs),
            }


if __name__ == "__main__":
    Study(
        name="paper_table",
        description=__doc__,
        problems=tuple(POINTS),
        columns=tuple(METHODS),
        seeds=(0, 1, 2),
        measure=measure,
        tabulate=tabulate,
    ).main()
