"""Where the piece that allocates device memory meets the one that can free some."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol


class Pool(Protocol):
    #: The most bytes that it will hand out; ``None`` for no limit.
    maximum: int | None
    #: Whether its memory is managed, and so can move to the host.
    managed: bool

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
    #: Called in the allocating thread with the bytes that an allocator could not give,
    #: and its maximum if it has one. It returns whether to try again.
    on_out_of_memory: Callable[[int, int | None], bool] | None = None
    #: Returns the bytes of the share that libraries hold outside the pool.
    held_outside_pool: Callable[[], int] = lambda: 0
    #: Sets the libraries' caps anew. Call it when the pool or a cache has changed.
    adjust_caps: Callable[[], object] = lambda: None

    @contextmanager
    def shared(
        self, share: int, held: Callable[[], int], adjust: Callable[[], object]
    ) -> Iterator[None]:
        """Set `share`, `held_outside_pool` and `adjust_caps` for a block."""
        before = self.share, self.held_outside_pool, self.adjust_caps
        self.share, self.held_outside_pool, self.adjust_caps = share, held, adjust
        try:
            yield
        finally:
            self.share, self.held_outside_pool, self.adjust_caps = before

    def make_room(self, nbytes: int) -> bool:
        """The pool's failure callback."""
        handler, pool = self.on_out_of_memory, self.pool
        return handler is not None and handler(nbytes, pool.maximum if pool else None)
