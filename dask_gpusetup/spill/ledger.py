"""Which device allocations the store keeps alive, and where their bytes are.

Memory is freed an allocation at a time, and any number of values may share one. So a
spilled value leaves its *frames* on their allocation, and they are copied only when no
value on the device *holds* it any more. Frames that overlap then go to the host as one
*segment*, and come back as views of one allocation.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from dask.typing import Key

from dask_gpusetup.spill import fences
from dask_gpusetup.spill.array_interface import Span, hull
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.host_tier import HostTier


class Source(NamedTuple):
    """The bytes of a segment that are to be copied to ``address``."""

    segment: Segment
    start: int
    stop: int
    address: int
    #: The library's object, without which the memory could be freed in mid-copy.
    block: Any


class Allocation:
    __slots__ = ("frames", "holders", "is_changed", "source", "span", "used", "written")

    def __init__(self, span: Span, fence: Fence) -> None:
        self.span = span
        self.holders = 0
        self.frames: dict[Frame, None] = {}
        #: When the kernels that may write it have ended, and when those that read it.
        self.written = self.used = fence
        #: Set while it has been allocated for a segment, and has yet to be filled.
        self.source: Source | None = None
        #: Whether a task may have written to it since its spill began.
        self.is_changed = False


class Segment:
    __slots__ = ("frames", "name")

    def __init__(self, name: Key) -> None:
        self.name = name
        #: Where in the segment each frame starts.
        self.frames: dict[Frame, int] = {}

    def missing(self) -> tuple[int, int, list[Frame]]:
        """The frames that are not on the device, and the part that they lie in."""
        frames = [frame for frame in self.frames if frame.allocation is None]
        return *hull([(self.frames[f], f.nbytes) for f in frames]), frames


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
    """Bookkeeping, under the store's lock. No method waits."""

    def __init__(self, host: HostTier, background: Background) -> None:
        self._host = host
        self._background = background
        self.allocations: dict[Span, Allocation] = {}
        #: Allocations that only frames keep alive, so that a spill would free them.
        self.loose: OrderedDict[Allocation, None] = OrderedDict()
        self.device_bytes = 0
        #: Grows whenever an allocation is let go.
        self.freed_bytes = 0

    def hold(self, span: Span, fence: Fence | None = None) -> Allocation:
        """Keep an allocation counted. ``fence`` is for one that is new here."""
        allocation = self.allocations.get(span)
        if allocation is None:
            allocation = Allocation(span, fence or fences.upcoming())
            self.allocations[span] = allocation
            self.device_bytes += span[1]
        elif not allocation.holders:
            self.loose.pop(allocation, None)
        allocation.holders += 1
        return allocation

    def release(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            allocation.holders -= 1
            self._settle(allocation)

    def expose(self, allocation: Allocation) -> None:
        """Forget the host's copies of an allocation that is about to be written to."""
        allocation.is_changed = True
        for frame in allocation.frames:
            self._leave_segment(frame)

    def filled(self, allocation: Allocation) -> None:
        self._background.discard(allocation.source)
        allocation.source = None

    def attach(self, frame: Frame, device: Any, allocation: Allocation) -> None:
        frame.device = device
        frame.allocation = allocation
        allocation.frames[frame] = None

    def detach(self, frame: Frame) -> None:
        allocation, frame.allocation = frame.allocation, None
        if allocation is not None:
            self._background.discard(frame.device)
            frame.device = None
            del allocation.frames[frame]
            if not allocation.frames:
                self._settle(allocation)

    def drop(self, frame: Frame) -> None:
        self.detach(frame)
        self._leave_segment(frame)

    def _leave_segment(self, frame: Frame) -> None:
        segment, frame.segment = frame.segment, None
        if segment is not None:
            del segment.frames[frame]
            if not segment.frames:
                self._host.release(segment.name)

    def _settle(self, allocation: Allocation) -> None:
        if allocation.holders:
            return
        if allocation.frames:
            self.loose[allocation] = None
        else:
            self.loose.pop(allocation, None)
            del self.allocations[allocation.span]
            if allocation.source is not None:
                self.filled(allocation)
            self.device_bytes -= allocation.span[1]
            self.freed_bytes += allocation.span[1]


def missing_segments(frames: Iterable[Frame]) -> list[Segment]:
    """The segments that must return for all of ``frames`` to be on the device."""
    return list({f.segment: None for f in frames if f.segment and not f.allocation})


def missing_bytes(frames: Iterable[Frame]) -> int:
    spans = (segment.missing() for segment in missing_segments(frames))
    return sum(stop - start for start, stop, _ in spans)
