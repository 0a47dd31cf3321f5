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
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.protocol import Serialized, msgpack, to_serialize
from distributed.system import MEMORY_LIMIT

from dask_gpusetup.compat.remote import FunctionSource, run_remotely
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.array_interface import Span, extent, overlapping
from dask_gpusetup.spill.device_store import DeviceStore, intercepted
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.host_buffers import SMALL
from dask_gpusetup.spill.search import find, sample_for_device_values
from dask_gpusetup.spill.stored_value import StoredValue
from dask_gpusetup.spill.strided_array import StridedArray
from dask_gpusetup.spill.undecoded import UndecodedValue
from dask_gpusetup.transfer import delivery, shared_memory
from dask_gpusetup.transfer.encoder import (
    Recipient,
    device_bytes,
    encode,
    failure,
    needs_gpu,
    wait_for,
)
from dask_gpusetup.transfer.no_gpu import has_gpu_off_the_loop
from dask_gpusetup.transfer.readiness import may_be_written_elsewhere, wait_until_ready

#: How long a peer has to say whether it has a GPU, and how soon one that did not say
#: is asked again, in seconds.
_ANSWER_TIMEOUT = 10
_ASK_AGAIN_AFTER = 60
#: How long, in seconds, an unconfirmed send of device frames counts as holding memory
#: that a task should wait for.
_CONFIRM_TIMEOUT = 60
_NO_ANSWER = (
    "A peer does not say whether it has a GPU, so device values reach it through the "
    "host until it does"
)
_WAITS = (
    "Sending %r waits for the GPU, to finish the work that was queued when that result "
    "was made. If this includes a collective that needs the result, synchronize its "
    "stream in the task that queues it, and use one thread for each worker."
)
_NO_HOST_FORM = (
    "A spilled value cannot return to the GPU to be converted, so it is sent in a "
    "form that needs a GPU"
)


