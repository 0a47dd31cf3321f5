"""What a store has on each of its worker's GPUs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.eviction import EvictionOrder, Schedule
from dask_gpusetup.spill.limits import Limit

if TYPE_CHECKING:
    from dask_gpusetup.spill.ledger import Allocation


class Account:
    """One GPU's bytes, limit and order of eviction, changed under the store's lock.

    Room is made on each GPU by itself. A value that lies on several is taken apart as
    a whole, but its bytes leave only the GPUs that are short of room.
    """

    def __init__(self, position: int, schedule: Schedule) -> None:
        #: The GPU's place in the worker's slot.
        self.position = position
        self.limit = Limit(None)
        self.order = EvictionOrder(schedule)
        self.nbytes = 0
        #: The size of the allocations that are being copied out.
        self.leaving_bytes = 0
        #: Allocations that only frames keep alive, so that a spill would free them.
        self.loose: OrderedDict[Allocation, None] = OrderedDict()

    @property
    def ordinal(self) -> int:
        return driver.own_ordinal() + self.position

    def is_over_limit(self) -> bool:
        limit = self.limit.nbytes
        return limit is not None and self.nbytes > limit


#: Bytes by GPU. A GPU with none is left out.
Sizes: TypeAlias = dict[Account, int]


def totals(sizes: Iterable[tuple[Account, int]]) -> Sizes:
    found: Sizes = {}
    for account, nbytes in sizes:
        if nbytes:
            found[account] = found.get(account, 0) + nbytes
    return found
