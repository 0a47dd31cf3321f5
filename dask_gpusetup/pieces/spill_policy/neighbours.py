"""Who else holds device memory for a while, and so is worth waiting for."""

from __future__ import annotations

from dask_gpusetup.pieces.spill_policy import allocation_hooks
from dask_gpusetup.runtime.gate import Ticket
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore


class Neighbours:
    """The tasks and the replies to peers that may hold memory now, beside a task.

    Use this on the event loop.
    """

    def __init__(
        self, runtime: WorkerRuntime, store: DeviceStore, ticket: Ticket
    ) -> None:
        self._gate = gate = runtime.gate
        self._store = store
        has_pool = any(memory.pool for memory in runtime.memories.values())
        is_sure = not has_pool and allocation_hooks.sees_every_allocation()
        self.tasks = {
            other
            for other in gate.admitted()
            if other is not ticket
            and other.key not in gate.schedule.waiting
            and (other.holds_memory or not is_sure)
        }
        self.sends = set(store.sends)

    def __bool__(self) -> bool:
        return bool(self.tasks or self.sends)

    def has_one_ended(self) -> bool:
        """Whether one has let go. A task's result is then stored, and can spill."""
        executing = self._gate.schedule.executing_keys()
        if not all(task.key in executing for task in self.tasks):
            return True
        is_same = all(
            self._gate.tickets.get(task.key, task) is task for task in self.tasks
        )
        return not (is_same and self.sends <= self._store.sends)
