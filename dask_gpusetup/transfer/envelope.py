"""Values on their way to a worker or client that may have no GPU."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, SupportsIndex

from dask.utils import typename
from distributed.protocol import serialize
from distributed.sizeof import safe_sizeof
from distributed.utils import ensure_memoryview

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill import containers
from dask_gpusetup.spill.array_interface import is_device_frame
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.host_buffers import HostBuffers
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.transfer import arrival
from dask_gpusetup.transfer.parcel import Parcel, load, own_arrival

#: What takes the letters for each of this process's workers, by address. The `arrival`
#: of every release looks here, so this name and that of the module must stay.
RECEIVERS: dict[str, Callable[[arrival.Letter], object]] = {}


@dataclass(frozen=True)
class Recipient:
    #: A worker's address, or None for a client.
    who: str | None = None
    #: True only if it has said so.
    has_gpu: bool = False
    #: Whether the connection carries device memory, as UCX does.
    direct: bool = False


def letter_of(value: Any, name: str, holds_device_data: bool) -> arrival.Letter:
    """The letter for a value whose device data, if any, is in parcels."""
    header, frames = serialize(value)
    views = [ensure_memoryview(frame) for frame in frames]
    return *own_arrival(), name, holds_device_data, pickle.dumps(header), views


class Sealed:
    """A value as it was received. It can be opened, or sent on with nothing lost."""

    def __init__(self, letter: arrival.Letter) -> None:
        self.letter = letter
        self.holds_device_data = letter[3]
        self.nbytes = sum(memoryview(frame).nbytes for frame in letter[5])

    def open(self) -> Any:
        return load(*self.letter[:2]).unpack(self.letter)

    def __sizeof__(self) -> int:
        return self.nbytes

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Sealed, (arrival.with_frames_to_pickle(self.letter, int(protocol)),)


class Envelope:
    """Pickles as a letter that its receiver opens as well as it can.

    ``seal`` is called only then, which for a large value is off the event loop.
    """

    def __init__(
        self, seal: Callable[[], arrival.Letter], nbytes: int, to: Recipient
    ) -> None:
        self._seal = functools.cache(seal)  # Dask may pickle twice
        self._nbytes = nbytes
        self._to = to

    def __sizeof__(self) -> int:
        return self._nbytes

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return arrival.reduction(self._seal(), self._to.who, int(protocol))


class Packer:
    """Puts values in envelopes. ``lock`` guards ``buffers``."""

    def __init__(self, buffers: HostBuffers, lock: Any, faults: FaultLog) -> None:
        self._buffers = buffers
        self._lock = lock
        self._faults = faults

    def wrap(self, value: Any, leaves: containers.Leaves | None, to: Recipient) -> Any:
        """What to send for a whole value, given what a glance at it found."""
        if type(value) is Sealed:
            return Envelope(lambda: value.letter, value.nbytes, to)
        if to.direct and to.has_gpu and all(kind.direct for kind, _ in leaves or ()):
            return value
        if not leaves and containers.is_plain(value):
            return value
        if leaves is None:
            # Pickling costs far more than storing, so a longer look can be afforded.
            with suppress(Exception):
                leaves = containers.glance(value, sample=2**14, budget=2**9)
        seal = functools.partial(self._seal, value, type(value), leaves, False, to)
        return Envelope(seal, safe_sizeof(value), to)

    def wrap_spilled(self, outline: Any, cls: type, nbytes: int, to: Recipient) -> Any:
        """What to send for a value whose spilled leaves are parcels already."""
        leaves = containers.find(outline)
        seal = functools.partial(self._seal, outline, cls, leaves, True, to)
        return Envelope(seal, nbytes + safe_sizeof(outline), to)

    def _seal(
        self,
        value: Any,
        cls: type,
        leaves: containers.Leaves | None,
        has_parcels: bool,
        to: Recipient,
    ) -> arrival.Letter:
        try:
            if leaves:
                parcels = {id(i): self._parcel(kind, i, to) for kind, i in leaves}
                value = containers.substitute(value, lambda i: parcels.get(id(i), i))
        except Exception as error:
            self._faults.report("A value is left to Dask's own serializers", error)
        return letter_of(value, typename(cls), has_parcels or bool(leaves))

    def _parcel(self, kind: DeviceType, item: Any, to: Recipient) -> Parcel:
        copies.wait()
        with driver.current_context():
            item = kind.to_send(item)
            host_form = None if to.has_gpu else kind.host_form(item)
            description, frames = kind.split(item)
        copies.wait()  # splitting may have queued copies of its own
        return kind.parcel(description, list(map(self._read, frames)), host_form)

    def _read(self, frame: Any) -> tuple[DeviceType | None, memoryview]:
        if not is_device_frame(frame):
            return None, ensure_memoryview(frame)
        owner = frame_type(frame)
        address, nbytes = owner.locate(frame)
        with self._lock:
            view = self._buffers.take(nbytes).view
        if nbytes:
            copies.to_host(view, address)
        return owner, view
