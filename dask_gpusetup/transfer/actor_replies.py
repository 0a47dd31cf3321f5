"""Holding back an actor's reply until the GPU has written the arrays in it.

Dask serializes a reply at once, and waits for the default stream at most.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Worker
from distributed.comm.utils import OFFLOAD_THRESHOLD
from distributed.protocol import to_serialize
from distributed.sizeof import safe_sizeof

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.spill import fences
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.search import find, sample_for_device_values


@contextmanager
def fencing_actor_replies(worker: Worker, store: DeviceStore) -> Iterator[None]:
    """Within a block, a reply with device data waits for the work queued before it."""

    async def answer(stock: Any, **message: Any) -> Any:
        reply = stock(**message)
        if inspect.isawaitable(reply):
            reply = await reply
        value = reply["result" if "result" in reply else "exception"].data
        try:
            if await _has_device_data(value, store):
                await store.in_thread(fences.upcoming().wait)
        except Exception as error:  # the caller would wait for ever if this raised
            return {"status": "error", "exception": to_serialize(error)}
        return reply

    with (
        patched(worker.handlers, "actor_execute", answer),
        patched(worker.handlers, "actor_attribute", answer),
    ):
        yield


async def _has_device_data(value: object, store: DeviceStore) -> bool:
    if (leaves := sample_for_device_values(value)) is not None:
        return bool(leaves)
    # Leave the event loop only where Dask would: the actor's next call may run
    # meanwhile, and change the value.
    if OFFLOAD_THRESHOLD and safe_sizeof(value) > OFFLOAD_THRESHOLD:
        return bool(await store.in_thread(find, value))
    return bool(find(value))
