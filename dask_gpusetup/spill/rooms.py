"""How much room the allocators on one GPU leave for stored values.

Free memory is not one number. A pool's idle bytes serve only its own users, and a
caching allocator can return memory to the driver only in whole blocks.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from dask_gpusetup.runtime.allocators.allocator import Usage


class Room(NamedTuple):
    """The stored bytes of one or more allocators, and the bytes free to them."""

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

    ``free`` is the driver's free memory. ``large`` is the size of a large recent value,
    and ``usual`` a size that recent values share. The store does not know who allocated
    a value, so all that an allocator of a module in ``stored`` has handed out is
    assumed to be stored values. The first room is for memory outside any pool.
    """
    caches = [usage for usage in usages if usage.is_cache]
    # A cache's idle bytes count as free only if the next value can reuse them, and not
    # at all if the next task may use another library.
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
