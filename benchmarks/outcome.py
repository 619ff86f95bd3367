"""What every study of `integrate` records about a run."""

import warnings

import flowqmc as fq
from benchmarks.harness import timed

UNREACHABLE = 1e-12  # a tolerance that leaves the budget to end the run


def integrate(target, f=None, **settings):
    """The result, and a record of its cost and verdict. The record replaces the warning."""
    with warnings.catch_warnings(action="ignore", category=fq.UnreliableResultWarning):
        result, seconds = timed(fq.integrate, target, f, **settings)
    return result, {
        "stop_reason": result.stop_reason,
        "reliable": result.reliable,
        "reasons": list(result.diagnostics.reasons),
        "evaluations": int(result.n_evaluations),
        "seconds": seconds,
        "transport": repr(result.transport),
    }


def cells(record):
    """The same, for a table."""
    return {
        "stopped by": record["stop_reason"],
        "reliable": record["reliable"],
        "evaluations": record["evaluations"],
        "seconds": record["seconds"],
    }
