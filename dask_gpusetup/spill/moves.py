"""Moving an allocation's bytes to the host and back.

A move begins under the store's lock, copies without it, and commits under it. In
between, its values can be read, sent or deleted. If a move fails, every frame (one
buffer of a value) still has its bytes on the device or on the host.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import copy_engine, fences
from dask_gpusetup.spill.array_interface import Span, hull, overlapping
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.ledger import Allocation, Frame, Ledger, Segment, Source
from dask_gpusetup.spill.statistics import Traffic

#: Frames with the library's own objects, which keep the memory alive during a copy.
Uncopied = list[tuple[Frame, Any]]


class Moves:
    def __init__(
        self,
        ledger: Ledger,
        host: HostTier,
        lock: threading.RLock,
        background: Background,
    ) -> None:
        self._ledger = ledger
        self._host = host
        self._lock = lock
        self._background = background
        #: Notified whenever a move ends.
        self.ended = threading.Condition(lock)
        #: The allocations that are being copied into.
        self.filling: set[Allocation] = set()
        self.spills = Traffic("spill")
        self.unspills = Traffic("unspill")

    def reserve_spill(self, allocation: Allocation) -> Uncopied:
        """Under the lock, begin to spill an unheld allocation. `spill` must follow."""
        self._ledger.hold(allocation)
        allocation.is_changed = False
        allocation.account.leaving_bytes += allocation.span[1]
        return [(f, f.device) for f in allocation.frames if f.segment is None]

    def spill(self, allocation: Allocation, uncopied: Uncopied) -> None:
        """Copy frames out, and free the allocation unless it is wanted again."""
        copied: list[tuple[Segment, dict[Frame, int]]] = []
        is_done = False
        try:
            # Wait even with nothing to copy: kernels may still read the memory.
            if allocation.source is None:
                allocation.used.wait()
            for start, stop, offsets in _overlapping(uncopied):
                with self.spills.record(stop - start):
                    part = copy_engine.to_host(start, stop - start, self._host.buffers)
                name = self._host.add_part(part, stop - start)
                copied.append((Segment(name, allocation.account), offsets))
            is_done = True
        finally:
            with self._lock:
                self._commit_spill(allocation, copied, is_done)
                self._background.discard(uncopied[:])
                uncopied.clear()

    def _commit_spill(
        self,
        allocation: Allocation,
        copied: list[tuple[Segment, dict[Frame, int]]],
        is_done: bool,
    ) -> None:
        for segment, offsets in copied:
            for frame, offset in offsets.items():
                if frame.allocation is allocation and not allocation.is_changed:
                    frame.segment, segment.frames[frame] = segment, offset
            if not segment.frames:
                self._host.release(segment.name)
        frames = list(allocation.frames)
        is_safe = is_done and not allocation.is_changed
        if is_safe and allocation.holders == 1 and all(f.segment for f in frames):
            for frame in frames:
                self._ledger.detach(frame)
        allocation.account.leaving_bytes -= allocation.span[1]
        self._ledger.release([allocation])
        self.ended.notify_all()

    def allocate(self, segment: Segment) -> Allocation | None:
        """Allocate for a segment's frames. The caller must `fill` and release that.

        Return None if they no longer need any. One thread at a time may call this.
        """
        with self._lock:
            if all(frame.allocation for frame in segment.frames):
                return None
            start, stop, frames = segment.missing()
            offsets = [segment.frames[frame] - start for frame in frames]
        owner = frames[0].owner
        with copies.on_gpu(segment.account.ordinal):
            block = owner.allocate(stop - start)
            address, span = owner.locate(block)[0], owner.allocation(block)
            views = [
                block
                if f.nbytes == stop - start
                else owner.view(block, i, i + f.nbytes)
                for f, i in zip(frames, offsets, strict=True)
            ]
        with self._lock:
            # A caching allocator hands out memory that queued kernels may still use.
            allocation = self._ledger.add(span, segment.account)
            allocation.used = allocation.written = fences.upcoming()
            allocation.source = Source(segment, start, stop, address, block)
            for frame, offset, view in zip(frames, offsets, views, strict=True):
                if frame.segment is segment:
                    frame.address = address + offset
                    self._ledger.attach(frame, view, allocation)
        return allocation

    def fill(self, allocation: Allocation) -> None:
        """Copy its bytes into a held allocation, or wait for the thread that does."""
        with self._lock:
            self.ended.wait_for(lambda: allocation not in self.filling)
            if allocation.source is None or not allocation.frames:
                return
            segment, start, stop, address = allocation.source[:4]
            self._host.retain(segment.name)
            self.filling.add(allocation)
        try:
            part = self._host.peek(segment.name)
            allocation.used.wait()
            with (
                self.unspills.record(stop - start),
                copies.on_gpu(segment.account.ordinal),
            ):
                source, buffers = part.view[start:stop], self._host.buffers
                is_pinned = buffers.is_pinned(part.view)
                copy_engine.to_device(address, source, is_pinned, buffers)
            with self._lock:
                self._ledger.filled(allocation)
        finally:
            with self._lock:
                self._host.release(segment.name)
                self.filling.remove(allocation)
                self.ended.notify_all()


def _overlapping(uncopied: Uncopied) -> Iterator[tuple[int, int, dict[Frame, int]]]:
    """Group frames that share bytes and an allocator: each group's addresses, and
    where in it each frame starts.
    """
    # Ask again where each is: cuDF moves a buffer that is written to while shared.
    spans: dict[Frame, Span] = {
        frame: (frame.owner.locate(device)[0], frame.nbytes)
        for frame, device in uncopied
    }
    alike = defaultdict(list)
    for frame, span in spans.items():
        alike[frame.owner, frame.owner.has_views or span].append(frame)
    for candidates in alike.values():
        for group in overlapping(candidates, spans.__getitem__):
            start, stop = hull([spans[frame] for frame in group])
            yield start, stop, {frame: spans[frame][0] - start for frame in group}
