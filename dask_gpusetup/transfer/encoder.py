"""Turning a value that holds device data into a header and frames on the host.

The value is pickled, so that any object can hold the data, and aliases and cycles
survive. Device values, and host values that Dask has a serializer for, are left out of
that pickle and follow it as *parts*, each a call of a function in `decoder`.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
from dask.utils import typename
from distributed.protocol import serialize, to_serialize
from distributed.protocol.serialize import check_dask_serializable
from distributed.utils import ensure_memoryview

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill import captures, fences, undecoded
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.device_type import DeviceType, HostCopy
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.libraries.torch import TorchTensor
from dask_gpusetup.spill.registry import device_type
from dask_gpusetup.spill.search import ATOMS, find
from dask_gpusetup.spill.spilled_value import may_use_gpu
from dask_gpusetup.spill.undecoded import (
    DEVICE_FRAMES,
    PLACES,
    UndecodedValue,
    out_of_band,
)
from dask_gpusetup.transfer import decoder, subclasses, torch_pickling
from dask_gpusetup.transfer.blocks import Blocks, travelling_call
from dask_gpusetup.transfer.delivery import ONLY_ARRAYS, Call

_COLLECTIONS = (dict, list, set, tuple)
NEEDS_GPU = "gpusetup-needs-gpu"
#: Header key: the total size of the device arrays.
_DEVICE_BYTES = "gpusetup-device-bytes"
_LEFT_TO_DASK = "A device value is left to Dask's own serializers"


@dataclass(frozen=True)
class Recipient:
    #: A worker's address, or None for a client.
    who: str | None = None
    #: True only if the recipient was asked, and has confirmed it.
    has_gpu: bool = False
    #: Whether device frames can go to it as they are, as over UCX.
    direct: bool = False
    #: Dask's families of serializers that it accepts.
    serializers: Sequence[str] = ("cuda", "dask", "pickle")
    #: Whether it can read this process's shared memory.
    is_neighbour: bool = False


def encode(
    value: Any,
    written: Mapping[Span, Fence],
    to: Recipient,
    store: DeviceStore,
    is_whole: bool,
) -> UndecodedValue:
    """Serialize ``value`` for the recipient ``to``. Raise if that cannot be done.

    Unless ``is_whole``, the value has `HostCopy` objects for its spilled arrays. This
    first waits for ``written``, the fence after the last write to each allocation.
    """
    families = [name for name in to.serializers if name != "cuda"]
    try:
        # A value that is all on the host can be sent even if the GPU has failed.
        with copies.worker_context if wait_for(value, written) else nullcontext():
            try:
                encoder = _Encoder(to, families, store, False)
                call = encoder.encode(value, written)
            except Exception:
                # As Dask does when pickling fails, use its serializers at any depth.
                encoder = _Encoder(to, families, store, True)
                call = encoder.encode(value, written)
        header, frames = serialize(call, ["pickle"], on_error="raise")
        header[ONLY_ARRAYS] = encoder.has_only_arrays
        header[DEVICE_FRAMES] = encoder.blocks.among(frames)
        header[_DEVICE_BYTES] = sum(size for _, size in encoder.places)
        if any(position for position, _ in encoder.places):
            header[PLACES] = encoder.places
        if to.has_gpu:
            kinds = (
                item.type if type(item) is HostCopy else k for k, item in find(value)
            )
            header[NEEDS_GPU] = any(kind.has_host_form for kind in kinds)
    except Exception as error:  # Dask's serializers may take what pickle does not
        is_dead = isinstance(error, copies.CopyError) and driver.context_fault()
        if is_dead or not is_whole:
            raise
        try:
            header, frames = serialize(to_serialize(value), families, on_error="raise")
        except Exception:
            raise error from None  # Dask's error names only the outer type
        store.faults.report(_LEFT_TO_DASK, error)
    # Wrap each frame: `ensure_memoryview` may leave a `PickleBuffer` of a memoryview
    # behind it, on which Python 3.11's cycle collector crashes.
    frames = [out_of_band(ensure_memoryview(frame)).raw() for frame in frames]
    return UndecodedValue(pickle.dumps(header), frames)


def device_bytes(value: UndecodedValue) -> int:
    """How many of its bytes are device data. Without a count of ours, all are."""
    total = value.__sizeof__()
    # Arrays that share memory are each counted, but sent once.
    return int(min(total, pickle.loads(value.header).get(_DEVICE_BYTES, total)))


def needs_gpu(value: UndecodedValue) -> bool:
    """Whether the value lacks the host form (pandas for cuDF) for a CPU peer."""
    return bool(pickle.loads(value.header).get(NEEDS_GPU))


def wait_for(value: Any, written: Mapping[Span, Fence]) -> bool:
    """Wait until a value's device data can be read. Return False if it has none."""
    leaves = [leaf for leaf in find(value) if type(leaf[1]) is not HostCopy]
    for fence in set(written.values()) or ([fences.upcoming()] if leaves else ()):
        fence.wait()
    if may_use_gpu(leaves):
        captures.wait()
    return bool(leaves or written)


