"""The result does not depend on where the work is done."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import uuid
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import flowqmc as fq
from flowqmc.cli import app
from flowqmc.execution import parcels, remote, running_on

from .models import MODEL, assert_identical, banana_target, run


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


def logged_target(folder):
    """A target with data that notes each arrival, and that notes which processes call it."""

    def arrive():
        (folder / f"arrival-{os.getpid()}-{uuid.uuid4()}").touch()

    class Data:
        def __reduce__(self):
            return arrive, ()

    return banana_target(lambda x, data=Data(): (folder / f"caller-{os.getpid()}").touch())  # noqa: B008


def processes_of(folder, event):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob(f"{event}-*"))


def assert_data_arrived_once(folder):
    workers = [pid for pid in processes_of(folder, "caller") if pid != os.getpid()]
    assert workers
    assert processes_of(folder, "arrival") == workers


def test_a_local_pool_takes_closures_and_gets_their_data_once(unbroken, tmp_path):
    assert_identical(run(logged_target(tmp_path), executor=2), unbroken)
    assert_data_arrived_once(tmp_path)


def test_any_executor_serves_and_is_left_open(unbroken, processes):
    with ThreadPoolExecutor(3) as threads:
        for executor in threads, processes:
            assert_identical(run(banana_target(), executor=executor), unbroken)
            assert executor.submit(int).result() == 0


def test_workers_trace_jax_code_and_keep_its_float64_data(processes):
    with jax.enable_x64(True):
        scale = jnp.array([0.1, 0.7])
    target = fq.Target(lambda x: -0.5 * jnp.sum((x / scale) ** 2), dim=2)
    here, there = (fq.integrate(target, jnp.cos, n=1024, executor=e) for e in (None, processes))
    assert_identical(there, here)


def test_the_integrand_of_a_plain_integral_runs_on_the_workers(processes):
    def wave(x):
        calls.append(None)
        return float(np.cos(x[0] * x[1]))

    calls, target = [], fq.Target(bounds=[(0, 1)] * 2)
    there, calls_here = run(target, wave, n=64, executor=processes), len(calls)
    assert_identical(there, run(target, wave, n=64))
    assert calls_here < there.n_evaluations / 4


def test_simulations_do_not_depend_on_the_workers(processes):
    here, there = (
        fq.simulate(stats.norm(), lambda theta, rng: rng.normal(theta, size=2), 200, executor=e)
        for e in (None, processes)
    )
    np.testing.assert_array_equal(there[1], here[1])


def test_faults_on_workers_are_named(processes):
    driver, lock = os.getpid(), threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to workers"):
        run(banana_target(lambda x: lock), executor=processes)
    with pytest.raises(KeyError, match="Raised at the point"):
        run(banana_target(lambda x: os.getpid() == driver or {}[0]), executor=processes)
    differing = fq.Target(lambda x: -float(x @ x) + (os.getpid() == driver), dim=1)
    with pytest.raises(fq.DensityError, match="differs on a worker"):
        fq.integrate(differing, executor=processes)


@pytest.mark.parametrize(("executor", "error"), [(0, ValueError), ("2", TypeError)])
def test_bad_executors_are_refused(executor, error):
    with pytest.raises(error, match=r"at least 1|must be a concurrent"):
        run(banana_target(), executor=executor)


def test_a_worker_without_our_files_is_sent_the_data(monkeypatch):
    sizes = []

    class Elsewhere(Executor):
        _max_workers = 1

        def submit(self, function, *args):
            sizes.append(len(pickle.dumps(args)))
            future = Future()
            try:
                future.set_result(function(*args))
            except parcels.NotDelivered as error:
                future.set_exception(error)
            return future

    monkeypatch.setattr(remote.RemoteRunner, "_post", lambda self, parcel: None)
    monkeypatch.setattr(parcels, "_unpacked", {})
    data = np.arange(100_000.0)
    with running_on(Elsewhere()) as runner:
        assert list(runner.map(lambda data, i: data[i], data, range(50))) == list(range(50))
    assert 1 <= sum(size > data.nbytes for size in sizes) <= 4


@pytest.mark.slow
def test_dask_survives_the_death_of_a_worker(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    distributed = pytest.importorskip("distributed")
    driver, death, calls = os.getpid(), tmp_path / "death", []

    def die_once(x):
        calls.append(None)
        if os.getpid() != driver and len(calls) == unbroken.n_evaluations // 4:
            try:
                death.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            protocol="tcp://",
            processes=True,
            dashboard_address="127.0.0.1:0",
            n_workers=2,
            threads_per_worker=1,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_identical(run(logged_target(tmp_path), executor=client), unbroken)
        assert_data_arrived_once(tmp_path)

        (model := tmp_path / "model.py").write_text(MODEL)
        arguments = ["integrate", str(model), "-n", "64", "--search", "quick", "--json"]
        here, there = (
            CliRunner().invoke(app, arguments + more).stdout
            for more in ([], ["--scheduler", cluster.scheduler_address])
        )
        assert '"reliable": true' in there
        assert there == here

        executor = client.get_executor(pure=False)
        assert_identical(run(banana_target(die_once), executor=executor), unbroken)
        assert death.exists()
        assert not any(client.run(lambda: len(parcels.delivered)).values())
