"""A value that has been taken apart."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from dask.typing import Key
from distributed.sizeof import safe_sizeof

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill import containers
from dask_gpusetup.spill.array_interface import is_device_frame
from dask_gpusetup.spill.device_type import DeviceType, HostFrames
from dask_gpusetup.spill.host_buffers import HostBytes
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.ledger import Allocation, Frame, Ledger, Segment
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.spill.serialized_types import HostSerialized


class _Hole:
    """Stands where a device value stood in its container."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Leaf(NamedTuple):
    type: DeviceType
    description: Any
    #: A number stands for one of the host frames.
    frames: list[Frame | int]


class _Rest:
    """What of a value was on the host all along. It may be large, and go to disk."""

    def __init__(self, outline: Any, frames: list[HostBytes]) -> None:
        self.outline = outline
        self.frames = frames

    def __sizeof__(self) -> int:
        return safe_sizeof(self.outline) + sum(f.capacity for f in self.frames)


_BARE = _Rest(_Hole(0), [])


class SpilledValue:
    """The frames of a value, and what it takes to put the value together again."""

    __slots__ = ("_host", "_leaves", "_ledger", "_rest", "type", "unframed_bytes")

    def __init__(self, value: object, ledger: Ledger, host: HostTier) -> None:
        """Take ``value`` apart. If that fails, nothing has changed."""
        self.type = type(value)
        #: The device data that the value's own serializers copied to the host.
        self.unframed_bytes = 0
        self._ledger = ledger
        self._host = host
        self._leaves: list[_Leaf] = []
        self._rest: Key | None = None
        try:
            self._split(value)
        except BaseException:
            self.discard()
            raise

    def _split(self, value: object) -> None:
        found = [leaf for leaf in containers.find(value) if leaf[0].spills]
        holes = {id(item): _Hole(n) for n, (_, item) in enumerate(found)}
        outline = containers.substitute(value, lambda item: holes.get(id(item), item))
        # Serializers may allocate, and so cause a flush: add no frame before they end.
        if any(isinstance(kind, HostSerialized) for kind, _ in found):
            copies.wait()
        pieces = [(kind, *kind.split(item)) for kind, item in found]
        host_frames: list[HostBytes] = []
        for kind, description, frames in pieces:
            leaf = _Leaf(kind, description, [])
            self._leaves.append(leaf)
            for frame in frames:
                if is_device_frame(frame):
                    leaf.frames.append(self._ledger.add(frame_type(frame), frame))
                else:
                    leaf.frames.append(len(host_frames))
                    host_frames.append(HostBytes(frame))
        if host_frames or type(outline) is not _Hole:
            nbytes = self.unframed_bytes = sum(f.capacity for f in host_frames)
            self._rest = self._host.add_part(_Rest(outline, host_frames), nbytes)

    def frames(self) -> Iterator[Frame]:
        for leaf in self._leaves:
            yield from (frame for frame in leaf.frames if isinstance(frame, Frame))

    @property
    def has_host_form(self) -> bool:
        return any(leaf.type.has_host_form for leaf in self._leaves)

    def load(self, held: list[Allocation], *, keep: bool) -> Any:
        """The value, on the device. Each allocation made is held, and put in ``held``.

        With ``keep``, the host's copy stays.
        """
        for frame in self.frames():
            if frame.allocation is None and frame.segment is not None:
                held.append(self._ledger.load(frame.segment, keep=keep))
        rest = self._read_rest()

        def whole(frame: Frame | int) -> Any:
            if isinstance(frame, int):
                return rest.frames[frame].view
            return frame.device if frame.nbytes else frame.owner.allocate(0)

        with driver.current_context():
            values = [
                leaf.type.join(leaf.description, [whole(f) for f in leaf.frames])
                for leaf in self._leaves
            ]
        return _fill(rest.outline, values)

    def for_sending(self) -> tuple[Any, int]:
        """The value with a parcel for each device value, and the bytes in those."""
        rest = self._read_rest()
        parts: dict[Segment, memoryview] = {}
        parcels, nbytes = [], 0
        for leaf in self._leaves:
            frames: HostFrames = [
                (None, rest.frames[f].view)
                if isinstance(f, int)
                else (f.owner, self._ledger.read(f, parts))
                for f in leaf.frames
            ]
            parcels.append(leaf.type.parcel(leaf.description, frames, None))
            nbytes += sum(view.nbytes for _, view in frames)
        return _fill(rest.outline, parcels), nbytes

    def discard(self) -> None:
        for frame in self.frames():
            self._ledger.drop(frame)
        if self._rest is not None:
            self._host.delete_part(self._rest)

    def _read_rest(self) -> _Rest:
        return _BARE if self._rest is None else self._host.peek(self._rest)


def _fill(outline: Any, content: list[Any]) -> Any:
    return containers.substitute(
        outline, lambda item: content[item.number] if type(item) is _Hole else item
    )
