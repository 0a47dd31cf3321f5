"""A value that has been taken apart."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.array_interface import Span, is_device_frame, overlapping
from dask_gpusetup.spill.device_type import DeviceType, HostCopy, HostFrame
from dask_gpusetup.spill.host_buffers import HostBytes
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.ledger import Allocation, Frame, Ledger, Segment
from dask_gpusetup.spill.outline import BARE, Outline, take_apart
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.spill.search import find
from dask_gpusetup.spill.serialized_types import HostSerialized


class _Leaf(NamedTuple):
    type: DeviceType
    description: Any
    #: A number stands for one of the frames of the `_HostPart`.
    frames: list[Frame | int]


class _HostPart:
    """What of a value was on the host all along. It may be large, and go to disk."""

    def __init__(self, outline: Outline, frames: list[HostBytes]) -> None:
        self.outline = outline
        self.frames = frames

    def __sizeof__(self) -> int:
        return self.outline.__sizeof__() + sum(f.capacity for f in self.frames)


_BARE = _HostPart(BARE, [])


class SpilledValue:
    """The frames of a value, and what it takes to put the value together again.

    Objects in it that cannot be taken apart are kept as they are, and their device
    memory stays counted.
    """

    __slots__ = (
        "_held",
        "_host",
        "_kept",
        "_leaves",
        "_ledger",
        "_part",
        "has_pickling_hooks",
        "is_cyclic",
        "unframed_bytes",
    )

    def __init__(self, value: object, ledger: Ledger, host: HostTier) -> None:
        """Take ``value`` apart. If that fails, nothing has changed."""
        #: The device data that the value's own serializers copied to the host.
        self.unframed_bytes = 0
        self._ledger = ledger
        self._host = host
        self._leaves: list[_Leaf] = []
        self._held: list[Allocation] = []
        self._part: Key | None = None
        try:
            self._split(value)
        except BaseException:
            self.discard()
            raise

    def _split(self, value: object) -> None:
        outline, found, self._kept = take_apart(value)
        self.is_cyclic = outline.is_cyclic
        self.has_pickling_hooks = outline.has_pickling_hooks
        staying = find(self._kept) if self._kept else ()
        kept = {span for kind, item in staying for span in kind.allocations(item)}
        self._held = list(map(self._ledger.hold, kept))
        copied = [k.allocation(i) for k, i in found if isinstance(k, HostSerialized)]
        if copied:
            copies.wait()
        # Serializers may allocate, and so cause a flush: add no frame before they end.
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
        if kept or len(found) > 1:
            self._refuse_foreign_views(kept, copied)
        if host_frames or outline is not BARE:
            nbytes = self.unframed_bytes = sum(f.capacity for f in host_frames)
            self._part = self._host.add_part(_HostPart(outline, host_frames), nbytes)

    def _refuse_foreign_views(self, kept: set[Span], copied: list[Span]) -> None:
        """Raise if bytes are shared in a way that would not come back from the host.

        Only frames of one library, on one allocation, return as views of each other.
        """
        frames = [(f, f.allocation.span) for f in self.frames() if f.allocation]
        users: list[tuple[Span, object]] = [
            ((f.address, f.nbytes), on if on in kept else (f.owner, on))
            for f, on in frames
        ]
        users += [(span, None) for span in kept.difference(on for _, on in frames)]
        users += [(span, number) for number, span in enumerate(copied)]
        for group in overlapping(users, lambda user: user[0]):
            if len({how for _, how in group}) > 1:
                raise TypeError(
                    "it has arrays of different kinds over the same memory, which "
                    "would come back as separate copies"
                )

    def frames(self) -> Iterator[Frame]:
        for leaf in self._leaves:
            yield from (frame for frame in leaf.frames if isinstance(frame, Frame))

    @property
    def has_host_form(self) -> bool:
        return any(leaf.type.has_host_form for leaf in self._leaves)

    def load(self, held: list[Allocation], *, keep: bool) -> Any:
        """Return the value, on the device. Each new allocation is held, in ``held``.

        With ``keep``, the host's copy stays.
        """
        for frame in self.frames():
            if frame.allocation is None and frame.segment is not None:
                held.append(self._ledger.load(frame.segment, keep=keep))
        part = self._read_part()

        def whole(frame: Frame | int) -> Any:
            if isinstance(frame, int):
                return part.frames[frame].view
            return frame.device if frame.nbytes else frame.owner.allocate(0)

        with driver.current_context():
            values = [
                leaf.type.join(leaf.description, [whole(f) for f in leaf.frames])
                for leaf in self._leaves
            ]
        return part.outline.build(values + self._kept)

    def for_sending(self) -> tuple[Any, int]:
        """Return the value with a `HostCopy` for each device value, and their bytes."""
        part = self._read_part()
        segments: dict[Segment, memoryview] = {}  # so that no file is read twice

        def locate(frame: Frame | int) -> Any:
            if isinstance(frame, int):
                return part.frames[frame].view
            if not frame.nbytes:
                return HostFrame(frame.owner, memoryview(bytearray()), 0, 0)
            if (segment := frame.segment) is None:  # another value holds its memory
                return frame.device
            if segment not in segments:
                segments[segment] = self._host.peek(segment.name).view
            start = segment.frames[frame]
            return HostFrame(frame.owner, segments[segment], start, frame.nbytes)

        content = [
            HostCopy(leaf.type, leaf.description, list(map(locate, leaf.frames)))
            for leaf in self._leaves
        ]
        nbytes = self.unframed_bytes + sum(frame.nbytes for frame in self.frames())
        return part.outline.build(content + self._kept), nbytes

    def discard(self) -> None:
        for frame in self.frames():
            self._ledger.drop(frame)
        self._ledger.release(self._held)
        if self._part is not None:
            self._host.delete_part(self._part)

    def _read_part(self) -> _HostPart:
        return _BARE if self._part is None else self._host.peek(self._part)
