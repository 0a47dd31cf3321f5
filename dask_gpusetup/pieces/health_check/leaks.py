"""Notice device memory that an idle worker holds, and no stored result explains."""

from __future__ import annotations

import gc
import os

from dask.utils import format_bytes

from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.gpu_watch import Problem, in_thread
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill import registry
from dask_gpusetup.spill.device_store import DeviceStore

#: How many looks in a row must find the worker idle.
_IDLE_LOOKS = 3


class LeakWatch:
    """Measures once in each idle spell, and again whenever stored results change."""

    def __init__(self, runtime: WorkerRuntime, device: Device, threshold: int) -> None:
        self._runtime = runtime
        self._device = device
        self._threshold = threshold
        self._state = runtime.worker.state
        self._seen: object = None
        self._idle_looks = 0
        self.problem: Problem | None = None

    async def look(self) -> None:
        before = self._activity()
        self._idle_looks = (
            self._idle_looks + 1 if before and before == self._seen else 0
        )
        self._seen = before
        # A flagged worker is measured on, since a `client.run` may free the memory.
        if self._idle_looks == _IDLE_LOOKS or (self._idle_looks and self.problem):
            stored = self._stored()
            leaked = await in_thread(lambda: self._leaked(stored))
            if self._activity() == before:
                self.problem = self._describe(leaked) if leaked else None

    def _activity(self) -> tuple[int, int, int] | None:
        """Return what changes with any work, or ``None`` while work goes on."""
        state = self._state
        if state.all_running_tasks or state.actors or state.in_flight_tasks:
            return None
        return state.executed_count, len(state.data), self._stored()

    def _stored(self) -> int:
        store = self._runtime.worker.data
        if isinstance(store, DeviceStore):
            return store.statistics().device_bytes
        return self._state.nbytes  # Some of it may be on the host.

    def _leaked(self, stored: int) -> int:
        """Return the unexplained bytes, or 0 if they are within the threshold."""
        leaked = self._in_use() - stored
        if leaked > self._threshold and not self.problem:
            gc.collect()  # A failed task's traceback keeps its arrays alive.
            leaked = self._in_use() - stored
        return leaked if leaked > self._threshold else 0

    def _in_use(self) -> int:
        """Return the process's bytes, less those that its allocators can use again."""
        usages = registry.usages(self._runtime.memory.pool)
        held = nvml.memory_by_process(self._device)
        # In a container NVML gives the host's PIDs, but a GPU's only user is this one.
        own = held.get(os.getpid()) or (len(held) == 1 and next(iter(held.values())))
        if not own:
            return sum(usage.used or 0 for usage in usages)
        return own - sum(usage.idle for usage in usages)

    def _describe(self, leaked: int) -> Problem:
        return Problem(
            "leak",
            f"it is idle, and holds {format_bytes(leaked)} on {self._device} beyond "
            "the results that it stores",
            "Look for globals, caches and threads that keep device memory after their "
            "task, or set HealthCheck(replace_leaking=True)",
        )
