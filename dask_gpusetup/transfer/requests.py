"""Reading the device values in a request to a worker without putting them on the GPU.

Dask deserializes a whole request on the event loop before any handler sees it. All of
a ``scatter`` would then have to fit on the GPU at once, and there would have to be one.
"""

from __future__ import annotations

import asyncio
import functools
import pickle
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import distributed.comm.tcp
from dask.typing import Key
from distributed import Client, Future, Worker
from distributed.comm.utils import OFFLOAD_THRESHOLD
from distributed.protocol import Serialized
from distributed.utils import nbytes, offload

from dask_gpusetup.compat import private
from dask_gpusetup.compat.on_scheduler import ON_DEVICE
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.undecoded import UndecodedValue, decode
from dask_gpusetup.transfer.delivery import ONLY_ARRAYS
from dask_gpusetup.transfer.encoder import NEEDS_GPU
from dask_gpusetup.transfer.no_gpu import is_for_want_of_gpu
from dask_gpusetup.transfer.receiving import redirect_arrays
from dask_gpusetup.transfer.sending import has_device_data
from dask_gpusetup.transfer.signs import libraries_in, parts
from dask_gpusetup.transfer.stock_pickles import StockPickle

#: The requests that carry the user's values, and the fields that hold those.
_FIELDS = {"update_data": ("data",), "actor_execute": ("args", "kwargs")}


@contextmanager
def reading_requests(worker: Worker, store: DeviceStore) -> Iterator[None]:
    """Within a block, these requests have an `UndecodedValue` for each device value.

    A scattered value is stored in that form, on the host, until a task reads it. One
    that a task scatters, or that comes over UCX, WebSockets or ``inproc://``, is on the
    GPU already. It is stored once there is room, or its sender could fill the GPU
    faster than the background spills.
    """
    own_tasks = private(private(worker, "_ongoing_background_tasks"), "_ongoing_tasks")

    async def read(stock: Any, frames: list[Any], **options: Any) -> Any:
        # Each connection to this worker is read by one of its own asyncio tasks.
        if _may_carry_values(frames) and asyncio.current_task() in own_tasks:
            request = await stock(frames, **{**options, "deserialize": False})
            if await _take_in(worker, store, request) and worker.data is store:
                return request
        return await stock(frames, **options)

    async def scatter(stock: Any, client: Client, data: Any, **options: Any) -> Any:
        """A task's own ``scatter`` stores its values on its worker, as they are."""
        if options.get("local_worker") is not worker or not has_device_data(data):
            return await stock(client, data, **options)
        await store.in_thread(store.tasks.make_room_for, data)
        # To hash device data, Dask copies it to the host and back on the event loop.
        futures = await stock(client, data, **{**options, "hash": False})
        await _mark(worker, store.device_keys(_keys_of(futures)))
        return futures

    async def update_data(stock: Any, **message: Any) -> Any:
        if store.has_gpu and has_device_data(message["data"]):
            await store.in_thread(store.tasks.make_room_for, message["data"])
        return stock(**message)

    with (
        patched(distributed.comm.tcp, "from_frames", read, expects="deserialize"),
        patched(Client, "_scatter", scatter, expects="data local_worker hash"),
        patched(worker.handlers, "update_data", update_data, expects="data"),
    ):
        yield


def undecoded(header: dict[str, Any], frames: list[Any]) -> UndecodedValue | None:
    """Wrap a serialized device value so that any process can decode it; else None."""
    if not (libraries := libraries_in(header, frames)):
        return None
    redirect_arrays(header, frames)
    for part, _ in parts(header):
        if part.get("serializer") == "pickle":
            part["serializer"], part["type-serialized"] = "dask", _stock_pickle_type()
            part["sub-header"] = {"writeable": part["writeable"]}
    header[NEEDS_GPU] = "cudf" in libraries
    return UndecodedValue(pickle.dumps(header), frames)


def _may_carry_values(frames: list[Any]) -> bool:
    # The first frame is the message without its serialized values.
    outline = bytes(frames[0]) if len(frames) > 1 else b""
    return any(op.encode() in outline for op in _FIELDS)


async def _take_in(worker: Worker, store: DeviceStore, request: Any) -> bool:
    """Deserialize the host values of a request, if it has device values too."""
    op = request.get("op") if type(request) is dict else None
    fields = {}
    for name in _FIELDS.get(str(op), ()):
        given = request.get(name) or {}
        fields[name] = given if type(given) is dict else dict(enumerate(given))
    on_host, on_device = [], {}
    for values in fields.values():
        for key, value in values.items():
            if type(value) is not Serialized:
                return False
            if kept := undecoded(value.header, value.frames):
                values[key] = on_device[key] = kept
            else:
                on_host.append((values, key))
    if not on_device:
        return False

    def decode_host_values() -> None:
        for values, key in on_host:
            values[key] = decode(values[key].header, values[key].frames)

    size = sum(nbytes(f) for values, key in on_host for f in values[key].frames)
    if OFFLOAD_THRESHOLD and size > OFFLOAD_THRESHOLD:
        await offload(decode_host_values)
    else:
        decode_host_values()
    if op == "actor_execute":
        request["args"] = tuple(fields["args"].values())
    else:
        await store.in_thread(_check, store, on_device.values())
        await _mark(worker, on_device)
    return True


def _check(store: DeviceStore, values: Iterable[UndecodedValue]) -> None:
    """Fail the ``scatter`` of a value that cannot be rebuilt, as Dask does."""
    for value in values:
        try:
            if not pickle.loads(value.header).get(ONLY_ARRAYS):
                store.loader.decode(value)
        except Exception as error:  # a value's own unpickling may raise anything
            if not is_for_want_of_gpu(error):  # or else a GPU worker can fetch it
                traceback.clear_frames(error.__traceback__)  # which hold device memory
                raise


async def _mark(worker: Worker, keys: Iterable[Key]) -> None:
    """Tell the scheduler which keys hold device data, before any task can use them."""
    # The scheduler may be out of reach, or block that handler.
    with suppress(OSError, ValueError):
        for key in keys:
            own = await worker.scheduler.get_metadata(keys=[key], default={})
            if type(own) is dict:  # or else the mark would replace the user's value
                await worker.scheduler.set_metadata(keys=[key, ON_DEVICE], value=True)


def _keys_of(futures: Any) -> list[Key]:
    if isinstance(futures, dict):
        return list(futures)
    return [futures.key] if isinstance(futures, Future) else [f.key for f in futures]


@functools.cache
def _stock_pickle_type() -> bytes:
    return pickle.dumps(FunctionSource(StockPickle))
