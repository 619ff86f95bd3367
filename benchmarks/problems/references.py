"""The stored answers of `benchmarks.reference_sampler`, which shares no code with flowqmc."""

import json

from benchmarks.harness import RESULTS


def all_sampled():
    """The sampler's records, by posterior."""
    report = json.loads((RESULTS / "reference_sampler.json").read_text(encoding="utf-8"))
    return report["posteriors"]


def sampled(name):
    """The sampler's record of a posterior, or None if it has none."""
    return all_sampled().get(name.removesuffix("_centred"))


def true_log_evidence(name, black_box):
    """The exact value where there is one, or else the sampler's; and its standard error."""
    if black_box.log_evidence is not None:
        return black_box.log_evidence, 0.0
    record = sampled(name)
    return record["log_evidence"], record["log_evidence_stderr"]
