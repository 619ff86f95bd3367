"""A study that is long enough to be stopped, continued, and shared between processes."""

import fcntl
import itertools
import os
import sys
import tempfile
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import Records, Study

RUNS_PER_PROCESS = 40

_runs_made = itertools.count(1)


@dataclass(frozen=True, kw_only=True)
class ResumableStudy(Study):
    """It skips the runs that are stored, and those that another process is busy with."""

    def _parse_options(self, arguments):
        def add_options(parser):
            parser.add_argument("--again", action="store_true", help="replace stored runs")
            if self.add_options is not None:
                self.add_options(parser)

        options = Study._parse_options(replace(self, add_options=add_options), arguments)
        options.can_restart = arguments is None and not options.again
        return options

    def _run(self, problem, column, seed, options):
        key = f"{problem}/{column}/{seed}"
        with _claim(options.results, key) as is_ours:
            stored = None if options.again else Records.read(options.results).rows.get(key)
            if stored is not None:
                return "failure" not in stored
            if not is_ours:
                return True
            succeeded = super()._run(problem, column, seed, options)
        if options.can_restart and next(_runs_made) == RUNS_PER_PROCESS:
            # Memory grows with every compilation, and clearing JAX's caches does not return it.
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        return succeeded


@contextmanager
def _claim(results, key):
    """Lock one byte for the run. The system releases it even if the process is killed."""
    name = f"flowqmc-study-{zlib.crc32(bytes(results.resolve())):08x}.lock"
    with (Path(tempfile.gettempdir()) / name).open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(key.encode()))
            is_ours = True
        except (BlockingIOError, PermissionError):
            is_ours = False
        yield is_ours
