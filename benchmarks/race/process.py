"""Running one contestant in a new process, on a clock that starts before Python does.

A contestant is a function `(entry) -> marks` in `benchmarks.race.contestants`, which imports what
it needs and nothing else. A mark is an estimate with the time at which it was known.
"""

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, versions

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
        cold = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        load = os.getloadavg()[0]
        entry = Entry(problem, data, seed, self.tol, options.patience, time.time())
        command = [python, "-m", __name__, self.function, json.dumps(asdict(entry))]
        finished = subprocess.run(command, cwd=ROOT, env=cold, stdout=subprocess.PIPE, check=True)
        return json.loads(finished.stdout.splitlines()[-1]) | {"load_before": load}


def add_options(parser):
    parser.add_argument("--peers", type=Path, help="the Python of the peers' environment")
    parser.add_argument(
        "--patience",
        type=float,
        default=3.0,
        help="seconds for which a peer draws its final sample before the rest is extrapolated",
    )


def _compete(function, entry):
    module, name = function.split(".")
    contestant = getattr(importlib.import_module(f"benchmarks.race.contestants.{module}"), name)
    marks = list(contestant(Entry(**json.loads(entry))))
    print(json.dumps({"marks": marks, "versions": versions(PEER_PACKAGES)}))


if __name__ == "__main__":
    _compete(*sys.argv[1:])
