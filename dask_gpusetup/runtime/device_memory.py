"""The budget of each of a worker's GPUs: how much it may hold, and how much is free."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime import allocators, cudf_spilling
from dask_gpusetup.runtime.allocators.allocator import Usage


class Pool(Protocol):
    #: The most bytes that it will hand out; ``None`` for no limit.
    maximum: int | None
    #: Whether its memory is managed, and so can move to the host.
    managed: bool

    def allocated(self) -> int:
        """Bytes handed out and not yet returned."""

    def reserved(self) -> int:
        """Bytes taken from the device, in use or not."""


class LibraryCaps(Protocol):
    """What holds the libraries outside the pool to the worker's share."""

    def adjust(self) -> object:
        """Set each library's cap anew, from what the pool and the others take."""

    def held(self, ordinal: int) -> int:
        """The bytes that those libraries hold on a GPU."""


@dataclass
class DeviceMemory:
    """One GPU's budget: the state that the pieces which use its memory share.

    `RMMPool` sets `pool`, `MemoryShare` sets `share` and `caps`, and `SpillPolicy` sets
    `on_out_of_memory`. Each may come, go or change at any time. `usages`, `free` and
    `release_caches` may wait for the GPU, so keep them off the event loop.
    """

    ordinal: int = 0
    pool: Pool | None = None
    #: The most that the worker may allocate here, if that is less than its slot.
    share: int | None = None
    caps: LibraryCaps | None = None
    #: Called in the allocating thread with the bytes that an allocator could not give,
    #: and its maximum if it has one. It returns whether to try again.
    on_out_of_memory: Callable[[int, int | None], bool] | None = None

    def allowed(self, nbytes: int, *, in_pool: bool = False) -> int:
        """Cap ``nbytes`` at `share`, and with ``in_pool`` at the pool's maximum too."""
        pool = self.pool if in_pool else None
        return min(nbytes, self.share or nbytes, (pool and pool.maximum) or nbytes)

    def free(self) -> int:
        """Return the bytes that the driver could give now."""
        return driver.free_memory(self.ordinal)

    def usages(self) -> list[Usage]:
        """Return the figures of the worker's pool, and of each other allocator."""
        if (pool := self.pool) is None:
            return allocators.usages(self.ordinal)
        own = Usage(pool.allocated(), pool.reserved(), pool.maximum, module="rmm")
        return [own, *allocators.usages(self.ordinal, but="rmm")]

    def release_caches(self) -> None:
        """Empty every cache in the process, and let other libraries have the bytes."""
        allocators.release_caches()
        self.adjust_caps()

    def adjust_caps(self) -> None:
        """Call this when the pool has changed."""
        if caps := self.caps:
            caps.adjust()

    def make_room(self, nbytes: int) -> bool:
        """The pool's failure callback."""
        handler, pool = self.on_out_of_memory, self.pool
        if handler is None:
            return cudf_spilling.spill(nbytes)
        return handler(nbytes, pool.maximum if pool else None)


class DeviceMemories(dict[int, DeviceMemory]):
    """A worker's budgets, by the GPU's ordinal. Each is made when first asked for."""

    def __missing__(self, ordinal: int) -> DeviceMemory:
        return self.setdefault(ordinal, DeviceMemory(ordinal))

    def used(self) -> int:
        """Return the bytes that allocators have handed out, on all of its GPUs."""
        ordinals = driver.own_ordinals() if allocators.is_in_use() else ()
        return sum(usage.used or 0 for n in ordinals for usage in self[n].usages())
