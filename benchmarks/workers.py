"""How much workers speed up a costly density, and what a task costs the calling process.

    python -m benchmarks.workers

"10ms" times one whole call on a density that takes 10 ms of processor time, with the fit and the
start of the workers counted. It needs an idle machine. "free" gives the workers a density that
costs nothing, and divides the driver's processor time by the tasks; Dask's scheduler counts too.
"""

import time
from contextlib import contextmanager
from functools import partial

import numpy as np

import flowqmc as fq
from benchmarks.harness import Study, timed
from flowqmc.execution.pool import local_pool

SECONDS = 0.01
N = 256
SMALLEST_TASK = 16  # points


def log_density(seconds, x):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return -float(np.sum(np.logaddexp(x, -x)) + 0.5 * (x[0] - x[1]) ** 2)


@contextmanager
def dask_cluster(workers):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=workers, threads_per_worker=1, processes=True, **loopback)
    with cluster, Client(cluster) as client:
        yield client.get_executor(pure=False)


EXECUTORS = {
    "pool_1": ("Local pool, 1 worker", partial(local_pool, 1)),
    "pool_2": ("Local pool, 2 workers", partial(local_pool, 2)),
    "dask_2": ("Dask, 2 workers", partial(dask_cluster, 2)),
}


def whole_call(start, seed):
    def call():
        with start() as executor:
            target = fq.Target(partial(log_density, SECONDS), dim=3)
            return fq.integrate(target, n=N, seed=seed, executor=executor)

    # The first call in a process compiles, which would count against the first column.
    fq.integrate(fq.Target(partial(log_density, 0.0), dim=3), n=N, seed=seed)
    result, seconds = timed(call)
    return {
        "seconds": seconds,
        "evaluations": result.n_evaluations,
        "log_evidence": result.log_evidence,
    }


def cost_per_task(start, seed):
    target, tasks = fq.Target(partial(log_density, 0.0), dim=3), []
    transport = fq.integrate(target, n=N, seed=seed).transport
    with start() as executor:
        run = partial(fq.integrate, target, seed=seed, transport=transport, executor=executor)
        run(n=64)
        submit = executor.submit
        executor.submit = lambda *order: tasks.append(None) or submit(*order)
        started = time.process_time()
        run(n=2048)
        return {"seconds_per_task": (time.process_time() - started) / len(tasks)}


def measure(problem, column, seed, options):
    return {"10ms": whole_call, "free": cost_per_task}[problem](EXECUTORS[column][1], seed)


def tabulate(records):
    def mean(problem, column, key):
        values = [record[key] for record in records.of(problem, column)]
        return np.mean(values) if values else np.nan

    rows = []
    for column, (label, _) in EXECUTORS.items():
        seconds, cost = mean("10ms", column, "seconds"), mean("free", column, "seconds_per_task")
        rows.append(
            {
                "executor": label,
                "evaluations": f"{mean('10ms', column, 'evaluations'):,.0f}",
                "seconds": f"{seconds:.1f}",
                "speed-up": f"{mean('10ms', 'pool_1', 'seconds') / seconds:.2f}",
                "driver, ms per task": f"{1000 * cost:.1f}",
                "workers kept busy": f"{SMALLEST_TASK * SECONDS / cost:.0f}",
            }
        )
    return rows


if __name__ == "__main__":
    Study(
        name="workers",
        description=__doc__,
        problems=("10ms", "free"),
        columns=tuple(EXECUTORS),
        measure=measure,
        tabulate=tabulate,
    ).main()
