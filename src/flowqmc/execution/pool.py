"""Worker processes on this machine."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

import loky

from flowqmc.execution.runner import cores

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def local_pool(workers: int) -> Iterator[Executor]:
    """Fresh processes that share out the cores.

    They are loky's, which neither fork a running JAX nor run the user's script again.
    """
    if workers < 1:
        raise ValueError(f"the number of worker processes must be at least 1, got {workers}")
    settings: dict[str, str] = dict.fromkeys(_THREAD_VARIABLES, str(max(cores() // workers, 1)))
    settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first to start takes the GPU
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(os.getpid(),),
        env={name: value for name, value in settings.items() if name not in os.environ},
    )
    try:
        pool.submit(int)  # starts them all, while the driver prepares its first tasks
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(driver: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to handle
    threading.Thread(target=_exit_with, args=(driver,), daemon=True).start()


def _exit_with(driver: int) -> None:
    """A driver that is killed cannot stop its workers, so they watch for that."""
    while os.getppid() == driver:
        time.sleep(1)
    os._exit(1)