def failure(error: Exception) -> tuple[dict[str, Any], list[Any]]:
    """Return a header and frames that Dask deserializes by raising `TypeError`."""
    text = f"Could not serialize a device value: {type(error).__name__}: {error}"
    return {"serializer": "error"}, [text.encode()]


def _is_array(item: Any, part: Call | tuple[HostCopy, Any]) -> bool:
    """Whether a part is rebuilt by the code of an array library alone."""
    if isinstance(part, tuple):
        return bool(part[0].type.module or part[0].type.has_host_form)
    if typename(type(item)) == "numpy.ndarray":
        return not item.dtype.hasobject
    return type(item) is bytes


class _Encoder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, to: Recipient, families: list[str], store: DeviceStore, everywhere: bool
    ) -> None:
        self._file = io.BytesIO()
        self._buffers: list[Any] = []
        super().__init__(self._file, 5, buffer_callback=self._buffers.append)
        self._to = to
        self._families = families
        self._store = store
        self._everywhere = everywhere
        self._host_parts: set[int] = set()
        #: By identity: each part's position and the object, which is kept alive.
        self._positions: dict[int, tuple[int, Any]] = {}
        self._parts: list[Call | tuple[HostCopy, Any]] = []
        #: After `encode`: what the header is to have under `PLACES`.
        self.places: list[tuple[int, int]] = []
        #: After `encode`: what it is to have under `ONLY_ARRAYS`.
        self.has_only_arrays = True

    def encode(self, value: Any, written: Mapping[Span, Fence]) -> Call:
        self._find_host_parts(value)
        self.dump(value)
        leaves = [part for part in self._parts if isinstance(part, tuple)]
        blocks = self.blocks = Blocks(
            [leaf for leaf, _ in leaves],
            written,
            self._store.buffers,
            self._to.is_neighbour,
        )
        self.places = [(leaf.position, blocks.size(leaf)) for leaf, _ in leaves]
        parts = [blocks.call(*p) if isinstance(p, tuple) else p for p in self._parts]
        return travelling_call(
            decoder.unpickle, self._file.getvalue(), self._buffers, parts
        )

    def reducer_override(self, item: Any) -> Any:
        self.has_only_arrays = False  # pickle does not ask about built-in values
        return torch_pickling.reduce(item) or super().reducer_override(item)

    def persistent_id(self, item: Any) -> tuple[int, dict[str, Any] | None] | None:
        """Return a part's position, and attributes to set on it; None for no part."""
        if id(item) in self._positions:
            return self._positions[id(item)][0], None
        if type(item) in ATOMS and id(item) not in self._host_parts:
            return None
        part: Call | tuple[HostCopy, Any] | None = None
        kind = device_type(item)
        family = subclasses.own_family(type(item)) if kind else None
        if kind and not (family or kind.is_pickled(item)):
            part = self._split(kind, item)
        elif (
            family == "dask"
            or id(item) in self._host_parts
            or (self._everywhere and self._is_for_dask(item) and not find(item))
        ):
            with suppress(TypeError):  # pickle takes some values that Dask refuses
                header, frames = serialize(item, self._families, on_error="raise")
                buffers = [out_of_band(ensure_memoryview(f)) for f in frames]
                part = travelling_call(undecoded.decode, header, buffers)
        if part is None:
            return None
        self.has_only_arrays &= _is_array(item, part)
        self._positions[id(item)] = len(self._parts), item
        self._parts.append(part)
        # A tensor's attributes go in the pickle, since they may hold other parts.
        if isinstance(part, tuple) and isinstance(part[0].type, TorchTensor):
            return len(self._parts) - 1, part[0].description[-1]
        return len(self._parts) - 1, None

    def _split(self, kind: DeviceType, item: Any) -> tuple[HostCopy, Any] | None:
        """Return a device value's frames and its host form; None to pickle it."""
        if type(item) is HostCopy:
            return item, None
        try:
            gpu = self._store.tier.ledger.gpu_of(kind, item)
            with copies.on_gpu(gpu.ordinal):
                item = kind.to_send(item)
                host_form = None if self._to.has_gpu else kind.host_form(item)
                return HostCopy(kind, *kind.split(item), gpu.position), host_form
        except Exception as error:  # the library's own pickling may still work
            self._store.faults.report("A device value is left to pickle", error)
            return None

    def _find_host_parts(self, value: Any) -> None:
        """Note the items of collections that Dask would not send as a pickle."""
        pending, seen = [value] if type(value) in _COLLECTIONS else [], {id(value)}
        for collection in pending:
            for item in collection.values() if type(collection) is dict else collection:
                if type(item) in ATOMS and type(item) is not bytes:
                    continue
                if not find(item):
                    if self._is_for_dask(item):
                        self._host_parts.add(id(item))
                elif type(item) in _COLLECTIONS and id(item) not in seen:
                    seen.add(id(item))
                    pending.append(item)

    def _is_for_dask(self, item: Any) -> bool:
        ahead = self._families[: self._families.index("pickle")]
        return check_dask_serializable(item) if ahead == ["dask"] else bool(ahead)
