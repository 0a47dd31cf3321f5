"""Where a task's inputs are among its worker's GPUs, and bringing them onto one."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.protocol import serialize

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.device_type import DeviceType, HostCopy
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.libraries.jax import JaxArray
from dask_gpusetup.spill.search import find, sample_for_device_values
from dask_gpusetup.spill.undecoded import PLACES, UndecodedValue
from dask_gpusetup.transfer.encoder import Recipient, _Encoder, wait_for


async def locate(worker: Worker, keys: Sequence[Key]) -> Counter[int | None]:
    """Return the bytes of these values by the GPU that they are on, or will come to.

    Under None are the values that have arrived and name no GPU.
    """
    store: Any = worker.data
    if not isinstance(store, DeviceStore):
        return _search(getattr(getattr(store, "fast", None), "d", store), keys)
    sizes = store.loader.bytes_of([key for key in keys if store.is_device_value(key)])
    found: Counter[int | None] = Counter({a.ordinal: n for a, n in sizes.items()})
    for key in _arrived(store, keys):
        if store.tier.host.in_memory(key):
            found.update(_places(store, key))
        else:
            found.update(await store.in_thread(_places, store, key))
    return found


def _search(values: Any, keys: Sequence[Key]) -> Counter[int | None]:
    """As `locate`, on a worker whose store keeps no account of device memory."""
    found: Counter[int | None] = Counter()
    for key in keys if type(values) is dict else ():
        with suppress(Exception):  # a value's own code may raise anything
            for kind, item in sample_for_device_values(values.get(key)) or ():
                for span in kind.allocations(item):
                    found[kind.ordinal(item, span)] += span[1]
    return found


def _arrived(store: DeviceStore, keys: Sequence[Key]) -> list[Key]:
    return [key for key in keys if key in store.tier.undecoded]


def _places(store: DeviceStore, key: Key) -> Counter[int | None]:
    """Where a value that has arrived is to go. Empty if it has been decoded."""
    found: Counter[int | None] = Counter()
    with suppress(Exception):  # reading it for the task meets that again
        if type(value := store.tier.host.peek(key)) is UndecodedValue:
            places = pickle.loads(value.header).get(PLACES)
            for position, nbytes in places or [(None, value.__sizeof__())]:
                is_absent = position and position >= len(store.tier.accounts)
                found[0 if is_absent else position] += nbytes
    return found


def decode_on(store: DeviceStore, keys: Sequence[Key], ordinal: int) -> None:
    """Put the values that have arrived, and name no GPU, on this one."""
    for key in _arrived(store, keys):
        if None in _places(store, key):
            with copies.on_gpu(ordinal):
                store.loader.read_undecoded(key)


def elsewhere(store: DeviceStore, keys: Sequence[Key], ordinal: int) -> list[Key]:
    """Those of ``keys`` whose values lie on one GPU each, which is not this one."""
    homes = {key: {a.ordinal for a in store.loader.bytes_of([key])} for key in keys}
    return [key for key, on in homes.items() if len(on) == 1 and ordinal not in on]


def copy_to(store: DeviceStore, key: Key, value: Any, ordinal: int) -> Any:
    """Return a copy of a stored value on another GPU, as if a peer had sent it.

    It goes through the host, since some hosts lose data in copies between GPUs.
    """
    # JAX pays no heed to the current device, and moves its arrays by rules of its own.
    if any(isinstance(kind, JaxArray) for kind, _ in find(value)):
        return value
    with store.tier.lock:
        entry = store.tier.entries.get(key)
        written = store.tier.written(key, entry) if entry else {}
    try:
        with copies.worker_context:
            wait_for(value, written)
            encoder = _EncoderForGPU(store, ordinal)
            header, frames = serialize(
                encoder.encode(value, written), ["pickle"], on_error="raise"
            )
        header[PLACES] = encoder.places
        return store.loader.decode(UndecodedValue(pickle.dumps(header), frames))
    except Exception as error:  # a value's own pickling may raise anything
        if is_out_of_memory(error):
            raise
        store.faults.report("An input cannot be copied to its task's GPU", error, key)
        return value


class _EncoderForGPU(_Encoder):
    """Labels every array as being from one GPU, on which it is then rebuilt."""

    def __init__(self, store: DeviceStore, ordinal: int) -> None:
        super().__init__(Recipient(has_gpu=True), ["dask", "pickle"], store, False)
        self._ordinal = ordinal

    def _split(self, kind: DeviceType, item: Any) -> tuple[HostCopy, Any] | None:
        if part := super()._split(kind, item):
            part[0].position = self._ordinal
        return part
