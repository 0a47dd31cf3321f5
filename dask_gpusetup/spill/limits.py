"""How much the store may keep on one GPU."""

from __future__ import annotations

import time
from collections import deque

from dask_gpusetup.runtime import allocators
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.spill import registry
from dask_gpusetup.spill.rooms import Room, rooms

#: Memory is *short* when the store can get less than this fraction of its budget.
_SHORT = 0.9
#: How long a measurement of free memory is trusted, in seconds.
_FRESH = 0.1
#: The fraction of the headroom that must be really free, however fragmented caches are.
_SURE_HEADROOM = 0.75


class Limit:
    """A fixed number of bytes, or the worker's share while that is less.

    ``nbytes`` is None for no limit. ``memory`` is the worker's budget for the GPU.
    """

    #: Whether `shortfall` is worth a call before the next task starts.
    is_tight = False

    def __init__(self, nbytes: int | None, memory: DeviceMemory | None = None) -> None:
        self._asked = nbytes
        self.memory = memory or DeviceMemory()

    @property
    def nbytes(self) -> int | None:
        """The current limit."""
        return self._asked and self.memory.allowed(self._asked)

    def note_arrival(self, size: int) -> None:
        """Note a value that is about to take ``size`` bytes, or has just taken them."""

    def update(self, held: int, size: int) -> None:
        """Recompute the limit, with ``held`` bytes on the GPU and ``size`` to come."""

    def is_sure_of(self, held: int) -> bool:
        """Whether ``held`` bytes are known to fit, with no `update`. It never waits."""
        limit = self.nbytes
        return limit is None or held <= limit

    def shortfall(self, held: int) -> int:
        """How much more must spill because allocators' caches keep what has spilled."""
        return 0


class AutoLimit(Limit):
    """A fraction of the budget, lowered while much less memory is really available.

    Stored values may fill ``fraction`` of what ``memory`` allows of ``slot`` bytes. The
    rest is the *headroom*, which is for running tasks.
    """

    def __init__(self, fraction: float, slot: int, memory: DeviceMemory) -> None:
        self.memory = memory
        self._fraction = fraction
        self._slot = slot
        self._is_outside_pool = False
        #: The lowered limit while memory is short; None at other times.
        self._given_way: int | None = None
        self._measured_at = float("-inf")
        self._measured_limit = 0
        #: The bytes that may still arrive before free memory is measured again.
        self._allowance = 0
        #: The size of a large recent value, which tasks are likely to make again.
        self._large = 0
        self._recent: deque[int] = deque([0], maxlen=4)
        #: The idle bytes in caches that the last measurement did not count as free.
        self._uncounted = 0
        #: Whether an allocator is in use that cannot ask for room when it runs out.
        self._needs_headroom = False

    @property
    def nbytes(self) -> int:
        full, given_way = int(self._budget() * self._fraction), self._given_way
        return full if given_way is None else min(full, given_way)

    def note_arrival(self, size: int) -> None:
        self._allowance -= size
        self._large = max(size, self._large - self._large // 8)
        self._recent.append(size)

    def is_sure_of(self, held: int) -> bool:
        return self._is_fresh() and held <= self._measured_limit

    def _is_fresh(self) -> bool:
        # Asking the driver costs more than storing a small array.
        return self._allowance > 0 and time.monotonic() < self._measured_at + _FRESH

    def update(self, held: int, size: int) -> None:
        if self._is_fresh():
            return
        found = self._measure(held)
        given_way = self._given_way
        is_short = given_way is not None and held + size > given_way
        # Freeing memory may wait for every running kernel.
        if is_short and (self._uncounted or allocators.has_unmeasured_cache()):
            self.memory.release_caches()
            found = self._measure(held)
        self.is_tight |= self._is_nearly_full(found, held)

    def shortfall(self, held: int) -> int:
        if missing := self._missing(held):
            self.memory.release_caches()
            missing = self._missing(held)
        return missing

    def _missing(self, held: int) -> int:
        # If the caches keep less than this, spilling down to the limit frees enough.
        found = [
            room
            for room in self._measure(held)
            if not room.is_pool and self._uncounted > (room.held + room.free) // 64
        ]
        # Only this clears the flag: a task may start before `update` sees a result.
        self.is_tight = self._is_nearly_full(found, held)
        sure = [int(self._headroom(r, held) * _SURE_HEADROOM) - r.free for r in found]
        return max([0, *sure])

    def _is_nearly_full(self, found: list[Room], held: int) -> bool:
        is_full = any(room.free < 2 * self._headroom(room, held) for room in found)
        return is_full and self._needs_headroom

    def _budget(self) -> int:
        return self.memory.allowed(self._slot, in_pool=not self._is_outside_pool)

    def _headroom(self, room: Room, held: int) -> int:
        large = self._large if room.held in (0, held) else min(self._large, room.held)
        return max(int((room.held + room.free) * (1 - self._fraction)), 2 * large)

    def _measure(self, held: int) -> list[Room]:
        """Measure free memory, set the lowered limit, and return the rooms used."""
        # A gap in a cache is sure to fit the next value only while their sizes repeat.
        recent = list(self._recent)
        usual = max(recent) if recent.count(max(recent)) > 1 else 0
        usages, free = self.memory.usages(), self.memory.free()
        every = rooms(held, free, usages, registry.stored_modules(), self._large, usual)
        found = [room for room in every if room.held]
        self._is_outside_pool = any(not room.is_pool for room in found)
        found = found or [max(every, key=lambda room: room.free)]
        idle = sum(usage.idle for usage in usages if usage.is_cache)
        self._uncounted = idle - (every[0].free - free)
        self._needs_headroom = any(usage.gaps is not None for usage in usages)

        is_shared = sum(room.is_pool for room in found) + self._is_outside_pool > 1
        limits = []
        for room in found:
            available = (room.held if is_shared else held) + room.free
            limit = max(0, available - self._headroom(room, held))
            # Eviction ignores which allocator a value is from. So if several allocators
            # hold values, only one that is over its own limit lowers the store's.
            is_binding = room.held > limit or not is_shared
            if is_binding and available < self._budget() * _SHORT:
                limits.append(limit)
        self._given_way = min(limits, default=None)
        self._measured_limit, self._measured_at = self.nbytes, time.monotonic()
        self._allowance = min(room.free for room in found) // 32
        return found
