"""How much the store may keep on one GPU."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from dask_gpusetup.runtime.device_memory import Pool
from dask_gpusetup.spill import registry
from dask_gpusetup.spill.usage import Room, rooms

#: Memory is short when less than this part of the budget can be had.
_SHORT = 0.9
#: How long a measurement of free memory is trusted, in seconds.
_FRESH = 0.1
#: The part of its headroom that a task gets, however the caches are split.
_SURE_HEADROOM = 0.75


class Limit:
    """A fixed number of bytes, or None for no limit."""

    #: Whether `shortfall` is worth a call before the next task starts.
    is_tight = False

    def __init__(self, nbytes: int | None) -> None:
        #: The current limit.
        self.nbytes = nbytes

    def update(
        self, held: int, size: int, release_caches: Callable[[], None]
    ) -> int | None:
        """The limit as ``size`` bytes arrive; ``held`` are on the device."""
        return self.nbytes

    def is_sure_of(self, held: int, size: int) -> bool:
        """Return True if ``held`` bytes, of which ``size`` are new, are known to fit.

        The new bytes are then counted, and need no `update`. This never waits.
        """
        limit = self.nbytes
        return limit is None or held <= limit

    def shortfall(self, held: int) -> int:
        """How much more must spill, since what has spilled is stuck in caches."""
        return 0


class CappedLimit(Limit):
    """A fixed number of bytes, or the worker's ``share`` while that is less."""

    def __init__(self, nbytes: int, share: Callable[[], int | None]) -> None:
        self._asked = nbytes
        self._share = share

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return min(self._asked, self._share() or self._asked)


class AutoLimit(Limit):
    """A part of the budget, or of what can really be had when that is much less.

    Parameters
    ----------
    fraction
        The part that stored values may fill. The rest is for running tasks.
    budget
        Returns the most that this worker could ever allocate.
    free
        Returns what the driver could give it now.
    pool
        Returns the worker's own pool, if it has one. Other allocators are found.
    ordinal
        The GPU, if it is not the worker's first.
    """

    def __init__(
        self,
        fraction: float,
        budget: Callable[[], int],
        free: Callable[[], int],
        pool: Callable[[], Pool | None] = lambda: None,
        ordinal: int | None = None,
    ) -> None:
        self._ordinal = ordinal
        self._fraction = fraction
        self._whole = budget
        self._free = free
        self._pool = pool
        self._is_outside_pool = False
        self._given_way: int | None = None
        self._measured_at = float("-inf")
        self._measured_limit = 0
        #: The bytes that may still arrive before free memory is measured again.
        self._allowance = 0
        self._large = 0
        self._recent: deque[int] = deque([0], maxlen=4)
        #: The idle bytes in caches that the last measurement did not count as free.
        self._uncounted = 0

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        full, given_way = int(self._budget() * self._fraction), self._given_way
        return full if given_way is None else min(full, given_way)

    def is_sure_of(self, held: int, size: int) -> bool:
        # Asking the driver costs more than storing a small array.
        is_fresh = time.monotonic() < self._measured_at + _FRESH
        if is_fresh and size < self._allowance and held <= self._measured_limit:
            self._count_arrival(size)
            return True
        return False

    def _count_arrival(self, size: int) -> None:
        self._allowance -= size
        # The size of a large recent value, which tasks are likely to make again.
        self._large = max(size, self._large - self._large // 8)
        self._recent.append(size)

    def update(self, held: int, size: int, release_caches: Callable[[], None]) -> int:
        if size:
            self._count_arrival(size)
        if self._allowance > 0 and time.monotonic() < self._measured_at + _FRESH:
            return self.nbytes
        found = self._measure(held)
        given_way = self._given_way
        is_short = given_way is not None and held + size > given_way
        # Freeing memory may wait for every running kernel.
        if is_short and (self._uncounted or registry.has_unmeasured_cache()):
            release_caches()
            found = self._measure(held)
        self.is_tight |= self._is_nearly_full(found, held)
        return self.nbytes

    def shortfall(self, held: int) -> int:
        if missing := self._missing(held):
            registry.release_caches()
            missing = self._missing(held)
        return missing

    def _missing(self, held: int) -> int:
        # With less in the caches, the limit's own spilling frees enough.
        found = [
            room
            for room in self._measure(held)
            if not room.is_pool and self._uncounted > (room.held + room.free) // 64
        ]
        # It stays set, as tasks may start before `update` has seen the last results.
        self.is_tight = self._is_nearly_full(found, held)
        sure = [int(self._headroom(r, held) * _SURE_HEADROOM) - r.free for r in found]
        return max([0, *sure])

    def _is_nearly_full(self, found: list[Room], held: int) -> bool:
        return any(room.free < 2 * self._headroom(room, held) for room in found)

    def _budget(self) -> int:
        pool, whole = self._pool(), self._whole()
        maximum = None if pool is None or self._is_outside_pool else pool.maximum
        return min(whole, maximum or whole)

    def _headroom(self, room: Room, held: int) -> int:
        large = self._large if room.held in (0, held) else min(self._large, room.held)
        return max(int((room.held + room.free) * (1 - self._fraction)), 2 * large)

    def _measure(self, held: int) -> list[Room]:
        """Work out how far the limit gives way, and return the rooms that decide it."""
        # A cached block is sure to fit the next value only while their sizes repeat.
        recent = list(self._recent)
        usual = max(recent) if recent.count(max(recent)) > 1 else 0
        usages = registry.usages(self._pool(), usual, self._ordinal)
        free = self._free()
        every = rooms(held, free, usages, self._large)
        found = [room for room in every if room.held]
        self._is_outside_pool = any(not room.is_pool for room in found)
        found = found or [max(every, key=lambda room: room.free)]
        idle = sum(usage.idle for usage in usages if usage.is_cache)
        self._uncounted = idle - (every[0].free - free)

        is_shared = sum(room.is_pool for room in found) + self._is_outside_pool > 1
        limits = []
        for room in found:
            available = (room.held if is_shared else held) + room.free
            limit = max(0, available - self._headroom(room, held))
            # Values leave in an order that ignores their allocators. So a room that
            # overflows sets the limit for all, and the others set none.
            is_binding = room.held > limit or not is_shared
            if is_binding and available < self._budget() * _SHORT:
                limits.append(limit)
        self._given_way = min(limits, default=None)
        self._measured_limit, self._measured_at = self.nbytes, time.monotonic()
        self._allowance = min(room.free for room in found) // 32
        return found
