"""What happens when device memory that is asked for cannot be had."""

from __future__ import annotations

import gc
import threading
import time
from typing import Any, cast

from dask.typing import Key
from distributed import Worker
from distributed.utils import thread_state

from dask_gpusetup.compat.store import WorkerSchedule
from dask_gpusetup.pieces.spill_policy import admission, spill_cudf
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.registry import release_caches

#: How long a task waits for another to finish, in seconds. That one may be waiting
#: for it in turn, in a way that cannot be seen from here.
_LONGEST_WAIT = 60.0
_POLL = 0.02


class OnDemand:
    """Called with the size of a failed allocation. Returns True to try it again."""

    def __init__(
        self,
        worker: Worker,
        store: DeviceStore,
        position: int,
        memory: DeviceMemory,
        cudf: bool,
    ) -> None:
        self._loop = worker.loop
        self._loop_thread = threading.get_ident()
        self._schedule = cast(WorkerSchedule, store.tier.schedule)
        self._store = store
        self._position = position
        self._memory = memory
        self._cudf = cudf
        self._waiting: set[Key] = set()
        self._lock = threading.Lock()
        self._thread = threading.local()

    def __call__(self, nbytes: int) -> bool:
        pool = self._memory.pool
        if pool and pool.maximum and nbytes > pool.maximum:
            admission.give_up()
            return False
        if self._store.is_prefetching():
            return False
        before = self._schedule.executing_keys()
        return (
            (self._cudf and spill_cudf.spill(nbytes))
            or self._store.spill_on_demand(nbytes, self._position)
            or self._is_new_failure(nbytes, before)
            or self._collect()
            or self._wait_for_other_task(before)
        )

    def _is_new_failure(self, nbytes: int, running: set[Key]) -> bool:
        """Return True to retry once, as a task may have freed memory since the failure.

        Return False when this thread's last attempt failed for the same size while the
        same tasks ran, since then none of them has ended.
        """
        is_task = getattr(thread_state, "key", None) in running
        failure = nbytes, running if is_task else None
        last, self._thread.failure = getattr(self._thread, "failure", None), failure
        return failure != last

    def _collect(self) -> bool:
        """Collect garbage, since a failed task's traceback keeps its arrays alive."""
        pool = self._memory.pool
        if pool is None:
            return False
        before = pool.allocated()
        gc.collect()
        release_caches()
        return pool.allocated() < before

    def _wait_for_other_task(self, running: set[Key]) -> bool:
        """Wait for one of the other tasks to end, since they hold all that is left."""
        key: Any = getattr(thread_state, "key", None)
        # The event loop, and a thread inside the store, would hold those tasks up.
        is_loop = threading.get_ident() == self._loop_thread
        if key not in running or is_loop or self._store.is_entered():
            return False
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._must_wait(key, running, deadline):
            time.sleep(_POLL)
        if running <= self._schedule.executing_keys():
            return False
        # The result of the task that ended can spill once the loop has stored it.
        stored = threading.Event()
        self._loop.add_callback(stored.set)
        return stored.wait(_LONGEST_WAIT)

    def _must_wait(self, key: Key, running: set[Key], deadline: float) -> bool:
        """Return True while all of ``running`` still run and one of them can end."""
        with self._lock:
            self._waiting.discard(key)
            now = self._schedule.executing_keys()
            # If all are waiting, the last to come gives way, and runs again later.
            is_stuck = now - {key} <= self._waiting or time.monotonic() > deadline
            if running <= now and not is_stuck:
                self._waiting.add(key)
            return key in self._waiting
