"""Answers that owe nothing to flowqmc: quadrature, and `benchmarks.reference_sampler`'s runs."""

import json

import numpy as np

from benchmarks.harness import RESULTS

_NODES = 71
_LOG_EVIDENCES = {}


def all_sampled():
    """The sampler's records, by posterior."""
    report = json.loads((RESULTS / "reference_sampler.json").read_text(encoding="utf-8"))
    return report["posteriors"]


def sampled(name):
    """The sampler's record of a posterior, or None if it has none."""
    return all_sampled().get(name.removesuffix("_centred"))


def true_log_evidence(name, black_box):
    """A closed form, or else quadrature, or else the sampler's value; and its standard error."""
    if black_box.log_evidence is not None:
        return black_box.log_evidence, 0.0
    if len(black_box.priors) <= 3:
        return _by_quadrature(name, black_box), 0.0
    record = sampled(name)
    return record["log_evidence"], record["log_evidence_stderr"]


def _by_quadrature(name, black_box):
    """The trapezoid rule on normal scores of the priors, which converges geometrically."""
    if name not in _LOG_EVIDENCES:
        from scipy import special, stats  # contestants import this module too, and are timed

        z, step = np.linspace(-7, 7, _NODES, retstep=True)
        axes = [prior.ppf(special.ndtr(z)) for prior in black_box.priors.values()]
        grid = dict(zip(black_box.priors, map(np.ravel, np.meshgrid(*axes)), strict=True))
        log_weights = sum(np.meshgrid(*[stats.norm.logpdf(z) + np.log(step)] * len(axes)))
        _LOG_EVIDENCES[name] = special.logsumexp(black_box.function(grid) + log_weights.ravel())
    return _LOG_EVIDENCES[name]
