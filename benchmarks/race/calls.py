"""The relative error of an integral after 500,000 calls, beside vegas and SciPy's qmc_quad.

Errors are RMSEs over seeds, against the exact value; for lotka_volterra, against the reference
sampler's, below whose own error they cannot be resolved. Every call counts, fitting included; vegas
tends to stop a little short of the budget, and qmc_quad gets 2^19. The peers integrate over the
prior's cube. All run the same NumPy code, except that flowqmc takes the option in JAX. The lead is
over the better peer.
"""

from benchmarks.harness import Study, median, rms
from benchmarks.problems.numpy_likelihoods import WITH_DATA
from benchmarks.race import integrands
from benchmarks.race.process import Contestant, add_options

CONTESTANTS = {
    "flowqmc": Contestant("ours.integral"),
    "vegas": Contestant("cubature.vegas", outsider=True),
    "qmc_quad": Contestant("cubature.qmc_quad"),
}


def measure(name, column, seed, options):
    truth, relative_stderr = integrands.truth(name, options.data)
    run = CONTESTANTS[column].run(name, seed, options)
    (mark,) = run.pop("marks")
    return run | mark | {"error": mark["estimate"] / truth - 1, "truth_stderr": relative_stderr}


def tabulate(records):
    for name in integrands.NAMES:
        row, errors = {}, {}
        for column in CONTESTANTS:
            if runs := records.of(name, column):
                errors[column] = rms([run["error"] for run in runs])
                row |= {f"{column} error": errors[column], f"{column} (s)": median(runs, "seconds")}
                row["error of the truth"] = runs[0]["truth_stderr"]
                if "reliable" in runs[0]:
                    row["reliable"] = f"{sum(run['reliable'] for run in runs)} of {len(runs)}"
        if (ours := errors.pop("flowqmc", None)) and errors:
            row["lead"] = min(errors.values()) / ours
        if row:
            yield {"problem": name} | row


STUDY = Study(
    name="race_calls",
    description=__doc__,
    problems=integrands.NAMES,
    columns=tuple(CONTESTANTS),
    seeds=range(3),
    with_data=WITH_DATA,
    add_options=add_options,
    measure=measure,
    tabulate=tabulate,
)
