"""Fetching values so that one which cannot be rebuilt fails only the tasks that use it.

Dask deserializes a whole reply as it reads it, and after an error the tasks wait for
ever. So the reply is read undecoded, and each value is deserialized here.

Whatever a worker stores counts as a replica, for which Dask may drop the original. So
a value that fails is left out of the reply, and never stored.
"""

from __future__ import annotations

import functools
import pickle
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, cast

import distributed.worker
from dask.typing import Key
from distributed import Worker
from distributed.comm import get_address_host
from distributed.comm.utils import OFFLOAD_THRESHOLD
from distributed.protocol import Serialized
from distributed.utils import nbytes, offload

from dask_gpusetup.compat import fetches
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.undecoded import DEVICE_FRAMES, UndecodedValue, decode
from dask_gpusetup.transfer.connection import UndecodingPool
from dask_gpusetup.transfer.decoder import StockArray
from dask_gpusetup.transfer.delivery import ONLY_ARRAYS
from dask_gpusetup.transfer.no_gpu import is_for_want_of_gpu

#: For each of this process's workers, by address: the class that keeps a device value
#: serialized. `delivery.receive` looks here while a value is unpickled.
RECEIVERS: dict[str, type[UndecodedValue]] = {}
#: How the name of each array type ends, and the module that rebuilds it.
_ARRAYS = {"cupy.ndarray": "cupy", ".DeviceNDArray": "numba.cuda"}
_ARRAY_NAMES = tuple(_ARRAYS)
_NOT_RECEIVED = "A value cannot be received, so it stays on the worker that has it"


@contextmanager
def receiving_into(receiver: Worker) -> Iterator[None]:
    """Within a block, deserialize each value that the worker fetches by itself."""

    async def fetch(
        stock: Any, rpc: Any, keys: Collection[Key], worker: str, **options: Any
    ) -> Any:
        if rpc is not receiver.rpc:
            return await stock(rpc, keys, worker, **options)
        store = cast(DeviceStore, receiver.data)
        # A worker that restricts its deserializers must not decode a value later.
        is_near = get_address_host(worker) == get_address_host(receiver.address)
        pool = (
            rpc
            if rpc.deserializers
            else UndecodingPool(rpc, store if is_near else None)
        )
        if worker.startswith("ucx") and store.tier.ledger.device_bytes:
            # UCX allocates on the GPU as it reads, on the event loop.
            await store.in_thread(
                store.tasks.make_room, fetches.incoming_bytes(receiver)
            )
        reply = await stock(pool, keys, worker, **options)
        data = reply.get("data", {})
        frames = (f for v in data.values() if type(v) is Serialized for f in v.frames)
        if OFFLOAD_THRESHOLD and sum(map(nbytes, frames)) > OFFLOAD_THRESHOLD:
            await offload(_decode_all, data)
        else:
            _decode_all(data)
        doubtful = {
            key: fetches.is_awaited(receiver, key)
            for key, value in data.items()
            if type(value) is UndecodedValue
            and not pickle.loads(value.header).get(ONLY_ARRAYS)
        }
        errors = await store.in_thread(_try, store, data, doubtful) if doubtful else {}
        if errors and not fetches.is_in_flight(receiver, keys, worker):
            # `Worker.gather` asks for ever for a key that is left out. An error ends
            # that, but loses the rest of the reply, so store the rest first.
            receiver.update_data(data)
            raise TypeError(_NOT_RECEIVED) from next(iter(errors.values()))
        for key, error in errors.items():
            fetches.give_up(receiver, key, error)
        return reply

    async def gather(stock: Any, **message: Any) -> Any:
        # Dask reports all keys of a reply as failed, even those that `fetch` stored.
        reply = await stock(**message)
        if "keys" in reply:
            reply["keys"] = [key for key in reply["keys"] if key not in receiver.data]
        return reply

    address, module = receiver.address, distributed.worker
    with (
        patched(module, "get_data_from_worker", fetch, expects="rpc keys worker"),
        patched(receiver.handlers, "gather", gather),
    ):
        RECEIVERS[address] = UndecodedValue
        try:
            yield
        finally:
            del RECEIVERS[address]


def _decode_all(data: dict[Any, Any]) -> None:
    # A thread uses GPU 0 by default, which may not be this worker's.
    with driver.current_context() if driver.own_ordinal() else nullcontext():
        for key, value in data.items():
            if type(value) is Serialized:
                data[key] = _decode(value.header, value.frames)


def _decode(header: dict[str, Any], frames: list[Any]) -> Any:
    """Deserialize a value. Return an `UndecodedValue` for device data, or on error."""
    has_arrays = redirect_arrays(header, frames)
    value = UndecodedValue(pickle.dumps(header), frames)
    with suppress(Exception):  # `_try` retries, with room made on the GPU
        if not has_arrays:
            value = decode(header, frames)
    return value


def _try(
    store: DeviceStore, data: dict[Key, Any], is_awaited: dict[Key, bool]
) -> dict[Key, Exception]:
    """Decode some values of ``data``. Take out those that fail, and return why."""
    errors = {}
    for key, for_task in is_awaited.items():
        try:
            # Until the reply is stored nothing of it can spill, so only one may stay.
            if for_task and store.has_gpu and len(is_awaited) == 1:
                data[key] = store.loader.decode(data[key])
            else:
                store.loader.decode(data[key])
        except Exception as error:  # a value's own unpickling may raise anything
            if not _may_stay_undecoded(store, error, for_task):
                store.faults.report(_NOT_RECEIVED, error, key)
                traceback.clear_frames(error.__traceback__)  # which hold device memory
                errors[key] = error
                del data[key]
    return errors


def _may_stay_undecoded(store: DeviceStore, error: Exception, for_task: bool) -> bool:
    """Whether to store a value although decoding it has failed.

    The error must be due to this worker, and may hide a defect in the value itself. So
    the value is kept only if the worker has a use for it.
    """
    if not store.has_gpu:  # it can pass the value on, as when a GPU worker retires
        return not for_task and is_for_want_of_gpu(error)
    # The task may find room once others end, and is not to blame for a dead context.
    return for_task and (is_out_of_memory(error) or bool(driver.context_fault()))


def redirect_arrays(header: dict[str, Any], frames: Sequence[Any] = ()) -> bool:
    """Have `decoder` rebuild the arrays of a stock sender; say if there are any."""
    if "sub-headers" in header:
        items = header["sub-headers"]
        has_arrays = sum(map(redirect_arrays, items)) > 0
        header[ONLY_ARRAYS] = has_arrays and all(i.get(ONLY_ARRAYS) for i in items)
        return has_arrays
    name = header.get("type")
    if header.get("serializer") != "dask" or not str(name).endswith(_ARRAY_NAMES):
        return False
    module = next(_ARRAYS[end] for end in _ARRAYS if str(name).endswith(end))
    header["sub-header"]["module"] = module
    header["type-serialized"] = _stock_array_type()
    header[ONLY_ARRAYS] = True
    if (
        len(frames) == 1
        and nbytes(frames[0])
        and not any(header.get("compression", ()))
    ):
        header[DEVICE_FRAMES] = [(0, module, 0, nbytes(frames[0]))]
    return True


@functools.cache
def _stock_array_type() -> bytes:
    return pickle.dumps(FunctionSource(StockArray))
