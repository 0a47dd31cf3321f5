"""Where the piece that allocates device memory meets the one that can free some."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


class Pool(Protocol):
    #: The most bytes that it will hand out; ``None`` for no limit.
    maximum: int | None

    def allocated(self) -> int:
        """Bytes handed out and not yet returned."""

    def reserved(self) -> int:
        """Bytes taken from the device, in use or not."""


@dataclass
class DeviceMemory:
    """One for each GPU of a worker. Either side may come, go or change at any time."""

    pool: Pool | None = None
    #: The most that the worker may allocate here, if that is less than its slot.
    share: int | None = None
    #: Called in the allocating thread with the bytes that the pool could not give.
    #: It returns whether it freed any, so that trying again is worth while.
    on_out_of_memory: Callable[[int], bool] | None = None

    def make_room(self, nbytes: int) -> bool:
        handler = self.on_out_of_memory
        return handler is not None and handler(nbytes)
