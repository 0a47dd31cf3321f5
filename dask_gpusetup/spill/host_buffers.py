"""The host memory that device data is copied into."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any, SupportsIndex

from dask_gpusetup.hardware.cuda.copies import CopyError
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.host_blocks import Block, SharedFile, Use
from dask_gpusetup.spill.undecoded import out_of_band

#: Below this size, pinning or sharing memory costs more than it saves.
SMALL = 64 * 1024
#: Idle buffers may total the pinned limit, or this many bytes if that is more.
_LEAST_IDLE = 256 * 2**20
#: Pageable memory is copied through pinned *chunks* of this size. A pinned limit of
#: `_RESERVES_CHUNKS` or more keeps room for four of them, two for each direction.
_CHUNK = 4 * 2**20
_RESERVES_CHUNKS = 64 * _CHUNK
#: How long to stop pinning after the driver has refused, in seconds.
_PIN_AGAIN_AFTER = 10.0
_NOT_PINNED = (
    "No more host memory can be pinned; spilling goes on, more slowly, through "
    "pageable memory"
)
_NOT_SHARED = "Host memory cannot be shared, so device data reaches peers by socket"


class HostBytes:
    """A host buffer whose ``sizeof``, for Dask, is the capacity of its allocation."""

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
            return HostBytes, (out_of_band(self.view),)
        return HostBytes, (bytearray(self.view),)


class _Total:
    """A sum that a block's finalizer can lower without keeping the pool alive."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._lock = threading.RLock()

    def add(self, nbytes: int) -> None:
        with self._lock:
            self.nbytes += nbytes


