"""What the studies share: their options, their stored results and their Markdown tables.

A study measures one record for each problem, column and seed. Each record is merged into
`results/NAME.json` as soon as it is known, so a study can be run in parts, or by several processes
at once. Nothing here imports flowqmc, so the peers' environment can use it too.
"""

import argparse
import fcntl
import itertools
import json
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"
PACKAGES = ("flowqmc", "jax", "numpy", "scipy", "numpyro")


@dataclass(frozen=True)
class Records:
    """The stored results of one study, keyed by "problem/column/seed"."""

    environment: dict
    rows: dict

    @classmethod
    def parse(cls, text):
        return cls(**json.loads(text)) if text else cls({}, {})

    @classmethod
    def read(cls, path):
        if not path.exists():
            return cls.parse("")
        with path.open(encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return cls.parse(file.read())

    def of(self, problem, column="defaults"):
        """One record for each seed that ran without an exception."""
        prefix = f"{problem}/{column}/"
        return [r for key, r in self.rows.items() if key.startswith(prefix) and "failure" not in r]

    def as_json(self):
        """With a line for each record, which keeps diffs readable."""
        rows = ",\n".join(
            f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(self.rows.items())
        )
        return f'{{"environment": {json.dumps(self.environment)},\n"rows": {{\n{rows}\n}}}}\n'


@dataclass(frozen=True, kw_only=True)
class Study:
    """A benchmark script.

    Attributes:
        measure: `(problem, column, seed, options) -> record`, a dict that JSON can hold. Any
            "versions" in it join those of the environment.
        tabulate: `Records -> rows`, each a dict from heading to cell.
        with_data: the problems that read the data folder.
        add_options: adds the script's own options to the parser.
        draw: `Records -> Figure`, for a study that has a picture.
    """

    name: str
    description: str | None
    problems: Sequence[str]
    measure: Callable
    tabulate: Callable
    columns: Sequence[str] = ("defaults",)
    seeds: Sequence[int] = (0,)
    with_data: Sequence[str] = ()
    add_options: Callable | None = None
    draw: Callable | None = None

    def main(self, arguments=None):
        """Measure what the command line asks for, then print all that is stored."""
        options = self._parse_options(arguments)
        cells = itertools.product(options.problems, options.columns, options.seeds)
        succeeded = [] if options.report else [self._run(*cell, options) for cell in cells]
        records = Records.read(options.results)
        print(self._report(records))
        if self.draw is not None and any("failure" not in row for row in records.rows.values()):
            # Results that are stored elsewhere must not replace the picture in the docs.
            is_official = options.results.resolve().parent == RESULTS.resolve()
            folder = IMAGES if is_official else options.results.parent
            folder.mkdir(parents=True, exist_ok=True)
            self.draw(records).savefig(folder / f"{options.results.stem}.png", dpi=90)
        sys.exit(0 if all(succeeded) else 1)

    def _parse_options(self, arguments):
        parser = argparse.ArgumentParser(
            description=self.description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        parser.add_argument("--problems", nargs="+", choices=self.problems, default=self.problems)
        parser.add_argument("--columns", nargs="+", choices=self.columns, default=self.columns)
        parser.add_argument("--seeds", nargs="+", type=int, default=self.seeds)
        parser.add_argument("--data", type=Path, help="the folder of posteriordb files")
        parser.add_argument("--results", type=Path, default=RESULTS / f"{self.name}.json")
        parser.add_argument("--report", action="store_true", help="only print the stored table")
        if self.add_options is not None:
            self.add_options(parser)
        options = parser.parse_args(arguments)
        needy = [name for name in options.problems if name in self.with_data]
        if needy and not options.report and options.data is None:
            parser.error(f"--data is needed for {', '.join(needy)}")
        return options

    def _run(self, problem, column, seed, options):
        key, commit, started = f"{problem}/{column}/{seed}", _commit(), time.perf_counter()
        try:
            record = self.measure(problem, column, seed, options)
        except Exception as error:  # a failure is a result too, and must not end a long study
            traceback.print_exc()
            record = {"failure": f"{type(error).__name__}: {error}"}
        _store(options.results, key, record | {"commit": commit})
        brief = {k: cell(v) for k, v in record.items() if not isinstance(v, dict | list)}
        print(f"{key} ({time.perf_counter() - started:.0f} s) {brief}", file=sys.stderr, flush=True)
        return "failure" not in record

    def _report(self, records):
        if not records.rows:
            return "No results are stored."
        failures = [
            f"{k} failed: {r['failure']}" for k, r in records.rows.items() if "failure" in r
        ]
        environment = ", ".join(f"{name} {value}" for name, value in records.environment.items())
        return "\n\n".join([markdown(list(self.tabulate(records))), *failures, environment])


def timed(function, *args, **kwargs):
    """The function's value, and the wall seconds that it took."""
    started = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - started


def median(records, field):
    """The median of one field over seeds."""
    return np.median([record[field] for record in records], axis=0)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def cell(value):
    """A value as a table shows it. A tuple becomes a list with commas."""
    if isinstance(value, tuple | list | np.ndarray):
        return ", ".join(map(cell, value))
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if 100 <= abs(value) < 1e8:
        return f"{value:,.0f}"
    if 0.1 <= abs(value) < 100 or value == 0:
        return f"{value:.3g}"
    return f"{value:.1e}".replace("e-0", "e-")


def markdown(rows):
    """A table from dicts of heading to value; a heading that a row lacks is left blank there."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    body = ([cell(row.get(heading)) for heading in headings] for row in rows)
    lines = [headings, ["---"] * len(headings), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def versions(packages):
    """Those of the packages that this environment has."""
    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def _store(path, key, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        stored = Records.parse(file.read())
        environment = stored.environment | _environment() | record.pop("versions", {})
        text = Records(environment, stored.rows | {key: record}).as_json()
        file.truncate(0)
        file.write(text)


def _environment():
    processor, cores = platform.machine(), os.cpu_count()
    if sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
        processor, cores = next(models, processor), len(os.sched_getaffinity(0))
    hardware = {"processor": processor, "cores": cores, "python": platform.python_version()}
    return hardware | versions(PACKAGES)


def _commit():
    try:
        command = ["git", "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""
