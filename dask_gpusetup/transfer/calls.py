"""Device data in the arguments and the replies of actors and of ``Client.run``.

Dask would copy both on the event loop, in a form that needs a GPU at the other end. It
would also serialize a reply without waiting for any stream but the default one.
"""

from __future__ import annotations

import inspect
import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Worker
from distributed.comm.utils import OFFLOAD_THRESHOLD
from distributed.core import error_message
from distributed.protocol import to_serialize
from distributed.sizeof import safe_sizeof

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.spill import fences
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.search import find, sample_for_device_values
from dask_gpusetup.spill.undecoded import UndecodedValue
from dask_gpusetup.transfer.delivery import Call
from dask_gpusetup.transfer.encoder import Recipient, encode
from dask_gpusetup.transfer.requests import undecoded
from dask_gpusetup.transfer.sending import OutgoingValue, has_device_data

#: Dask's ``run`` takes only pickles, so it gets one that fetches the decoded arguments
#: from here.
_ready: dict[int, Any] = {}
_numbers = itertools.count()


@contextmanager
def answering_calls(worker: Worker, store: DeviceStore) -> Iterator[None]:
    """Within a block, copy the device data of calls and replies off the event loop."""

    async def decoded(value: Any) -> Any:
        if type(value) is not UndecodedValue:  # only device values are undecoded
            return value
        return await store.in_thread(store.loader.decode, value)

    async def outgoing(value: Any) -> Any:
        if worker.address.startswith("inproc"):  # nothing is serialized
            await store.in_thread(fences.upcoming().wait)
            return to_serialize(value)
        encoded = await store.in_thread(encode, value, {}, Recipient(), store, True)
        return to_serialize(OutgoingValue(encoded, None))

    async def actor(stock: Any, **message: Any) -> Any:
        try:
            if args := message.get("args"):
                message["args"] = [await decoded(value) for value in args]
            if kwargs := message.get("kwargs"):
                message["kwargs"] = {k: await decoded(kwargs[k]) for k in kwargs}
            reply = stock(**message)
            if inspect.isawaitable(reply):
                reply = await reply
            name = "result" if "result" in reply else "exception"
            if store.has_gpu and await _has_any_device_data(reply[name].data, store):
                reply[name] = await outgoing(reply[name].data)
        except Exception as error:  # the caller would wait for ever if this raised
            return {"status": "error", "exception": to_serialize(error)}
        return reply

    async def run(stock: Any, comm: Any, **message: Any) -> Any:
        numbers = []
        try:
            for name in filter(message.get, ("args", "kwargs")):
                header = {"serializer": "pickle", "writeable": ()}
                if value := undecoded(header, [message[name]]):
                    numbers.append(number := next(_numbers))
                    _ready[number] = await decoded(value)
                    message[name] = pickle.dumps(Call(_take, number))
            reply = await stock(comm, **message)
            result = reply["result"].data if "result" in reply else None
            if store.has_gpu and has_device_data(result):
                reply["result"] = await outgoing(result)
        except Exception as error:  # a value's own pickling may raise anything
            return error_message(error)
        finally:
            for number in numbers:
                _ready.pop(number, None)
        return reply

    with (
        patched(worker.handlers, "actor_execute", actor),
        patched(worker.handlers, "actor_attribute", actor),
        patched(worker.handlers, "run", run, expects="comm args kwargs"),
    ):
        yield


def _take(number: int) -> Any:
    return _ready.pop(number)


async def _has_any_device_data(value: object, store: DeviceStore) -> bool:
    if (leaves := sample_for_device_values(value)) is not None:
        return bool(leaves)
    # Leave the event loop only where Dask would: the actor's next call may run
    # meanwhile, and change the value.
    if OFFLOAD_THRESHOLD and safe_sizeof(value) > OFFLOAD_THRESHOLD:
        return bool(await store.in_thread(find, value))
    return bool(find(value))
