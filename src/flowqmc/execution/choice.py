"""From the user's `executor=` to a runner."""

import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

from flowqmc.execution.remote import ExecutorRunner, RemoteRunner
from flowqmc.execution.runner import Runner

Workers = Executor | int | None
"""An executor (or a Dask client), a number of local processes, or None for this process."""


@contextmanager
def running_on(executor: Workers) -> Iterator[Runner]:
    """A runner for one call. A pool that it starts ends with it; the user's own is left open."""
    with ExitStack() as stack:
        yield _runner(executor, stack)


def _runner(executor: Any, stack: ExitStack) -> Runner:
    if executor is None:
        return Runner()
    if isinstance(executor, Integral) and not isinstance(executor, bool):
        from flowqmc.execution.pool import local_pool

        executor = stack.enter_context(local_pool(int(executor)))
    if isinstance(executor, ThreadPoolExecutor):
        return ExecutorRunner(executor)
    if "distributed" in sys.modules:  # otherwise the executor cannot be Dask's
        from flowqmc.execution.cluster import DaskRunner

        if runner := DaskRunner.of(executor):
            return stack.enter_context(runner)
    if not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, a Dask client or a number of "
            f"processes; got {executor!r}"
        )
    return stack.enter_context(RemoteRunner(executor))
