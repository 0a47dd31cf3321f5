"""How much room the allocators on one GPU leave for stored values.

Free memory is not one number. A pool's idle bytes serve only those who allocate from
it, and a cache gives bytes back to the driver only in the blocks in which it got them.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from dask_gpusetup.runtime.allocators.allocator import Usage


class Room(NamedTuple):
    """Stored bytes that compete for the same free bytes."""

    held: int
    free: int
    #: Whether ``free`` lies within a pool, where no other allocator can have it.
    is_pool: bool = False


def rooms(
    held: int,
    free: int,
    usages: Sequence[Usage],
    stored: Container[str | None],
    large: int,
    usual: int,
) -> list[Room]:
    """Divide ``held`` stored bytes among the allocators, with what each could get.

    ``free`` is the driver's figure. ``large`` is the size of a large recent value, and
    ``usual`` one that recent values share. A value does not say who allocated it, so
    each allocator of a module in ``stored`` is taken to hold as much of the store as it
    has handed out. The first room is the driver's own.
    """
    caches = [usage for usage in usages if usage.is_cache]
    # Idle bytes count only as far as spilling leaves them for the next value, and
    # not at all if the next task may use another library.
    spare = min(caches[0].reusable(usual), 2 * large) if len(caches) == 1 else 0
    rest, found = held, []
    for cache in caches:
        share = min(rest, cache.used or 0) if cache.module in stored else 0
        rest -= share
        if cache.maximum is not None:
            below_cap = cache.maximum - cache.reserved + cache.reusable(usual)
            found.append(Room(share, max(0, min(free + spare, below_cap))))
    outside = held - rest
    pools = []
    for pool in (u for u in usages if not u.is_cache and u.module in stored):
        used = min(rest, pool.reserved) if pool.used is None else pool.used
        room = free + max(0, pool.reserved - used)
        if pool.maximum is not None:
            room = max(0, min(room, pool.maximum - used))
        pools.append(Room(min(rest, used), room, is_pool=True))
        rest -= pools[-1].held
    # What is left is of an unknown allocator, or was freed while the figures were read.
    if rest > held - rest - outside:
        outside += rest
    return [Room(outside, free + spare), *found, *pools]
