"""Answering requests for a worker's values.

A value in which no device data is found is handed to Dask as it is.
"""

from __future__ import annotations

import asyncio
import functools
import math
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.protocol import Serialized, msgpack, to_serialize
from distributed.sizeof import safe_sizeof

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.remote import FunctionSource, run_remotely
from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.array_interface import extent, overlapping
from dask_gpusetup.spill.device_store import DeviceStore, sending
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.search import find, sample_for_device_values
from dask_gpusetup.spill.strided_array import StridedArray
from dask_gpusetup.spill.undecoded import UndecodedValue
from dask_gpusetup.transfer import decoder, delivery
from dask_gpusetup.transfer.encoder import Recipient, encode, failure

#: How long a peer has to say whether it has a GPU, and how soon one that did not say
#: is asked again, in seconds.
_ANSWER_TIMEOUT = 10
_ASK_AGAIN_AFTER = 60
_NO_ANSWER = (
    "A peer does not say whether it has a GPU, so device values reach it through the "
    "host until it does"
)
_NO_HOST_FORM = (
    "A spilled value cannot return to the GPU to be converted, so it is sent in a "
    "form that needs a GPU"
)


def sending_from(worker: Worker, store: DeviceStore) -> AbstractContextManager[None]:
    """Within a block, have the worker send device values in a form that suits all."""
    # By connection, since an address may pass to another kind of worker: each peer's
    # answer, and until when it holds.
    answers: weakref.WeakKeyDictionary[Comm, tuple[bool, float]]
    answers = weakref.WeakKeyDictionary()

    async def has_gpu(comm: Comm, peer: str) -> bool:
        if comm not in answers or answers[comm][1] < time.monotonic():
            ask = run_remotely(worker.rpc(peer).run, decoder.has_gpu)
            try:
                answers[comm] = await asyncio.wait_for(ask, _ANSWER_TIMEOUT), math.inf
            except Exception as error:
                store.faults.report(_NO_ANSWER, error, peer)
                answers[comm] = False, time.monotonic() + _ASK_AGAIN_AFTER
        return answers[comm][0]

    async def get_data(
        stock: Any, comm: Comm, keys: Collection[Key], **options: Any
    ) -> Any:
        who, scheme = options.get("who"), comm.peer_address.partition("://")[0]
        if scheme == "inproc":  # nothing is serialized
            return await stock(comm, keys=keys, **options)
        is_ucx = scheme.startswith("ucx")
        # Ask whether the receiver has a GPU only if that changes what is sent.
        asks = (is_ucx or "cudf" in sys.modules) and who
        asks = asks and any(map(store.is_device_value, keys))
        gpu = bool(who and asks and await has_gpu(comm, who))
        families = options.get("serializers") or Recipient.serializers
        if not is_ucx:
            families = [name for name in families if name != "cuda"]
        to = Recipient(who, gpu, gpu and "cuda" in families, families)
        token = sending.set(dict.fromkeys(keys, functools.partial(outgoing, store, to)))
        try:
            return await stock(comm, keys=keys, **options)
        finally:
            sending.reset(token)

    return patched(
        worker.handlers, "get_data", get_data, expects="comm keys who serializers"
    )


class OutgoingValue:
    """Pickles as a value that its receiver rebuilds as well as it can.

    ``encode`` is called only then, which for a large value is off the event loop.
    """

    def __init__(
        self, encode: Callable[[], UndecodedValue], nbytes: int, who: str | None
    ) -> None:
        self._encode = functools.cache(encode)  # Dask may pickle twice
        self._nbytes = nbytes
        self._who = who

    def __sizeof__(self) -> int:
        return self._nbytes

    def __reduce_ex__(self, protocol: Any) -> Any:
        code = pickle.dumps(FunctionSource(delivery.receive))
        return delivery.delivery(code, self._who, self._encode(), protocol)


def outgoing(store: DeviceStore, to: Recipient, key: Key) -> Any:
    """Return what Dask is to serialize for ``key``. Call it under the store's lock."""
    takes_pickle = "pickle" in to.serializers
    spilled = store.spilled_form(key)
    can_send_spilled = spilled and takes_pickle and not spilled.has_pickling_hooks
    if spilled and can_send_spilled:
        is_direct = to.direct and not store.is_spilled(key)
        if not (is_direct or (spilled.has_host_form and not to.has_gpu)):
            return _encoded(store, to, *spilled.for_sending())
    try:
        value = store.read_as_stored(key)
        if type(value) is UndecodedValue and not takes_pickle:
            value = store.decode(value)
    except Exception as error:
        if not store.is_spilled(key):
            raise
        # Raising would leave the tasks that wait for the value waiting.
        if not (spilled and can_send_spilled):
            return Serialized(*failure(error))
        store.faults.report(_NO_HOST_FORM, error, key)
        return _encoded(store, to, *spilled.for_sending())
    if type(value) is UndecodedValue:
        return OutgoingValue(lambda: value, value.__sizeof__(), to.who)
    if not store.has_gpu or not (store.is_device_value(key) or _has_device_data(value)):
        return value
    if to.direct or not takes_pickle:
        with suppress(Exception):
            return _for_dask(value, to.serializers)
    return _encoded(store, to, value) if takes_pickle else value


def _has_device_data(value: object) -> bool:
    # Sending costs far more than storing, so a longer look can be afforded.
    with suppress(Exception):
        return bool(sample_for_device_values(value, scan=2**16, budget=2**9))
    return False


def _encoded(
    store: DeviceStore, to: Recipient, value: Any, spilled_bytes: int | None = None
) -> OutgoingValue:
    work = functools.partial(encode, value, to, store, spilled_bytes is None)
    return OutgoingValue(work, safe_sizeof(value) + (spilled_bytes or 0), to.who)


def _for_dask(value: Any, serializers: Sequence[str]) -> Any:
    """Return ``value`` marked so that Dask serializes each device value by itself.

    Raise if that would lose a layout or an alias.
    """
    copies.wait()  # Dask waits for the default stream at most
    leaves = find(value)
    arrays = [item for kind, item in leaves if isinstance(kind, StridedArray)]
    if len(overlapping(arrays, extent)) < len(arrays):
        raise LookupError("arrays share memory")
    return _marked(value, {id(item): kind for kind, item in leaves}, serializers)


def _marked(item: Any, unsent: dict[int, DeviceType], serializers: Any) -> Any:
    cls = type(item)
    if not find(item):
        return item
    if cls is list or cls is tuple:
        return to_serialize(cls([_marked(i, unsent, serializers) for i in item]))
    if cls is dict:
        msgpack.dumps(list(item))  # Dask would pickle a dict whose keys fail this
        return to_serialize({k: _marked(item[k], unsent, serializers) for k in item})
    # A `KeyError` is for another holder, or for a device value that appears twice.
    marked = unsent.pop(id(item)).for_dask(item, serializers)
    if marked is None:
        raise LookupError("Dask cannot send this array as it is")
    return marked
