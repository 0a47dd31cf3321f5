"""Find the tasks and transfers whose end may free device memory for a waiting task."""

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
        sees_all = not has_pool and allocation_hooks.sees_every_allocation()
        # Go by Dask's executing tasks, not by our tickets: a task keeps its inputs on
        # the GPU from just before its ticket is made until just after it is dropped.
        self._tickets = {
            key: gate.tickets.get(key)
            for key in gate.schedule.executing_keys() - {ticket.key}
            if not sees_all
            or store.device_keys(gate.schedule.inputs(key))
            or (key in gate.tickets and gate.tickets[key].holds_memory)
        }
        self._sends = set(store.sends)

    def __bool__(self) -> bool:
        return bool(self._tickets or self._sends)

    def can_end(self) -> bool:
        """False if there is none, or if all wait inside an allocation."""
        are_stuck = (each and each.awaits_memory for each in self._tickets.values())
        return bool(self._sends) or not all(are_stuck)

    def has_one_ended(self) -> bool:
        """Whether one has ended. A task's result is then stored, and can spill."""
        now = self._gate.tickets
        return (
            not self._tickets.keys() <= self._gate.schedule.executing_keys()
            # One that was retried at once has a new ticket.
            or any(t and now.get(key, t) is not t for key, t in self._tickets.items())
            or not self._sends <= self._store.sends
        )
