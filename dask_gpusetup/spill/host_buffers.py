"""The host memory that device data is copied into."""

from __future__ import annotations

import ctypes
import mmap
import pickle
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any, SupportsIndex

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.hardware.cuda.copies import CopyError
from dask_gpusetup.spill.faults import FaultLog

#: Below this size, pinning memory costs more than it saves.
_SMALL = 64 * 1024
#: The most to keep for later use, unless that is only a couple of buffers.
_MOST_IDLE = 4 * 2**30


class HostBytes:
    """Bytes as the worker's own store holds them, weighed by the room they take."""

    __slots__ = ("capacity", "view")

    def __init__(self, buffer: Any, capacity: int = 0) -> None:
        view = memoryview(buffer)
        if not (view.c_contiguous and view.nbytes):
            view = memoryview(view.tobytes("A"))
        self.view = view.cast("B")
        self.capacity = capacity or view.nbytes

    def __sizeof__(self) -> int:
        return self.capacity

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) >= 5:
            return HostBytes, (pickle.PickleBuffer(self.view),)
        return HostBytes, (bytearray(self.view),)


class _Block:
    __slots__ = ("address", "capacity", "memory", "pinned")

    def __init__(self, memory: object, address: int, capacity: int, pinned: bool):
        self.memory = memory
        self.address = address
        self.capacity = capacity
        self.pinned = pinned


class HostBuffers:
    """Hands out host memory, pinned while `pinned_limit` allows, and uses it again.

    A buffer comes back when the last view of it dies, so one that is being sent or
    written to disk is never handed out. Views may die in any thread; all methods are
    called under the store's lock.
    """

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults
        self.pinned_limit = 0
        self.pinned_bytes = 0
        self._idle_bytes = 0
        self._returned: deque[_Block] = deque()
        #: When each idle block came back, oldest first.
        self._idle: OrderedDict[_Block, float] = OrderedDict()
        self._shelves: defaultdict[tuple[int, bool], dict[_Block, None]]
        self._shelves = defaultdict(dict)

    def take(self, nbytes: int) -> HostBytes:
        if nbytes < _SMALL:
            return HostBytes(bytearray(nbytes))
        capacity = _round_up(nbytes)
        block = self._reuse(capacity) or self._pin(capacity) or _map(capacity)
        lease = (ctypes.c_ubyte * block.capacity).from_address(block.address)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return HostBytes(memoryview(lease).cast("B")[:nbytes], block.capacity)

    @property
    def idle_bytes(self) -> int:
        """The memory that is held for later use."""
        while self._returned:
            block = self._returned.popleft()
            self._idle[block] = time.monotonic()
            self._shelves[block.capacity, block.pinned][block] = None
            self._idle_bytes += block.capacity
        while self._idle_bytes > _MOST_IDLE and len(self._idle) > 2:
            self._free_oldest()
        return self._idle_bytes

    def shrink(self, nbytes: float) -> int:
        """Free idle buffers of at least ``nbytes``, if there are; say how much."""
        before = self.idle_bytes
        while self._idle and before - self._idle_bytes < nbytes:
            self._free_oldest()
        return before - self._idle_bytes

    def expire(self, seconds: float) -> None:
        """Free the buffers that have been idle for longer than ``seconds``."""
        now = time.monotonic()
        while self.idle_bytes and now - next(iter(self._idle.values())) > seconds:
            self._free_oldest()

    def _reuse(self, capacity: int) -> _Block | None:
        if not self.idle_bytes:
            return None
        for pinned in (True, False):
            for size in (capacity, _round_up(capacity + 1)):
                if shelf := self._shelves.get((size, pinned)):
                    block = next(reversed(shelf))
                    self._unshelve(block)
                    return block
        return None

    def _pin(self, capacity: int) -> _Block | None:
        if capacity > self.pinned_limit:
            return None
        # Idle buffers of sizes that are no longer asked for must not use the bound up.
        while self.pinned_bytes + capacity > self.pinned_limit:
            if not self._idle:
                return None
            self._free_oldest()
        try:
            memory = copies.allocate_pinned(capacity)
        except (MemoryError, CopyError) as error:
            self._faults.report(
                "No more host memory can be pinned; spilling goes on, more slowly, "
                "through pageable memory",
                error,
            )
            self.pinned_limit = self.pinned_bytes + capacity - 1
            return None
        self.pinned_bytes += capacity
        return _Block(memory, memory.address, capacity, pinned=True)

    def _free_oldest(self) -> None:
        block = next(iter(self._idle))
        self._unshelve(block)
        if block.pinned:
            self.pinned_bytes -= block.capacity

    def _unshelve(self, block: _Block) -> None:
        del self._idle[block]
        del self._shelves[block.capacity, block.pinned][block]
        self._idle_bytes -= block.capacity


def _map(capacity: int) -> _Block:
    memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # fewer page faults, where there is a way
        memory.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))
    return _Block(memory, address, capacity, pinned=False)


def _round_up(nbytes: int) -> int:
    """Eight sizes to each doubling: near sizes share buffers, and waste an eighth."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step
