"""Real posteriors as Stan programs: which come back reliable, and whether those are right.

    python -m benchmarks.stan_census --data FOLDER
    python -m benchmarks.stan_census --data FOLDER --core --columns 1e-3

The folder has posteriors.csv (with the columns name, model, data and core), models/MODEL.stan,
data/DATA.json, and for some posteriors reference/NAME.json, with the mean and sd of each element
over 10,000 draws. The others are compared with Stan's NUTS, unless that diverges or does not mix:
they are then "unchecked". Stored runs are skipped, so the same command continues the census.
"""

import argparse
import csv
import json
from functools import partial
from pathlib import Path

import numpy as np

import flowqmc as fq
from benchmarks import outcome
from benchmarks.harness import timed
from benchmarks.resumable import ResumableStudy

FAR_OFF = 5  # standard errors of the difference
REFERENCE_DRAWS = 10_000


def measure(posteriors, name, column, seed, options):
    model = options.data / "models" / f"{posteriors[name]['model']}.stan"
    data = options.data / "data" / f"{posteriors[name]['data']}.json"
    target, loading = timed(fq.Target.from_stan, model, data)
    settings = {"tol": float(column), "seed": seed, "max_seconds": options.max_seconds}
    result, record = outcome.integrate(target, **settings)
    record |= {"dim": target.dim, "seconds": loading + record["seconds"]}
    record |= {"log_evidence": [result.log_evidence, result.log_evidence_stderr]}
    published = options.data / "reference" / f"{name}.json"
    if result.reliable:
        reference = read_reference(published) if published.exists() else by_nuts(model, data)
        record["worst_z"] = reference and worst_z(result, reference)
    return record


def read_reference(path):
    """The mean of each element, such as "theta[1]", with its standard error."""
    elements = json.loads(path.read_text(encoding="utf-8"))
    return {name: (e["mean"], e["sd"] / REFERENCE_DRAWS**0.5) for name, e in elements.items()}


def by_nuts(model, data):
    """The same for the parameters, by four chains; None if those cannot be trusted."""
    import stanli

    stan = stanli.Model(stan_file=model, data=data)
    fit = stan.sample(samples=2000, delta=0.95, refresh=0)
    summary = fit.summary()
    rows = {name: summary[name] for name in stan.constrained_names}
    if np.sum(fit.divergences) or np.nanmax([row["r_hat"] for row in rows.values()]) > 1.02:
        return None
    return {name: (row["mean"], row["mcse_mean"]) for name, row in rows.items()}


def worst_z(result, reference):
    scores = []
    for element, (mean, stderr) in reference.items():
        name, _, indices = element.removesuffix("]").partition("[")
        index = tuple(int(i) - 1 for i in indices.split(",") if i)
        if name in result.mean and stderr > 0:
            difference = result.mean[name][index] - mean
            scores.append(abs(difference) / np.hypot(stderr, result.stderr[name][index]))
    return float(max(scores))


def verdict(run):
    if not run["reliable"]:
        return "flagged"
    if run["worst_z"] is None:
        return "unchecked"
    return "right" if run["worst_z"] < FAR_OFF else "WRONG"


def tabulate(records):
    runs = {key: run for key, run in records.rows.items() if "failure" not in run}
    for key, run in sorted(runs.items(), key=lambda pair: pair[1]["dim"]):
        name, tol, _ = key.split("/")
        cells = {"posterior": name, "dim": run["dim"], "tol": tol, "outcome": verdict(run)}
        yield (
            cells | {"worst z": run.get("worst_z")} | outcome.cells(run) | {"map": run["transport"]}
        )


def add_selection(parser):
    parser.add_argument("--core", action="store_true", help="only the posteriors marked core")
    parser.add_argument("--max-seconds", type=float, default=600)


def listed_posteriors():
    """By name. The folder says which there are, so it is needed before the other options."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--data", type=Path)
    add_selection(parser)
    options = parser.parse_known_args()[0]
    if options.data is None:
        return {}
    with (options.data / "posteriors.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {row["name"]: row for row in rows if row["core"] == "yes" or not options.core}


if __name__ == "__main__":
    posteriors = listed_posteriors()
    ResumableStudy(
        name="stan_census",
        description=__doc__,
        problems=tuple(posteriors),
        columns=("1e-2", "1e-3"),
        add_options=add_selection,
        measure=partial(measure, posteriors),
        tabulate=tabulate,
    ).main()
