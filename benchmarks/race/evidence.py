"""log Z to 1e-2 and 1e-3 from a NumPy likelihood and SciPy priors, beside nautilus and pocoMC.

Errors are against the exact value, or else the stored run of `benchmarks.reference_sampler`. The
peers run to 1e-2 at the least. flowqmc, at its defaults, brings every mean to the tolerance too.
"""

from benchmarks.harness import Study
from benchmarks.problems import numpy_likelihoods, references
from benchmarks.problems.numpy_likelihoods import NAMES, WITH_DATA
from benchmarks.race import timing
from benchmarks.race.process import Contestant, add_options

OURS = {1e-2: "flowqmc_1e-2", 1e-3: "flowqmc_1e-3"}
PEERS = {
    "nautilus": Contestant("samplers.nautilus", 1e-3, outsider=True),
    "pocoMC": Contestant("samplers.pocomc", 1e-3, outsider=True),
}
CONTESTANTS = {column: Contestant("ours.evidence", tol) for tol, column in OURS.items()} | PEERS


def measure(name, column, seed, options):
    truth, _ = references.true_log_evidence(name, numpy_likelihoods.load(name, options.data))
    run = CONTESTANTS[column].run(name, seed, options)
    for mark in run["marks"]:
        mark["errors"] = [mark.pop("estimate") - truth]
    return run


STUDY = Study(
    name="race_evidence",
    description=f"{__doc__}{timing.LEGEND}",
    problems=NAMES,
    columns=tuple(CONTESTANTS),
    with_data=WITH_DATA,
    add_options=add_options,
    measure=measure,
    tabulate=lambda records: timing.compare(records, NAMES, OURS, PEERS),
)
