"""A resumed run ends as an unbroken one does, and a checkpoint of another problem is refused."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flowqmc as fq
from flowqmc.fitting import flows
from flowqmc.integration import checkpoint
from flowqmc.storage.codec import digest

from .models import assert_identical, banana_target, run

# One task, the twelve probes and a first glance, and the points that are kept and rechecked.
ALLOWANCE = 32 + 13 + 2 * 16
KILLED_WHILE_WRITING = """
import os, signal, sys
from flowqmc.integration import checkpoint
from models import banana_target, run

calls, fsync = [], os.fsync

def die_with_half_a_file(descriptor):
    if len(calls) > int(sys.argv[2]):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)

os.fsync = die_with_half_a_file
checkpoint.SECONDS_BETWEEN_SAVES, checkpoint.SHARE_OF_TIME_SAVING = 0, float('inf')
run(banana_target(lambda x: calls.append(None)), checkpoint=sys.argv[1])
"""


class Crash(BaseException):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


def counted(path, crash_at=None, **options):
    """A result, or None after a crash; and the calls of the density that it took."""
    calls = []

    def on_call(x):
        calls.append(None)
        if len(calls) == crash_at:
            raise Crash

    try:
        return run(banana_target(on_call), checkpoint=path, **options), len(calls)
    except Crash:
        return None, len(calls)


@pytest.mark.slow
def test_a_process_killed_while_it_writes_resumes_from_the_last_good_file(unbroken, path):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, path, str(unbroken.n_evaluations // 8)]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == -signal.SIGKILL
    assert len(list(path.parent.iterdir())) == 2
    result, calls = counted(path)
    assert_identical(result, unbroken)
    assert calls <= unbroken.n_evaluations * 7 / 8 + ALLOWANCE
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("share", [0.002, 0.02, 0.1, 0.3, 0.6, 0.95])
def test_a_crash_anywhere_costs_at_most_one_task(unbroken, path, share):
    crashed, before = counted(path, int(share * unbroken.n_evaluations))
    result, after = counted(path)
    assert crashed is None
    assert_identical(result, unbroken)
    assert before + after <= unbroken.n_evaluations + ALLOWANCE


def test_a_tighter_tolerance_keeps_the_map_and_the_points(path):
    loose, _ = counted(path, n=None, tol=1e-2)
    tol = loose.log_evidence_stderr / 2
    tight, calls = counted(path, n=None, tol=tol)
    assert tight.log_evidence_stderr <= tol
    assert digest(tight.transport) == digest(loose.transport)
    assert tight.diagnostics.history[0] == loose.diagnostics.history[0]
    assert calls <= tight.n_evaluations - loose.n_evaluations + ALLOWANCE


def test_a_budget_is_shared_with_a_crashed_call_but_not_with_a_finished_one(path):
    options = {"n": None, "tol": 1e-7, "max_evaluations": 6000}
    counted(path, 5000, **options)
    first, _ = counted(path, **options)
    assert_identical(first, counted(None, **options)[0])
    second, calls = counted(path, **options)
    assert calls <= second.n_evaluations - first.n_evaluations + ALLOWANCE
    assert 5000 < second.n_evaluations - first.n_evaluations <= 6000


def test_ctrl_c_leaves_a_run_that_can_be_finished(unbroken, path):
    calls = []

    def interrupt(x):
        calls.append(None)
        if len(calls) == unbroken.n_evaluations - 100:
            raise KeyboardInterrupt

    assert run(banana_target(interrupt), checkpoint=path).stop_reason == "interrupted"
    assert_identical(counted(path)[0], unbroken)


def test_the_integrand_of_a_plain_integral_is_not_called_twice(path):
    def wave(x):
        calls.append(None)
        if len(calls) == crash_at:
            raise Crash
        return float(np.cos(x[0] * x[1]))

    calls, crash_at, target = [], None, fq.Target(bounds=[(0, 1)] * 2)
    expected, needed = run(target, wave, n=64), len(calls)
    calls, crash_at = [], needed // 2
    with pytest.raises(Crash):
        run(target, wave, n=64, checkpoint=path)
    assert_identical(run(target, wave, n=64, checkpoint=path), expected)
    # The first look at the outputs, at some 600 points, is taken afresh to notice a changed f.
    assert len(calls) < needed + 600 + ALLOWANCE + needed / 20


@pytest.mark.slow
def test_a_flow_is_not_trained_twice(path, monkeypatch):
    method = fq.Method(flow=True, charts=1, steps=2, training_steps=20, tuning_steps=0)
    options = {"method": method, "checkpoint": path}
    first = fq.fit_transport(banana_target(traced=True), **options)
    monkeypatch.setattr(flows, "_component_flow", lambda *_: pytest.fail("trained again"))
    assert digest(fq.fit_transport(banana_target(traced=True), **options)) == digest(first)


@pytest.mark.parametrize("crash_at", [None, 50], ids=["finished", "fitting"])
def test_a_density_that_changed_only_where_the_mass_is_is_refused(path, crash_at):
    def target(bump):
        def log_density(x):
            r = float(np.sum((x - 20) ** 2))
            if r < 9:
                calls_at_the_mass.append(None)
                if len(calls_at_the_mass) == crash_at:
                    raise Crash
            return -0.5 * r + bump * (r < 9)

        return fq.Target(log_density, dim=2)

    calls_at_the_mass = []
    try:
        fq.integrate(target(0.0), checkpoint=path)
    except Crash:
        assert checkpoint.stored.read(path).value.snapshot is None
    saved = path.read_bytes()
    with pytest.raises(fq.CheckpointError, match=r"density has changed.* instead of"):
        fq.integrate(target(0.01), checkpoint=path)
    assert path.read_bytes() == saved


def test_a_repaired_nan_does_not_come_back_from_the_file(path):
    def target(fault):
        return fq.Target(lambda x: fault if 1.2 < x[0] < 1.22 else -0.5 * float(x @ x), dim=1)

    with pytest.raises(fq.DensityError, match="NaN"):
        run(target(np.nan), checkpoint=path)
    with pytest.raises(fq.CheckpointError, match="density has changed"):
        run(target(-0.73), checkpoint=path)


def test_another_problem_or_file_is_refused_and_left_alone(unbroken, path, tmp_path):
    target = banana_target()
    fq.integrate(target, np.sin, 1e-2, checkpoint=path)
    saved = path.read_bytes()
    for change, message in [
        ({"f": np.cos}, "another f"),
        ({"f": np.sin, "seed": 1}, "seed="),
        ({"f": np.sin, "method": fq.Method(charts=2)}, "method="),
        ({"f": np.sin, "samples": unbroken.sample(100)}, "samples="),
    ]:
        with pytest.raises(fq.CheckpointError, match=message):
            fq.integrate(target, checkpoint=path, **change)
    with pytest.raises(fq.CheckpointError, match="density has changed"):
        fq.integrate(fq.Target(lambda x: -float(x @ x), dim=2), checkpoint=path)
    with pytest.raises(FileExistsError):
        unbroken.save(path)
    with pytest.raises(fq.FileFormatError, match="is a checkpoint"):
        fq.load(path)
    assert path.read_bytes() == saved

    unbroken.save(result := tmp_path / "result.fq")
    with pytest.raises(fq.CheckpointError, match="holds a saved Result"):
        fq.integrate(target, checkpoint=result)
    with pytest.raises(fq.FileFormatError, match="not a flowqmc file"):
        fq.integrate(target, checkpoint=shutil.copy(__file__, tmp_path))
    with pytest.raises(FileNotFoundError, match="no folder"):
        fq.integrate(target, checkpoint=tmp_path / "missing" / "run")
