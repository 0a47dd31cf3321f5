"""What each allocator holds, and how much room that leaves for stored values.

Free memory is not one number. A pool's idle bytes serve only those who allocate from
it, and a cache gives bytes back to the driver only in the blocks in which it got them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Usage(NamedTuple):
    """One allocator's bytes on one of the worker's GPUs."""

    #: Handed out and not yet returned; None if the allocator does not say.
    used: int | None
    #: Taken from the driver, in use or not.
    reserved: int
    #: The most that it will take; None for no limit, or none that is known.
    maximum: int | None = None
    #: A cache can be made to give idle bytes back. A pool keeps them.
    is_cache: bool = False
    #: The idle bytes of a cache that are sure to serve a large value.
    reusable: int = 0
    #: False if no stored value can have come from it.
    is_stored: bool = True

    @property
    def idle(self) -> int:
        return max(0, self.reserved - (self.used or 0))


class Room(NamedTuple):
    """Stored bytes that compete for the same free bytes."""

    held: int
    free: int
    #: Whether ``free`` lies within a pool, where no other allocator can have it.
    is_pool: bool = False


def reusable(idle: int, blocks: int, large: int) -> int:
    """Return ``idle`` if its ``blocks`` are what values of size ``large`` left behind.

    Blocks of other sizes may be splinters between live arrays, which serve nobody.
    """
    return idle if large * blocks <= idle <= (large + large // 16 + 512) * blocks else 0


def rooms(held: int, free: int, usages: Sequence[Usage], large: int) -> list[Room]:
    """Divide ``held`` stored bytes among the allocators, with what each could get.

    ``free`` is the driver's figure, and ``large`` the size of a large recent value. A
    value does not say who allocated it, so each allocator is taken to hold as much of
    the store as it has handed out. The first room is the driver's own.
    """
    caches = [usage for usage in usages if usage.is_cache]
    # Idle bytes count only as far as spilling leaves them for the next value, and
    # not at all if the next task may use another library.
    spare = min(caches[0].reusable, 2 * large) if len(caches) == 1 else 0
    rest, found = held, []
    for cache in caches:
        share = min(rest, cache.used or 0) if cache.is_stored else 0
        rest -= share
        if cache.maximum is not None:
            below_cap = cache.maximum - cache.reserved + cache.reusable
            found.append(Room(share, max(0, min(free + spare, below_cap))))
    outside = held - rest
    pools = []
    for pool in (usage for usage in usages if not usage.is_cache):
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
