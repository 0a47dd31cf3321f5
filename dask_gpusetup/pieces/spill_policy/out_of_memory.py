"""What happens inside an allocation of device memory that has failed."""

from __future__ import annotations

import asyncio
import gc
import threading
from contextlib import suppress

from dask.utils import format_bytes

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.pieces.spill_policy.neighbours import Neighbours
from dask_gpusetup.runtime import cudf_spilling
from dask_gpusetup.runtime.gate import Ticket, current_ticket
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore

#: How long a task waits for another to finish, in seconds. That one may be waiting
#: for it in turn, in a way that cannot be seen from here.
_LONGEST_WAIT = 60.0


class OnDemand:
    """Spills when an allocation on one GPU fails. It returns True to try again.

    It is called in the thread that allocates. RMM retries for as long as it is told to,
    and never says that it has succeeded. So a second failure of one size gets another
    try only if there is more room by now.
    """

    def __init__(
        self, runtime: WorkerRuntime, store: DeviceStore, position: int, total: int
    ) -> None:
        self._runtime = runtime
        self._store = store
        self._position = position
        self._total = total
        self._loop = asyncio.get_running_loop()
        #: By thread ID, the size that last failed with nothing to spill, and `_room`
        #: then. Not a `threading.local`, which a C++ thread gets anew at each call.
        self._failures: dict[int, tuple[int, int]] = {}

    def __call__(self, nbytes: int, maximum: int | None) -> bool:
        if self._store.evicts_nothing():
            return False
        ticket = current_ticket.get()
        if nbytes <= (maximum or self._total) and (
            self._free(nbytes) or (ticket and self._wait_for_neighbour(ticket, nbytes))
        ):
            return True
        if ticket:
            ticket.refused_bytes = nbytes
        return False

    def _free(self, nbytes: int) -> bool:
        thread, room = threading.get_ident(), self._room()
        last_size, last_room = self._failures.pop(thread, (0, 0))
        if cudf_spilling.spill(nbytes) or self._spill(nbytes):
            return True
        # A failed task's traceback keeps its arrays, and stored values, alive.
        gc.collect()
        if self._spill(nbytes):
            return True
        if nbytes == last_size and self._room() <= min(room, last_room):
            return False
        self._failures[thread] = nbytes, self._room()
        return True

    def _spill(self, nbytes: int) -> bool:
        return self._store.spill_on_demand(nbytes, self._position)

    def _room(self) -> int:
        """A figure that rises when memory is freed, to the driver or to the pool."""
        memory = self._runtime.memories[driver.own_ordinal() + self._position]
        pool = memory.pool
        with suppress(SetupError):  # the context is dead
            return memory.free() - (pool.allocated() if pool else 0)
        return 0

    def _wait_for_neighbour(self, ticket: Ticket, nbytes: int) -> bool:
        """Wait for another task or a send to end, since they hold all that is left."""
        # Waiting on the event loop, or inside the store, would keep them from ending.
        is_loop = not self._store.tier.background.may_wait()
        if is_loop or self._store.is_entered() or not self._loop.is_running():
            return False
        waiting = self._wait(ticket, nbytes)
        return asyncio.run_coroutine_threadsafe(waiting, self._loop).result()

    async def _wait(self, ticket: Ticket, nbytes: int) -> bool:
        gate = self._runtime.gate
        others = Neighbours(self._runtime, self._store, ticket)
        # If all the others wait as well, the last to come fails, and so frees its part.
        if not others.can_end():
            return False
        reason = (
            f"Task {ticket.key!r} needs {format_bytes(nbytes)} of GPU memory, and "
            f"waits up to {_LONGEST_WAIT:.0f} s for another task to end. Use fewer "
            "threads (--nthreads) or smaller chunks."
        )
        ticket.awaits_memory = True
        try:
            with gate.warning_if_slow(reason):
                return await gate.until(others.has_one_ended, _LONGEST_WAIT)
        finally:
            ticket.awaits_memory = False
