"""Making what the store has let go of really free, between tasks.

An allocator keeps freed bytes in a cache, and Python keeps a failed task's arrays in
its traceback. Freeing either may wait for the GPU, so it is done in threads.
"""

from __future__ import annotations

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from distributed import Worker

from dask_gpusetup.compat.store import WorkerSchedule
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.periodic import periodically
from dask_gpusetup.spill import registry
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.ledger import Account
from dask_gpusetup.spill.libraries import numba
from dask_gpusetup.spill.usage import Usage

_SECONDS = 0.25
#: A failure that leaves fewer bytes behind is not worth a garbage collection.
_LEAST_GARBAGE = 2**20


@contextmanager
def allocator_upkeep(
    worker: Worker, store: DeviceStore, memories: list[DeviceMemory]
) -> Iterator[None]:
    """Within a block, look after the allocators before tasks, and now and then."""
    upkeep = _Upkeep(worker, store, memories)
    store.tasks.before_each, store.tasks.on_failure = (
        upkeep.before_task,
        upkeep.on_failure,
    )
    try:
        with periodically(worker, "allocators", upkeep.tick, _SECONDS):
            yield
    finally:
        store.tasks.before_each = store.tasks.on_failure = None


class _Upkeep:
    def __init__(
        self, worker: Worker, store: DeviceStore, memories: list[DeviceMemory]
    ) -> None:
        self._schedule = WorkerSchedule(worker)
        self._store = store
        self._memories = dict(zip(store.tier.accounts, memories, strict=True))
        #: The error of a task whose arrays may not have been collected yet.
        self._failure: str | None = None
        self._collecting = threading.Lock()
        #: The bytes in use outside the store, after the last collection.
        self._unstored = 0
        self._last_seen: object = None
        self._ticking: asyncio.Future[None] | None = None

    def before_task(self) -> None:
        if self._failure is not None or any(
            gpu.limit.is_tight for gpu in self._memories
        ):
            self._run(self._make_headroom)

    def on_failure(self, error: str) -> None:
        if registry.is_in_use():
            self._failure = (self._failure or "") + error

    def tick(self) -> None:
        if self._ticking is not None and not self._ticking.done():
            return
        now, is_idle = self._store.statistics(), not self._schedule.running()
        seen = now.spill_count, now.device_bytes, is_idle
        has_moved = seen != self._last_seen and (now.spill_count or now.device_bytes)
        self._last_seen = seen
        if has_moved or self._failure is not None:
            trim = self._store.in_thread(self._run, lambda: self._trim(is_idle))
            self._ticking = asyncio.ensure_future(trim)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            with driver.current_context():
                self._collect()
                work()
        except Exception as error:
            self._store.faults.report("Free GPU memory cannot be measured", error)

    def _make_headroom(self) -> None:
        """Spill until a task has room. Without a pool, its own failure cannot."""
        for gpu in self._memories:
            while missing := gpu.limit.shortfall(held := gpu.nbytes):
                self._store.spill_on_demand(missing, gpu.position)
                if gpu.nbytes >= held:
                    break

    def _trim(self, is_idle: bool) -> None:
        """Give back what the caches hold above the limit."""
        for gpu in self._memories:
            limit = gpu.limit.nbytes
            idle = sum(usage.idle for usage in self._usages(gpu) if usage.is_cache)
            if limit is not None and idle and gpu.nbytes + idle > limit:
                # Tasks use the other caches again. Numba's is only a queue of frees.
                with driver.current_context(gpu.ordinal):
                    (registry.release_caches if is_idle else numba.release_cache)()

    def _collect(self) -> None:
        """Free the arrays in the cycle that a failed task's traceback is part of."""
        with self._collecting:
            if (failure := self._failure) is None:
                return
            has_left_arrays = self._in_use() > self._unstored + _LEAST_GARBAGE
            if has_left_arrays or is_out_of_memory(Exception(failure)):
                gc.collect()
                registry.release_caches()
            self._unstored = self._in_use()
            if self._failure is failure:
                self._failure = None

    def _usages(self, gpu: Account) -> list[Usage]:
        return registry.usages(self._memories[gpu].pool, ordinal=gpu.ordinal)

    def _in_use(self) -> int:
        """Return the bytes that allocators have handed out, less the store's."""
        used = (
            usage.used or 0 for gpu in self._memories for usage in self._usages(gpu)
        )
        return sum(used) - self._store.tier.ledger.device_bytes
