"""Which device allocations the store keeps alive, and the moving of their bytes.

Memory is freed an allocation at a time, and any number of values may share one. So a
spilled value leaves its *frames* on their allocation, and they are copied only when no
value on the device *holds* it any more. Frames that overlap then go to the host as one
*segment*, and come back as views of one allocation.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.array_interface import Span, hull, overlapping
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.statistics import Traffic


class Allocation:
    __slots__ = ("frames", "holders", "span")

    def __init__(self, span: Span) -> None:
        self.span = span
        self.holders = 0
        self.frames: dict[Frame, None] = {}


class Segment:
    __slots__ = ("frames", "name")

    def __init__(self, name: Key) -> None:
        self.name = name
        #: Where in the segment each frame starts.
        self.frames: dict[Frame, int] = {}


class Frame:
    """Bytes of a spilled value: on the device, in a segment, or both."""

    __slots__ = ("address", "allocation", "device", "nbytes", "owner", "segment")

    def __init__(self, owner: DeviceType, address: int, nbytes: int) -> None:
        self.owner = owner
        self.address = address
        self.nbytes = nbytes
        self.device: Any = None
        self.allocation: Allocation | None = None
        self.segment: Segment | None = None


class Ledger:
    """If a method raises, every frame still has its bytes in one place or the other."""

    def __init__(self, host: HostTier) -> None:
        self._host = host
        self._allocations: dict[Span, Allocation] = {}
        #: Allocations that only frames keep alive; `flush` frees them.
        self.loose: OrderedDict[Allocation, None] = OrderedDict()
        self.device_bytes = 0
        #: Grows whenever an allocation is let go.
        self.freed_bytes = 0
        self.spills = Traffic("spill")
        self.unspills = Traffic("unspill")

    def hold(self, span: Span) -> Allocation:
        allocation = self._allocations.get(span)
        if allocation is None:
            allocation = self._allocations[span] = Allocation(span)
            self.device_bytes += span[1]
        elif not allocation.holders:
            self.loose.pop(allocation, None)
        allocation.holders += 1
        return allocation

    def release(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            allocation.holders -= 1
            self._settle(allocation)

    def add(self, owner: DeviceType, device: Any) -> Frame:
        """Take charge of a library's frame."""
        frame = Frame(owner, *owner.locate(device))
        if frame.nbytes:
            allocation = self.hold(owner.allocation(device))
            self._attach(frame, device, allocation)
            self.release([allocation])
        return frame

    def drop(self, frame: Frame) -> None:
        self._detach(frame)
        self._leave_segment(frame)

    def flush(self, allocation: Allocation) -> None:
        """Move the frames of a loose allocation to the host, which frees it."""
        uncopied = [frame for frame in allocation.frames if frame.segment is None]
        # Also with nothing to copy: kernels may still read the memory that is freed.
        copies.wait()
        for frame in uncopied:
            # cuDF moves a buffer that is written to while it is shared.
            frame.address, _ = frame.owner.locate(frame.device)
        for start, stop, frames in _overlapping(uncopied):
            with self.spills.record(stop - start):
                part = self._host.buffers.take(stop - start)
                copies.to_host(part.view, start)
            segment = Segment(self._host.add_part(part, stop - start))
            for frame in frames:
                frame.segment = segment
                segment.frames[frame] = frame.address - start
        for frame in list(allocation.frames):
            self._detach(frame)

    def missing_bytes(self, frames: Iterable[Frame]) -> int:
        """The device memory that loading all of ``frames`` would take."""
        segments = {f.segment for f in frames if f.segment and f.allocation is None}
        spans = (_needed(segment)[:2] for segment in segments)
        return sum(stop - start for start, stop in spans)

    def load(self, segment: Segment, *, keep: bool) -> Allocation:
        """Bring a segment's frames to the device, in an allocation that is held.

        With ``keep`` the segment stays, so that flushing the frames again is free.
        """
        start, stop, frames = _needed(segment)
        owner = frames[0].owner
        with driver.current_context():
            block = owner.allocate(stop - start)
            address, _ = owner.locate(block)
            views = []
            for frame in frames:
                offset = segment.frames[frame] - start
                is_whole = frame.nbytes == stop - start
                end = offset + frame.nbytes
                views.append(block if is_whole else owner.view(block, offset, end))
        with self.unspills.record(stop - start):
            source = self._host.peek(segment.name).view
            copies.to_device(address, source[start:stop])
        allocation = self.hold(owner.allocation(block))
        for frame, view in zip(frames, views, strict=True):
            frame.address = address + segment.frames[frame] - start
            self._attach(frame, view, allocation)
            if not keep:
                self._leave_segment(frame)
        return allocation

    def _attach(self, frame: Frame, device: Any, allocation: Allocation) -> None:
        frame.device = device
        frame.allocation = allocation
        allocation.frames[frame] = None

    def _detach(self, frame: Frame) -> None:
        allocation, frame.allocation, frame.device = frame.allocation, None, None
        if allocation is not None:
            del allocation.frames[frame]
            if not allocation.frames:
                self._settle(allocation)

    def _leave_segment(self, frame: Frame) -> None:
        segment, frame.segment = frame.segment, None
        if segment is not None:
            del segment.frames[frame]
            if not segment.frames:
                self._host.delete_part(segment.name)

    def _settle(self, allocation: Allocation) -> None:
        if allocation.holders:
            return
        if allocation.frames:
            self.loose[allocation] = None
        else:
            self.loose.pop(allocation, None)
            del self._allocations[allocation.span]
            self.device_bytes -= allocation.span[1]
            self.freed_bytes += allocation.span[1]


def _overlapping(frames: list[Frame]) -> Iterator[tuple[int, int, list[Frame]]]:
    """Group frames that share bytes and an allocator, with each group's addresses."""
    alike = defaultdict(list)
    for frame in frames:
        alike[frame.owner, frame.owner.has_views or _span(frame)].append(frame)
    for candidates in alike.values():
        for group in overlapping(candidates, _span):
            yield *hull([_span(frame) for frame in group]), group


def _needed(segment: Segment) -> tuple[int, int, list[Frame]]:
    """The frames of a segment that are not on the device, and the part they lie in."""
    frames = [frame for frame in segment.frames if frame.allocation is None]
    return *hull([(segment.frames[f], f.nbytes) for f in frames]), frames


def _span(frame: Frame) -> Span:
    return frame.address, frame.nbytes
