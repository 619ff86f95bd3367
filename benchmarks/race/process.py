"""Running one contestant from a cold start.

A contestant is a function `(entry) -> marks` in `benchmarks.race.contestants`, which imports what
it needs and nothing else. A mark is an estimate with the time at which it was known.
"""

import importlib
import os
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks import cold
from benchmarks.harness import versions

PEER_PACKAGES = ("nautilus-sampler", "pocomc", "vegas")


@dataclass(frozen=True)
class Entry:
    """What a contestant is told. One that can be extrapolated may stop after `patience` seconds."""

    problem: str
    data: str | None
    seed: int
    tol: float | None
    patience: float
    started: float

    @property
    def seconds(self):
        return time.time() - self.started

    def mark(self, estimate, **details):
        """The details that `timing` reads are the `claimed` standard error and the `work` done."""
        return {"seconds": self.seconds, "estimate": np.asarray(estimate).tolist()} | details


@dataclass(frozen=True)
class Contestant:
    """`function` is "module.name". An outsider runs in the peers' environment."""

    function: str
    tol: float | None = None
    outsider: bool = False

    def run(self, problem, seed, options):
        if self.outsider and options.peers is None:
            sys.exit(f"{self.function} needs --peers")
        python = options.peers.absolute() if self.outsider else sys.executable
        data = options.data and str(options.data.resolve())
        load = os.getloadavg()[0]
        entry = Entry(problem, data, seed, self.tol, options.patience, time.time())
        record = cold.call(f"{__name__}.compete", self.function, asdict(entry), python=python)
        return {"marks": record["marks"], "versions": record["versions"], "load_before": load}


def add_options(parser):
    parser.add_argument("--peers", type=Path, help="the Python of the peers' environment")
    parser.add_argument(
        "--patience",
        type=float,
        default=3.0,
        help="seconds for which a peer draws its final sample before the rest is extrapolated",
    )


def compete(function, entry):
    module, name = function.split(".")
    contestant = getattr(importlib.import_module(f"benchmarks.race.contestants.{module}"), name)
    return {"marks": list(contestant(Entry(**entry))), "versions": versions(PEER_PACKAGES)}
