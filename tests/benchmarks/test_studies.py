"""The studies count what they say, and can be continued."""

import subprocess
import sys

import pytest

from benchmarks import fresh_fits
from benchmarks.harness import ROOT, Records
from benchmarks.resumable import ResumableStudy


def run(misses, reliable=True, stop_reason="tolerance"):
    verdict = {"reliable": reliable, "stop_reason": stop_reason}
    return verdict | {"misses": misses, "worst_z": 2 * max(misses), "evaluations": 1, "seconds": 1}


def test_each_reliable_run_counts_equally_and_every_attempt_counts_for_convergence():
    cells = fresh_fits.summary(
        [
            run([0.5] * 30),
            run([3.0, 0.5], stop_reason="limit"),
            run([9.0, 9.0], reliable=False),
            {"failure": "BudgetError"},
        ]
    )
    assert (cells["converged"], cells["covered"]) == ("25.0%", "75.0%")
    assert (cells["log Z covered"], cells["over 5 errors off"]) == ("50.0%", "50.0%")
    assert cells["width / width needed"] == pytest.approx(1 / 3)


def test_stored_runs_are_skipped_unless_asked_for_again(tmp_path):
    measured = []

    def measure(problem, column, seed, options):
        measured.append(seed)
        return {}

    study = ResumableStudy(
        name="toy", description=None, problems=["a"], measure=measure, tabulate=lambda records: []
    )
    for arguments in ["0"], ["0", "1"], ["0", "--again"]:
        with pytest.raises(SystemExit, match="0"):
            study.main(["--results", str(tmp_path / "toy.json"), "--seeds", *arguments])
    assert measured == [0, 1, 0]


RESTARTING_STUDY = """
import time
from benchmarks import resumable

resumable.RUNS_PER_PROCESS, record = 2, {"started": time.time()}
resumable.ResumableStudy(
    name="toy", description=None, problems=["a"], seeds=range(5),
    measure=lambda *cell: record, tabulate=lambda records: [],
).main()
"""


def test_a_long_study_goes_on_in_fresh_processes(tmp_path):
    results = tmp_path / "toy.json"
    command = [sys.executable, "-c", RESTARTING_STUDY, "--results", results]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    starts = [row["started"] for row in Records.read(results).rows.values()]
    assert (len(starts), len(set(starts))) == (5, 3)
