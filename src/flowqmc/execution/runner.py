"""Running independent tasks, and getting their results back in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from flowqmc.execution.overlap import SharedContext

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Output = TypeVar("Output")

_one_blas_thread = SharedContext(lambda: _thread_pools().limit(limits=1, user_api="blas"))


class Runner:
    """Runs tasks in this process."""

    @property
    def workers(self) -> int:
        """How many tasks of the user's own code can run at once."""
        return 1

    def map(
        self,
        function: Callable[[Shared, Item], Output],
        shared: Shared,
        items: Iterable[Item],
        *,
        thread_safe: bool = False,
    ) -> Iterator[Output]:
        """Yield `function(shared, item)` for each item in turn.

        Only code known to be `thread_safe` is spread over the cores: a user's own may keep state.
        """
        if not thread_safe or cores() == 1:
            yield from (function(shared, item) for item in items)
            return
        with one_blas_thread(), ThreadPoolExecutor(cores()) as pool:
            submitted = (pool.submit(function, shared, item) for item in items)
            yield from _in_order(submitted, 2 * cores())


def one_blas_thread() -> SharedContext:
    """A context for many small matrix products, which BLAS's own threads only slow down."""
    return _one_blas_thread


def cores() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _in_order(futures: Iterable[Future[Output]], window: int) -> Iterator[Output]:
    """The results of lazily submitted futures, with at most `window` of them pending."""
    pending: deque[Future[Output]] = deque()
    try:
        for future in futures:
            pending.append(future)
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
