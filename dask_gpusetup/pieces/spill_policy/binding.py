"""Put the device store into a worker, and take it out again."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import ExitStack
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.store import replace_store, stock_store
from dask_gpusetup.pieces.spill_policy.admission import admitting
from dask_gpusetup.runtime.periodic import periodically
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill import captures
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.transfer.calls import answering_calls
from dask_gpusetup.transfer.cuda_tensors import pickling_cuda_tensors
from dask_gpusetup.transfer.local_gather import gathering_from
from dask_gpusetup.transfer.receiving import receiving_into
from dask_gpusetup.transfer.rechunking import rechunking_cupy
from dask_gpusetup.transfer.requests import reading_requests
from dask_gpusetup.transfer.sending import sending_from

_MAINTENANCE_SECONDS = 0.25


def with_device_store(options: dict[str, Any]) -> dict[str, Any]:
    """Return a ``Worker``'s keywords, with a device store over its own."""

    def data(worker_local_directory: str) -> MutableMapping[Key, Any]:
        host = stock_store(options, worker_local_directory)
        return host if is_dask_cudas(host) else DeviceStore(host, None)

    return {**options, "data": data}


def bound_store(worker: Worker, has_gpu: bool) -> DeviceStore:
    """Return the worker's device store. If need be, make it and hook it into Dask.

    The hooks are removed when the worker closes, or when the store has handed all its
    values back to Dask's own. That is after the piece's removal if some are spilled.
    """
    store = worker.data
    if not isinstance(store, DeviceStore):
        store = DeviceStore(store, None)
    store.loader.has_gpu = has_gpu
    if store.on_retired is None:
        with ExitStack() as undo:
            undo.callback(setattr, store, "on_retired", None)
            store.serve(WorkerRuntime.of(worker).gate.schedule)
            undo.callback(store.stop_serving)
            if has_gpu:
                undo.enter_context(captures.watching())
                undo.enter_context(admitting(worker, store))
                undo.enter_context(pickling_cuda_tensors())
                undo.enter_context(gathering_from(worker, store))
            undo.enter_context(sending_from(worker, store))
            undo.enter_context(receiving_into(worker))
            undo.enter_context(reading_requests(worker, store))
            undo.enter_context(answering_calls(worker, store))
            undo.enter_context(rechunking_cupy())
            undo.enter_context(
                periodically(worker, "spill", store.maintain, _MAINTENANCE_SECONDS)
            )
            replace_store(worker, store)
            ties = undo.pop_all()
        WorkerRuntime.of(worker).on_close.callback(ties.close)

        def remove() -> None:
            ties.close()
            replace_store(worker, store.host)

        store.on_retired = remove
    return store


def is_dask_cudas(store: object) -> bool:
    return any(cls.__module__.startswith("dask_cuda.") for cls in type(store).__mro__)