class HostBuffers:
    """A pool of host buffers, which are pinned in the background.

    Pinning takes ten times as long as the copy that it speeds up, so nobody waits for
    it. A new buffer is pageable, and is pinned later if `pinned_limit` allows.

    A buffer returns to the pool when the last view of it dies, so one that is being
    sent or written to disk is never handed out. Any thread may call any method. Buffers
    are freed through `Background.discard`. A forked child does not inherit them.
    """

    def __init__(self, faults: FaultLog, background: Background) -> None:
        self._faults = faults
        self._background = background
        self._lock = threading.RLock()
        self.pinned_limit = 0
        self._pinned = _Total()
        self._pin_again_at = 0.0
        self._to_pin: deque[weakref.ref[Block]] = deque()
        self._blocks: weakref.WeakValueDictionary[int, Block]
        self._blocks = weakref.WeakValueDictionary()
        self._file: weakref.ref[SharedFile] | None = None
        self._idle_bytes = 0
        self._returned: deque[Block] = deque()
        #: When each idle block came back, oldest first.
        self._idle: OrderedDict[Block, float] = OrderedDict()
        #: The same blocks, by size and use. Those that are pinned come last.
        self._shelves: defaultdict[tuple[int, Use], OrderedDict[Block, None]]
        self._shelves = defaultdict(OrderedDict)

    def take(self, nbytes: int, shared: bool = False) -> HostBytes:
        """Return a buffer. With ``shared``, try to put it in a `SharedFile`."""
        if nbytes < SMALL:
            return HostBytes(bytearray(nbytes))
        view = self._take(_round_up(nbytes), "shared" if shared else "data")
        return HostBytes(view[:nbytes], view.nbytes)

    def take_chunks(self, nbytes: int) -> list[memoryview]:
        """Two pinned staging buffers; none for a small copy, or if not yet pinned."""
        size = min(_CHUNK, 1 << (self.pinned_limit // 4).bit_length() >> 1)
        if not SMALL <= size <= nbytes // 2:
            return []
        chunks = [self._take(size, "chunk")[:size] for _ in range(2)]
        return chunks if all(map(self.is_pinned, chunks)) else []

    def block_of(self, view: memoryview) -> Block | None:
        """The block of this pool that begins at the first byte of ``view``, if any."""
        if view.readonly or not view.nbytes:
            return None
        return self._blocks.get(ctypes.addressof(ctypes.c_char.from_buffer(view)))

    def is_pinned(self, view: memoryview) -> bool:
        return bool((block := self.block_of(view)) and block.is_pinned)

    @property
    def pinned_bytes(self) -> int:
        return self._pinned.nbytes

    @property
    def idle_bytes(self) -> int:
        """The memory that is held for later use."""
        if self._returned:
            with self._lock:
                while self._returned:
                    block = self._returned.popleft()
                    self._idle[block] = time.monotonic()
                    self._shelve(block)
                    self._idle_bytes += block.capacity
                most = max(self.pinned_limit, _LEAST_IDLE)
                while self._idle_bytes > most and len(self._idle) > 2:
                    self._free(next(iter(self._idle)))
        return self._idle_bytes

    def shrink(self, nbytes: float) -> int:
        """Try to free ``nbytes`` of idle buffers, and return how much was freed."""
        with self._lock:
            before = self.idle_bytes
            while self._idle and before - self._idle_bytes < nbytes:
                self._free(next(iter(self._idle)))
            freed = before - self._idle_bytes
        self._background.empty_trash()
        return freed

    def expire(self, seconds: float) -> None:
        """Free the buffers that have been idle for longer than ``seconds``."""
        now = time.monotonic()
        with self._lock:
            while self.idle_bytes and now - next(iter(self._idle.values())) > seconds:
                self._free(next(iter(self._idle)))

    def stop_pinning(self) -> None:
        self._to_pin.clear()

    def _take(self, capacity: int, use: Use) -> memoryview:
        block = self._reuse(capacity, use)
        if block is None:
            block = self._new(capacity, use)
            self._make_room_to_pin(block)
        if not block.is_pinned and block.capacity <= self._limit_for(block):
            # Chunks go first, since they speed up every copy.
            add = self._to_pin.appendleft if use == "chunk" else self._to_pin.append
            add(weakref.ref(block))
            self._background.later("pin", self._pin_all)
        lease = (ctypes.c_ubyte * block.capacity).from_address(block.address)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return memoryview(lease).cast("B")

    def _reuse(self, capacity: int, use: Use) -> Block | None:
        with self._lock:
            for size in (capacity, _round_up(capacity + 1)) if self.idle_bytes else ():
                if shelf := self._shelves.get((size, use)):
                    self._unshelve(block := next(reversed(shelf)))
                    return block
        return None

    def _new(self, capacity: int, use: Use) -> Block:
        if use != "shared":
            block = Block(capacity, use)
        else:
            try:
                # Only its blocks hold the file, so it is closed with the last.
                with self._lock:
                    file = (self._file and self._file()) or SharedFile()
                    self._file = weakref.ref(file)
                block = Block(capacity, use, file)
            except (OSError, AttributeError) as error:  # or an old C library
                self._faults.report(_NOT_SHARED, error)
                return self._reuse(capacity, "data") or self._new(capacity, "data")
        self._blocks[block.address] = block
        return block

    def _limit_for(self, block: Block) -> int:
        has_reserve = block.use != "chunk" and self.pinned_limit >= _RESERVES_CHUNKS
        return self.pinned_limit - (4 * _CHUNK if has_reserve else 0)

    def _make_room_to_pin(self, block: Block) -> None:
        """Free idle pinned buffers, so that ``block`` fits under the pinned limit."""
        excess = self.pinned_bytes + block.capacity - self._limit_for(block)
        if not 0 < excess <= self.pinned_bytes:
            return
        with self._lock:
            idle = deque(b for b in self._idle if b.is_pinned and b.use != "chunk")
            while idle and excess > 0:
                excess -= idle[0].capacity
                self._free(idle.popleft())
        self._background.free_later()

    def _pin_all(self) -> None:
        with suppress(IndexError):
            while True:
                self._pin(self._to_pin.popleft()())

    def _pin(self, block: Block | None) -> None:
        if not block or block.is_pinned or time.monotonic() < self._pin_again_at:
            return
        if self.pinned_bytes + block.capacity > self._limit_for(block):
            return
        try:
            block.pin(functools.partial(self._pinned.add, -block.capacity))
        except (MemoryError, CopyError) as error:
            self._faults.report(_NOT_PINNED, error)
            self._pin_again_at = time.monotonic() + _PIN_AGAIN_AFTER
            return
        self._pinned.add(block.capacity)
        with self._lock:
            if block in self._idle:
                self._shelve(block)

    def _free(self, block: Block) -> None:
        self._unshelve(block)
        self._background.discard(block)

    def _shelve(self, block: Block) -> None:
        shelf = self._shelves[block.capacity, block.use]
        shelf[block] = None
        shelf.move_to_end(block, last=block.is_pinned)

    def _unshelve(self, block: Block) -> None:
        del self._idle[block]
        del self._shelves[block.capacity, block.use][block]
        self._idle_bytes -= block.capacity


def _round_up(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes can share buffers."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step
