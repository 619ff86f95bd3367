"""Running tasks on a `concurrent.futures.Executor`."""

import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import cloudpickle
import jax

from flowqmc.execution.parcels import NotDelivered, Packer, Parcel, unpack
from flowqmc.execution.runner import Item, Output, Runner, Shared

_ASSUMED_WORKERS = 32
_PENDING_PER_WORKER = 4


class ExecutorRunner(Runner):
    """Runs tasks on an executor whose workers share our memory, as threads do."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    @property
    def workers(self) -> int:
        # `Executor` has no public way to tell, but the common pools agree on this attribute.
        return getattr(self.executor, "_max_workers", None) or _ASSUMED_WORKERS

    def map(
        self,
        function: Callable[[Shared, Item], Output],
        shared: Shared,
        items: Iterable[Item],
        *,
        thread_safe: bool = False,
    ) -> Iterator[Output]:
        submit, items = self._submitter(function, shared), iter(items)
        window = _PENDING_PER_WORKER * self.workers
        pending: deque[_Task] = deque()
        try:
            while True:
                new = islice(items, window - len(pending))
                pending.extend(_Task(item, submit(item, False)) for item in new)
                if not pending:
                    return
                _finish_first(pending, submit)
                yield pending.popleft().future.result()
        finally:
            for task in pending:
                task.future.cancel()

    def _submitter(self, function: Callable[..., Any], shared: Any) -> "_Submit":
        return lambda item, _: self.executor.submit(function, shared, item)


class RemoteRunner(ExecutorRunner):
    """Runs tasks in other processes. What they share reaches each process once.

    It is left in a private folder for them to read. A worker on another machine, which cannot,
    says so, and its task is sent again with the parcels enclosed.
    """

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._packer = Packer()
        self._posted: set[str] = set()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @cached_property
    def _folder(self) -> Path | None:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flowqmc-")))

    def _post(self, parcel: Parcel) -> None:
        """Put a parcel where the workers will find it."""
        assert self._folder is not None
        (self._folder / parcel.token).write_bytes(parcel.data)

    def _submitter(self, function: Callable[..., Any], shared: Any) -> "_Submit":
        try:
            parcels = self._packer.pack(shared)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"your function cannot be sent to workers: {error}. Put it in a module that they "
                "can import, or open that resource inside the function"
            ) from error
        for parcel in parcels:
            if parcel.token not in self._posted:
                self._post(parcel)
                self._posted.add(parcel.token)
        tokens, x64 = [parcel.token for parcel in parcels], jax.enable_x64.value

        def submit(item: Any, enclose: bool) -> Future[Any]:
            # As bytes, which no executor looks into and every one can carry.
            order = function, item, tokens, dict(parcels) if enclose else {}, self._folder, x64
            return self.executor.submit(_work, cloudpickle.dumps(order))

        return submit


_Submit = Callable[[Any, bool], Future[Any]]


@dataclass
class _Task:
    item: Any
    future: Future[Any]


def _finish_first(pending: deque[_Task], submit: _Submit) -> None:
    """Wait for the oldest task, and meanwhile send again any whose worker lacked a parcel."""
    while not _has_run(pending[0].future):
        for task in pending:
            if task.future.done() and not _has_run(task.future):
                task.future = submit(task.item, True)
        running = [task.future for task in pending if not _has_run(task.future)]
        if running and running[0] is pending[0].future:
            wait(running, return_when=FIRST_COMPLETED)


def _has_run(future: Future[Any]) -> bool:
    return future.done() and not isinstance(future.exception(), NotDelivered)


def _work(order: bytes) -> Any:
    """On a worker: one task, in the precision that the driver's JAX was set to."""
    function, item, tokens, enclosed, folder, x64 = pickle.loads(order)
    with jax.enable_x64(x64):
        return function(unpack(tokens, enclosed, folder), item)
