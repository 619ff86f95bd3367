"""Running tasks on a Dask cluster."""

import uuid
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from distributed import Client, WorkerPlugin
from distributed.cfexecutor import ClientExecutor

from flowqmc.execution import parcels
from flowqmc.execution.remote import RemoteRunner


class DaskRunner(RemoteRunner):
    """The scheduler hands each parcel to every worker, those that join later included.

    No task depends on data that a worker holds, so Dask can rerun any task of one that dies.
    """

    def __init__(self, executor: ClientExecutor) -> None:
        super().__init__(_PatientExecutor(executor))
        self._client: Any = executor._client

    @classmethod
    def of(cls, executor: Any) -> "DaskRunner | None":
        """The runner of a client or of its executor; None for anything else."""
        if isinstance(executor, Client):
            executor = executor.get_executor(pure=False)
        return cls(executor) if isinstance(executor, ClientExecutor) else None

    @property
    def workers(self) -> int:
        # Workers may still be waiting in a batch queue.
        return sum(self._client.nthreads().values()) or super().workers

    @cached_property
    def _folder(self) -> Path | None:
        return None

    def _post(self, parcel: parcels.Parcel) -> None:
        name = f"flowqmc-{uuid.uuid4()}"
        self._client.register_plugin(_Delivery(parcel), name=name)
        self._cleanup.callback(self._withdraw, name)

    def _withdraw(self, name: str) -> None:
        with suppress(OSError):  # a lost scheduler must not cost the result
            self._client.unregister_worker_plugin(name)


class _PatientExecutor(Executor):
    """Dask's own executor fails a task whose worker dies just as its result is fetched."""

    def __init__(self, executor: ClientExecutor) -> None:
        self._submit = partial(executor._client.submit, **executor._kwargs)

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        remote, own = self._submit(fn, *args, **kwargs), Future()

        def finish(remote: Any) -> None:
            if own.set_running_or_notify_cancel():
                try:
                    own.set_result(remote.result())
                except BaseException as error:
                    own.set_exception(error)

        own.add_done_callback(lambda own: remote.cancel() if own.cancelled() else None)
        remote.add_done_callback(finish)
        return own


class _Delivery(WorkerPlugin):
    def __init__(self, parcel: parcels.Parcel) -> None:
        self.parcel = parcel

    def setup(self, worker: Any) -> None:
        parcels.delivered[self.parcel.token] = self.parcel.data

    def teardown(self, worker: Any) -> None:
        parcels.delivered.pop(self.parcel.token, None)
