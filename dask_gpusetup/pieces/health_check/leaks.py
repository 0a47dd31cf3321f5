"""Notice device memory that an idle worker holds, and no stored result explains."""

from __future__ import annotations

import gc
import os
from collections.abc import Sequence

from dask.utils import format_bytes

from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.runtime import allocators, cudf_spilling
from dask_gpusetup.runtime.gpu_watch import in_thread
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore

#: How many looks in a row must find the worker idle.
_IDLE_LOOKS = 3


class LeakWatch:
    """Measures once in each idle spell, and again whenever stored results change.

    ``threshold`` is in bytes, for each of ``devices``.
    """

    def __init__(
        self, runtime: WorkerRuntime, devices: Sequence[Device], threshold: int
    ) -> None:
        self._runtime = runtime
        self._devices = devices
        self._threshold = threshold
        self._state = runtime.worker.state
        self._seen: object = None
        self._idle_looks = 0
        self.problem: Fault | None = None

    async def look(self) -> None:
        before = self._activity()
        self._idle_looks = (
            self._idle_looks + 1 if before and before == self._seen else 0
        )
        self._seen = before
        # A flagged worker is measured on, since a `client.run` may free the memory.
        if self._idle_looks == _IDLE_LOOKS or (self._idle_looks and self.problem):
            stored = self._stored()
            found = await in_thread(lambda: self._find(stored))
            if self._activity() == before:
                self.problem = found

    def _activity(self) -> tuple[int, int, list[int]] | None:
        """Return what changes with any work, or ``None`` while work goes on."""
        state = self._state
        if state.all_running_tasks or state.actors or state.in_flight_tasks:
            return None
        return state.executed_count, len(state.data), self._stored()

    def _stored(self) -> list[int]:
        """Return, for each GPU, the most bytes that stored results have on it."""
        store, count = self._runtime.worker.data, len(self._devices)
        if not isinstance(store, DeviceStore):
            return [self._state.nbytes] * count  # Some of it may be on the host.
        return [gpu.device_bytes for gpu in store.statistics().by_device]

    def _find(self, stored: list[int]) -> Fault | None:
        """Describe the GPU with the most unexplained bytes, if those are too many."""

        def measure() -> tuple[int, Device]:
            # cuDF's own spilling rightly fills the first GPU until memory runs out.
            sizes = [stored[0] + cudf_spilling.device_bytes(), *stored[1:]]
            gpus = zip(self._devices, driver.own_ordinals(), sizes, strict=False)
            leaks = [(self._in_use(gpu, at) - known, gpu) for gpu, at, known in gpus]
            return max(leaks, key=lambda leak: leak[0])

        leaked, device = measure()
        if leaked > self._threshold and not self.problem:
            gc.collect()  # A failed task's traceback keeps its arrays alive.
            leaked, device = measure()
        return _describe(leaked, device) if leaked > self._threshold else None

    def _in_use(self, device: Device, ordinal: int) -> int:
        """Return the process's bytes, less those that its allocators can use again."""
        usages = self._runtime.memories[ordinal].usages()
        held = nvml.memory_by_process(device)
        # In a container NVML gives the host's PIDs, but a GPU's only user is this one.
        own = held.get(os.getpid()) or (len(held) == 1 and next(iter(held.values())))
        if not own or allocators.has_unmeasured_pool():
            return sum(usage.used or 0 for usage in usages)
        return own - sum(usage.idle for usage in usages)


def _describe(leaked: int, device: Device) -> Fault:
    return Fault(
        "leak",
        f"it is idle, and holds {format_bytes(leaked)} on {device} beyond the results "
        "that it stores",
        "Look for globals, caches and threads that keep device memory after their "
        "task, or set HealthCheck(replace_leaking=True)",
    )