def sending_from(worker: Worker, store: DeviceStore) -> AbstractContextManager[None]:
    """Within a block, send device values so that peers with no GPU can read them."""
    # Whether each peer has a GPU, and when that answer expires. The key is the
    # connection, since another kind of worker may take over an address.
    answers: weakref.WeakKeyDictionary[Comm, tuple[bool, float]]
    answers = weakref.WeakKeyDictionary()
    runtime = WorkerRuntime.of(worker)
    # Dask's thresholds for spilling and for pausing are a tenth of the limit apart.
    memory = worker.memory_manager.memory_limit or MEMORY_LIMIT
    lender = shared_memory.Lender(store.buffers, memory // 10)

    async def has_gpu(comm: Comm, peer: str) -> bool:
        if comm not in answers or answers[comm][1] < time.monotonic():
            ask = run_remotely(worker.rpc(peer).run, has_gpu_off_the_loop)
            try:
                answers[comm] = await asyncio.wait_for(ask, _ANSWER_TIMEOUT), math.inf
            except Exception as error:  # also the peer's; the host form is safe
                store.faults.report(_NO_ANSWER, error, peer)
                answers[comm] = False, time.monotonic() + _ASK_AGAIN_AFTER
        return answers[comm][0]

    async def get_data(
        stock: Any, comm: Comm, keys: Collection[Key], **options: Any
    ) -> Any:
        who, scheme = options.get("who"), comm.peer_address.partition("://")[0]
        if scheme == "inproc":  # nothing is serialized
            spilled = list(filter(store.is_spilled, keys))
            # Held here, they stay on the device until Dask has read them.
            _ = spilled and await store.in_thread(list, map(store.get, spilled))
            return await stock(comm, keys=keys, **options)
        is_ucx = scheme.startswith("ucx")
        # Ask whether the receiver has a GPU only if that changes what is sent.
        asks = (is_ucx or "cudf" in sys.modules) and who
        asks = asks and any(map(store.is_device_value, keys))
        gpu = bool(who and asks and await has_gpu(comm, who))
        families = options.get("serializers") or Recipient.serializers
        if not is_ucx:
            families = [name for name in families if name != "cuda"]
        is_neighbour = shared_memory.neighbourhood() in keys
        to = Recipient(who, gpu, gpu and "cuda" in families, families, is_neighbour)
        reply = _Reply(comm, store, to, runtime, loan := shared_memory.Loan(lender))
        token = intercepted.set({k: functools.partial(reply.value_of, k) for k in keys})
        try:
            return await stock(reply, keys=keys, **options)
        finally:
            intercepted.reset(token)
            reply.release()
            loan.end()

    return runtime.replies.adding(Stage.SPILL, get_data)


def sent_through_host(worker: Worker) -> dict[str, int]:
    """The bytes of device data that went out as host bytes, by receiving worker."""
    store = worker.data
    return dict(store.sent_through_host.data) if isinstance(store, DeviceStore) else {}


class _Reply:
    """Wraps a comm, and puts device values into Dask's reply as that is written.

    Dask reads the values on the event loop, so there it gets only placeholders.
    """

    def __init__(
        self,
        comm: Comm,
        store: DeviceStore,
        to: Recipient,
        runtime: WorkerRuntime,
        loan: shared_memory.Loan,
    ) -> None:
        self._comm = comm
        self._runtime = runtime
        self._store = store
        self._to = to
        self._loan = loan
        self._postponed: list[Key] = []
        self._timer: asyncio.TimerHandle | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    def value_of(self, key: Key) -> Any:
        store = self._store
        if not store.device_keys([key]):
            value = store[key]
            if not (store.has_gpu and has_device_data(value)):
                return value
        self._postponed.append(key)
        return None

    async def write(self, message: dict[str, Any], **options: Any) -> Any:
        if self._postponed:
            self._store.sends.add(self)
            with self._runtime.gate.warning_if_slow(_WAITS % (self._postponed[0],)):
                nbytes = await self._store.in_thread(self._fill_in, message)
            if nbytes and (who := self._to.who):
                sent = self._store.sent_through_host
                sent[who] = sent.pop(who, 0) + nbytes
            # Only device frames hold memory from here on, and a reader may stall.
            delay = _CONFIRM_TIMEOUT if self._to.direct else 0
            self._timer = asyncio.get_running_loop().call_later(delay, self.release)
        return await self._comm.write(message, **options)

    def release(self) -> None:
        """Tell tasks that are short of device memory to stop waiting for this reply."""
        if self._timer:
            self._timer.cancel()
        if self in self._store.sends:
            self._store.sends.remove(self)
            self._runtime.gate.notify()

    def _fill_in(self, message: dict[str, Any]) -> int:
        """Put the device values in; return the device bytes that are on the host."""
        data, encoded = message["data"], {}
        for key in self._postponed:
            try:
                data[key] = to_serialize(value := outgoing(self._store, self._to, key))
                if type(value) is OutgoingValue:
                    encoded[key] = value.encoded
            except Exception as error:  # a value's own pickling may raise anything
                # A peer looks elsewhere for a key that a reply leaves out.
                if key not in self._store:
                    del data[key]
                elif self._runtime.is_doomed():
                    raise OSError("the worker's GPU context is dead") from error
                else:  # raising would leave the tasks that wait for the value waiting
                    data[key] = Serialized(*failure(error))
        nbytes = sum(map(device_bytes, encoded.values()))
        is_worth_lending = self._to.is_neighbour and nbytes >= SMALL
        if is_worth_lending and (loan := self._loan.lend(encoded)):
            message[shared_memory.LOAN] = loan
            data.update({key: None for key, *_ in loan["values"]})
        return nbytes


class OutgoingValue:
    """Unpickles as the value, on the receiver's GPU or else on its host."""

    def __init__(self, encoded: UndecodedValue, who: str | None) -> None:
        self.encoded = encoded
        self._who = who

    def __sizeof__(self) -> int:
        return self.encoded.__sizeof__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        code = pickle.dumps(FunctionSource(delivery.receive))
        return delivery.delivery(code, self._who, self.encoded, protocol)


def outgoing(store: DeviceStore, to: Recipient, key: Key) -> Any:
    """Return what Dask is to serialize for ``key``. This waits for the GPU and disk."""
    takes_pickle = "pickle" in to.serializers
    if takes_pickle and (ready := _from_spilled(store, to, key, is_last_resort=False)):
        return ready
    is_shared = may_be_written_elsewhere(store.tier, key)  # before it is held here
    try:
        value, entry, written = _whole(store, key)
        if type(value) is UndecodedValue:
            lacks_form = store.has_gpu and not to.has_gpu and needs_gpu(value)
            if lacks_form or not takes_pickle:
                value = store.loader.decode(value)
    except Exception as error:  # unspilling failed; try the host copy
        ready = _from_spilled(store, to, key, is_last_resort=True)
        if not (takes_pickle and ready):
            raise
        store.faults.report(_NO_HOST_FORM, error, key)
        return ready
    if type(value) is UndecodedValue:
        return OutgoingValue(value, to.who)
    if entry:
        written = wait_until_ready(entry.ready, written, to.who, is_shared)
    is_device_value = written or store.is_device_value(key)
    if not store.has_gpu or not (is_device_value or has_device_data(value)):
        return value
    # Dask's own frames arrive on the receiver's first GPU, whichever they are from.
    if not takes_pickle or (to.direct and _is_on_first_gpu(store, value)):
        wait_for(value, written)  # Dask waits for the default stream at most
        with suppress(Exception):  # `encode` takes what Dask's serializers cannot
            return _for_dask(value, to.serializers)
    if not takes_pickle:
        return value
    return OutgoingValue(encode(value, written, to, store, True), to.who)


def _from_spilled(
    store: DeviceStore, to: Recipient, key: Key, *, is_last_resort: bool
) -> OutgoingValue | None:
    """Encode a value from its host copy, if it has one that suits the receiver."""
    with store.tier.lock:
        entry = store.tier.entries.get(key)
        if not (entry and entry.spilled) or entry.spilled.has_pickling_hooks:
            return None
        if entry.spilled.links:
            return None
        needs_whole = entry.spilled.has_host_form and not to.has_gpu
        if (needs_whole or (to.direct and entry.is_whole)) and not is_last_resort:
            return None
        snapshot = entry.spilled.snapshot(prefer_host=True)
        position = entry.spilled.positions[key]
        is_shared = any(
            store.tier.ledger.allocations[span] in store.tier.ledger.staying
            for span in snapshot.written
        )
    with snapshot:
        value = snapshot.for_sending()[position]
    written = wait_until_ready(entry.ready, snapshot.written, to.who, is_shared)
    return OutgoingValue(encode(value, written, to, store, False), to.who)


def _whole(
    store: DeviceStore, key: Key
) -> tuple[Any, StoredValue | None, Mapping[Span, Fence]]:
    """Return a value as it is stored, its entry, and each allocation's last fence."""
    tier = store.tier
    while True:
        values = store.loader.read([key], to_change=False)
        with tier.lock:
            entry = tier.entries.get(key)
            if values:
                if entry is not None and entry.value is values[key]:
                    return values[key], entry, tier.written(key, entry)
                return values[key], None, {}
            if entry is None and tier.host.in_memory(key):
                return tier.host.peek(key), None, {}
        if entry is None:
            try:
                return tier.host.peek(key), None, {}
            except (KeyError, FileNotFoundError):
                if key not in tier.entries:  # or else a task has decoded it meanwhile
                    raise


def _is_on_first_gpu(store: DeviceStore, value: object) -> bool:
    tier = store.tier
    if len(tier.accounts) == 1:
        return True
    return not any(gpu.position for gpu in tier.spans_of(find(value)).values())


def has_device_data(value: object) -> bool:
    # Sending costs far more than storing, so a larger sample is affordable here.
    with suppress(Exception):  # a value that cannot be searched is left to Dask
        return bool(sample_for_device_values(value, scan=2**16, budget=2**9))
    return False


def _for_dask(value: Any, serializers: Sequence[str]) -> Any:
    """Return ``value`` marked so that Dask serializes each device value by itself.

    Raise if that would lose a layout or an alias.
    """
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
    # `KeyError` means another kind of container, or a device value that appears twice.
    marked = unsent.pop(id(item)).for_dask(item, serializers)
    if marked is None:
        raise LookupError("Dask cannot send this array as it is")
    return marked
