"""Return the memory of spilled and deleted values to the driver, between tasks.

An allocator keeps freed bytes in a cache, and Python keeps a failed task's arrays in
its traceback. Freeing either may wait for every running kernel, so it is done in
threads, and only if memory is short or a task has failed.
"""

from __future__ import annotations

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.spill_policy import allocation_hooks
from dask_gpusetup.runtime import allocators
from dask_gpusetup.runtime.allocators.numba import Numba
from dask_gpusetup.runtime.gate import Proceed, TaskHooks, Ticket
from dask_gpusetup.runtime.periodic import periodically
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore

_SECONDS = 0.25
#: A failure that leaves fewer bytes behind is not worth a garbage collection.
_LEAST_GARBAGE = 2**20


@contextmanager
def allocator_upkeep(runtime: WorkerRuntime, store: DeviceStore) -> Iterator[None]:
    """Within a block, look after the allocators before tasks, and now and then."""
    upkeep = _Upkeep(runtime, store)
    hooks = TaskHooks(around=upkeep.around_task, on_thread=upkeep.before_task)
    with (
        runtime.gate.hooked(Stage.SPILL - 1, hooks),
        periodically(runtime.worker, "allocators", upkeep.tick, _SECONDS),
    ):
        yield


class _Upkeep:
    def __init__(self, runtime: WorkerRuntime, store: DeviceStore) -> None:
        self._schedule = runtime.gate.schedule
        self._store = store
        self._gpus = store.tier.accounts
        self._runtime = runtime
        #: Failed tasks whose arrays may not have been collected yet.
        self._failed: list[Ticket] = []
        self._collecting = threading.Lock()
        #: The bytes in use outside the store, after the last collection.
        self._unstored = 0
        self._last_seen: object = None
        self._ticking: asyncio.Future[None] | None = None

    def before_task(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        allocation_hooks.renew()
        if ticket and (self._failed or any(gpu.limit.is_tight for gpu in self._gpus)):
            self._run(self._make_headroom)
        return call()

    async def around_task(self, proceed: Proceed, ticket: Ticket) -> Any:
        event = await proceed()
        if type(event) is ExecuteFailureEvent and allocators.is_in_use():
            self._failed.append(ticket)
        return event

    def tick(self) -> None:
        allocation_hooks.renew()
        if self._ticking is not None and not self._ticking.done():
            return
        now, is_idle = self._store.statistics(), not self._schedule.running()
        seen = now.spill_count, now.device_bytes, is_idle
        has_moved = seen != self._last_seen and (now.spill_count or now.device_bytes)
        self._last_seen = seen
        if has_moved or self._failed:
            trim = self._store.in_thread(self._run, lambda: self._trim(is_idle))
            self._ticking = asyncio.ensure_future(trim)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            with driver.current_context():
                self._collect()
                work()
        except Exception as error:  # upkeep must not fail the task that follows
            self._store.faults.report("Free GPU memory cannot be measured", error)

    def _make_headroom(self) -> None:
        """Spill until a task has room. Not every allocator can ask for that."""
        for gpu in self._gpus:
            while missing := gpu.limit.shortfall(held := gpu.nbytes):
                self._store.spill_on_demand(missing, gpu.position)
                if gpu.nbytes >= held:
                    break

    def _trim(self, is_idle: bool) -> None:
        """Give back what the caches hold above the limit."""
        for gpu in self._gpus:
            limit, memory = gpu.limit.nbytes, gpu.limit.memory
            idle = sum(usage.idle for usage in memory.usages() if usage.is_cache)
            if limit is not None and idle and gpu.nbytes + idle > limit:
                # Tasks use the other caches again. Numba's is only a queue of frees.
                with driver.current_context(gpu.ordinal):
                    (memory.release_caches if is_idle else Numba().release)()

    def _unstored_now(self) -> int:
        used = self._runtime.memories.used()
        return max(0, used - self._store.tier.ledger.device_bytes)

    def _collect(self) -> None:
        """Free the arrays in the cycle that a failed task's traceback is part of."""
        with self._collecting:
            if not (failed := self._failed.copy()):
                return
            in_use = self._unstored_now()
            has_left_arrays = in_use > self._unstored + _LEAST_GARBAGE
            if has_left_arrays or any(ticket.ran_out for ticket in failed):
                gc.collect()
                self._runtime.memory.release_caches()
                in_use = self._unstored_now()
            self._unstored = in_use
            del self._failed[: len(failed)]
