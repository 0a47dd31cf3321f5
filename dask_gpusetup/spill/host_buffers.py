"""The host memory that device data is copied into."""

from __future__ import annotations

import ctypes
import mmap
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any, SupportsIndex

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.hardware.cuda.copies import CopyError
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.undecoded import out_of_band

#: Below this size, pinning memory costs more than it saves.
_SMALL = 64 * 1024
#: The most to keep for later use, unless that is only a couple of buffers.
_MOST_IDLE = 4 * 2**30
#: The size of a chunk through which pageable memory is copied. From the pinned limit
#: given here on, two chunks each way are kept out of it for that.
_CHUNK = 4 * 2**20
_RESERVES_CHUNKS = 64 * _CHUNK
#: How long no more is pinned after the driver has refused, in seconds.
_PIN_AGAIN_AFTER = 10.0


class HostBytes:
    """Bytes as the worker's own store holds them, weighed by the room they take."""

    __slots__ = ("capacity", "is_pinned", "view")

    def __init__(self, buffer: Any, capacity: int = 0, is_pinned: bool = False) -> None:
        view = memoryview(buffer)
        if not (view.c_contiguous and view.nbytes):
            view = memoryview(view.tobytes("A"))
        self.view = view.cast("B")
        self.capacity = capacity or view.nbytes
        self.is_pinned = is_pinned

    def __sizeof__(self) -> int:
        return self.capacity

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) >= 5:
            return HostBytes, (out_of_band(self.view),)
        return HostBytes, (bytearray(self.view),)


class _Block:
    __slots__ = ("__weakref__", "address", "capacity", "memory", "pinned")

    def __init__(self, memory: object, address: int, capacity: int, pinned: bool):
        self.memory = memory
        self.address = address
        self.capacity = capacity
        self.pinned = pinned


class HostBuffers:
    """Hands out host memory, pinned while `pinned_limit` allows, and uses it again.

    A buffer comes back when the last view of it dies, so one that is being sent or
    written to disk is never handed out. Any thread may call any method, but taking a
    buffer may wait for the GPU. Freed buffers go to the background's trash.
    """

    def __init__(self, faults: FaultLog, background: Background) -> None:
        self._faults = faults
        self._background = background
        self._lock = threading.RLock()
        self.pinned_limit = 0
        self.pinned_bytes = 0
        self._pin_again_at = 0.0
        self._idle_bytes = 0
        self._returned: deque[_Block] = deque()
        #: When each idle block came back, oldest first.
        self._idle: OrderedDict[_Block, float] = OrderedDict()
        self._shelves: defaultdict[tuple[int, bool], dict[_Block, None]]
        self._shelves = defaultdict(dict)
        #: Pinned blocks that are still in the trash.
        self._dying: weakref.WeakSet[_Block] = weakref.WeakSet()

    def take(self, nbytes: int) -> HostBytes:
        if nbytes < _SMALL:
            return HostBytes(bytearray(nbytes))
        capacity, limit = _round_up(nbytes), self.pinned_limit
        if limit >= _RESERVES_CHUNKS:
            limit -= 4 * _CHUNK
        block = (
            self._reuse(capacity, True)
            or self._reuse(capacity, False)
            or self._pin(capacity, limit)
            or _map(capacity)
        )
        return HostBytes(self._lease(block)[:nbytes], block.capacity, block.pinned)

    def take_chunks(self, nbytes: int) -> list[memoryview]:
        """Two pinned buffers to copy ``nbytes`` through, or none if that is no gain."""
        size = min(_CHUNK, 1 << (self.pinned_limit // 4).bit_length() >> 1)
        chunks: list[memoryview] = []
        while _SMALL <= size <= nbytes // 2 and len(chunks) < 2:
            block = self._reuse(size, True) or self._pin(size, self.pinned_limit)
            if block is None:
                return []
            chunks.append(self._lease(block)[:size])
        return chunks

    @property
    def idle_bytes(self) -> int:
        """The memory that is held for later use."""
        if self._returned:
            with self._lock:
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
        with self._lock:
            before = self.idle_bytes
            while self._idle and before - self._idle_bytes < nbytes:
                self._free_oldest()
            freed = before - self._idle_bytes
        self._background.empty_trash()
        return freed

    def expire(self, seconds: float) -> None:
        """Free the buffers that have been idle for longer than ``seconds``."""
        now = time.monotonic()
        with self._lock:
            while self.idle_bytes and now - next(iter(self._idle.values())) > seconds:
                self._free_oldest()

    def _lease(self, block: _Block) -> memoryview:
        lease = (ctypes.c_ubyte * block.capacity).from_address(block.address)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return memoryview(lease).cast("B")

    def _reuse(self, capacity: int, pinned: bool) -> _Block | None:
        with self._lock:
            for size in (capacity, _round_up(capacity + 1)) if self.idle_bytes else ():
                if shelf := self._shelves.get((size, pinned)):
                    block = next(reversed(shelf))
                    self._unshelve(block)
                    return block
        return None

    def _pin(self, capacity: int, limit: int) -> _Block | None:
        if capacity > limit or time.monotonic() < self._pin_again_at:
            return None
        with self._lock:
            # Idle buffers of sizes that nobody asks for must not use the bound up.
            while self.pinned_bytes + capacity > limit and self._idle:
                self._free_oldest()
        if self._dying:
            self._background.free_later()
        with self._lock:
            dying = sum(block.capacity for block in list(self._dying))
            if self.pinned_bytes + dying + capacity > limit:
                return None
            self.pinned_bytes += capacity
        try:
            memory = copies.allocate_pinned(capacity)
        except (MemoryError, CopyError) as error:
            self._faults.report(
                "No more host memory can be pinned; spilling goes on, more slowly, "
                "through pageable memory",
                error,
            )
            with self._lock:
                self._pin_again_at = time.monotonic() + _PIN_AGAIN_AFTER
                self.pinned_bytes -= capacity
            return None
        return _Block(memory, memory.address, capacity, pinned=True)

    def _free_oldest(self) -> None:
        block = next(iter(self._idle))
        self._unshelve(block)
        if block.pinned:
            self.pinned_bytes -= block.capacity
            self._dying.add(block)
        self._background.discard(block)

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
