"""What the scripts share: their options, stored results, and fitted posteriors."""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.sbi.tasks import NAMES

RESULTS = Path(__file__).parents[1] / "results"
SIMULATION_SEED = 2


def parser(description, result_name, tasks=NAMES):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, required=True, help="the folder of <task>.npz files")
    options.add_argument("--tasks", nargs="*", choices=tasks, default=tasks)
    options.add_argument("--observations", type=int, choices=range(1, 6), default=5)
    options.add_argument("--results", type=Path, default=RESULTS / f"{result_name}.json")
    return options


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def record(path, key, value):
    """Add one entry to a results file, so that an interrupted run can be resumed."""
    entries = sorted((read(path) | {key: value}).items())
    lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries)
    path.write_text(f"{{\n{lines}\n}}\n")
    print(key, value, flush=True)


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def rounded(values, digits=4):
    return np.round(values, digits).tolist()
