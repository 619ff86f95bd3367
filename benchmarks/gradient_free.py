"""The evidence from a NumPy likelihood, beside the stored runs of nautilus and pocoMC.

    python -m benchmarks.gradient_free --data FOLDER

"to_tolerance" runs until log Z and every mean are known to 1e-2. "same_calls" gets as many calls
as nautilus took, and a tolerance that it cannot meet. The likelihood counts its own calls, so
searching and fitting are included. Our errors are RMSEs over seeds, against the exact value or the
reference sampler's; the peers' come from `benchmarks.peers.evidence`.
"""

import json

from benchmarks import outcome
from benchmarks.harness import RESULTS, Study, median, rms
from benchmarks.problems import numpy_likelihoods, references


def peers():
    return json.loads((RESULTS / "evidence_peers.json").read_text(encoding="utf-8"))


def measure(name, column, seed, options):
    problem, report = numpy_likelihoods.load(name, options.data), peers()
    if column == "to_tolerance":
        settings = {"tol": report["tolerance"]}
    else:
        calls = report["problems"][name]["nautilus"]["calls"]
        settings = {"tol": outcome.UNREACHABLE, "max_evaluations": calls}
    result, record = outcome.integrate(problem.target(), seed=seed, **settings)
    truth, truth_stderr = references.true_log_evidence(name, problem)
    return record | {
        "calls": problem.calls,
        "error": result.log_evidence - truth,
        "stderr": result.log_evidence_stderr,
        "truth_stderr": truth_stderr,
    }


def tabulate(records):
    for name, theirs in peers()["problems"].items():
        quick, long = records.of(name, "to_tolerance"), records.of(name, "same_calls")
        calls = {peer: run["calls"] for peer, run in theirs.items()}
        row = {
            "problem": name,
            "nautilus calls": calls["nautilus"],
            "pocoMC calls": calls["pocomc"],
        }
        if quick:
            row |= {
                "our calls": int(median(quick, "calls")),
                "times fewer": min(calls.values()) / median(quick, "calls"),
                "RMSE": rms([run["error"] for run in quick]),
            }
        if long:
            error = rms([run["error"] for run in long])
            row |= {
                "RMSE at nautilus's calls": error,
                "times below its reported error": theirs["nautilus"]["reported_error"] / error,
                "stderr of the truth": long[0]["truth_stderr"],
            }
        if runs := quick + long:
            yield row | {"reliable": f"{sum(run['reliable'] for run in runs)} of {len(runs)}"}


if __name__ == "__main__":
    Study(
        name="gradient_free",
        description=__doc__,
        problems=numpy_likelihoods.NAMES,
        columns=("to_tolerance", "same_calls"),
        seeds=range(5),
        with_data=numpy_likelihoods.WITH_DATA,
        measure=measure,
        tabulate=tabulate,
    ).main()
