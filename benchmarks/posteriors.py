"""Real posteriors from the density alone, at default settings, against two references.

    python -m benchmarks.posteriors --data FOLDER

A z-score is a distance in combined standard errors. posteriordb's NUTS draws resolve 0.01 sd; the
long runs of `benchmarks.reference_sampler` resolve 3e-4 sd, and give the evidence as well.
"""

import numpy as np

from benchmarks import outcome
from benchmarks.harness import Study
from benchmarks.problems import posteriordb, references

SETTINGS = {
    "eight_schools_centred": {"tol": 1e-2},
    "motorcycle_gp": {"tol": 1e-2, "max_seconds": 600},
}
# The one that may take ten minutes goes last.
NAMES = sorted(posteriordb.NAMES, key=lambda name: name == "motorcycle_gp")


def measure(name, column, seed, options):
    posterior = posteriordb.load(name, options.data)
    reference, settings = posterior.reference, SETTINGS.get(name, {"tol": 1e-3})
    result, record = outcome.integrate(posterior.target(), seed=seed, **settings)
    mean, stderr = reference.align(result.mean), reference.align(result.stderr)
    record |= {
        "dim": result.transport.dim,
        "tol": settings["tol"],
        "worst_stderr": np.max(stderr / reference.sd),
        "z_posteriordb": np.abs(reference.z_scores(result.mean, result.stderr)).max(),
    }
    if sampled := references.sampled(name):
        shared = [i for i, label in enumerate(reference.labels) if label in sampled["labels"]]
        theirs = [sampled["labels"].index(reference.labels[i]) for i in shared]
        distance = mean[shared] - np.take(sampled["mean"], theirs)
        combined = np.hypot(stderr[shared], np.take(sampled["mean_stderr"], theirs))
        record["z_sampler"] = np.abs(distance / combined).max()
        if sampled["has_evidence"]:
            combined = np.hypot(result.log_evidence_stderr, sampled["log_evidence_stderr"])
            record["z_evidence"] = abs(result.log_evidence - sampled["log_evidence"]) / combined
    return record


def tabulate(records):
    for name in NAMES:
        for run in records.of(name):
            yield {
                "posterior": name,
                "dim": run["dim"],
                "tol": run["tol"],
                "worst stderr / sd": run["worst_stderr"],
                "worst z, posteriordb": run["z_posteriordb"],
                "worst z, sampler": run.get("z_sampler"),
                "z of log Z": run.get("z_evidence"),
            } | outcome.cells(run)


if __name__ == "__main__":
    Study(
        name="posteriors",
        description=__doc__,
        problems=NAMES,
        with_data=NAMES,
        measure=measure,
        tabulate=tabulate,
    ).main()
