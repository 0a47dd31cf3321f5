"""Measure the device memory that no stored result explains, as a worker's tasks end."""

from __future__ import annotations

import asyncio
import gc
import os
from collections import Counter
from collections.abc import Sequence

from dask.typing import Key
from dask.utils import format_bytes

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.pieces.health_check.growth import Growth
from dask_gpusetup.runtime import allocators, cudf_spilling
from dask_gpusetup.runtime.gpu_watch import unless_slow
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.faults import is_out_of_memory

#: A measurement takes longer than a trivial task. So memory is measured after each task
#: only for this many tasks after a new peak, and otherwise on a timer.
_FOLLOWED_TASKS = 8


class LeakWatch:
    """Flags a leak on any of ``devices``. Use it on the event loop.

    ``threshold`` is `HealthCheck`'s ``leak_threshold``, and holds for each GPU.
    """

    def __init__(
        self, runtime: WorkerRuntime, devices: Sequence[Device], threshold: float
    ) -> None:
        self._runtime = runtime
        self._state = runtime.worker.state
        self._devices = devices
        self._growths = [Growth(threshold) for _ in devices]
        self._rooms = [0] * len(devices)
        self._in_use = [0] * len(devices)
        self._height = 0
        self._to_follow = _FOLLOWED_TASKS
        self._lacked_memory: set[Key] = set()
        #: The names of the tasks that have succeeded since the last measurement, and of
        #: those that have run out of memory.
        self._ended: Counter[str] = Counter()
        self._ran_out: set[str] = set()
        self._is_stale = False
        self._turn = asyncio.Lock()
        #: A leak in the last measurement, which may be only a running task's memory.
        self.suspicion: Fault | None = None
        #: A leak that was confirmed while no task was running.
        self.problem: Fault | None = None

    def note_error(self, key: Key, error: BaseException | None) -> None:
        """Note a lack of memory. Call it on the task's thread, before Dask pickles."""
        if error is not None and not self.problem and is_out_of_memory(error):
            self._lacked_memory.add(key)

    def count(self, key: Key, *, has_failed: bool) -> bool:
        """Note a task's end. Return whether to `measure` before the next starts."""
        name = self._runtime.gate.schedule.name(key)
        self._is_stale = True
        self._to_follow -= 1
        if key in self._lacked_memory:
            self._lacked_memory.remove(key)
            self._ran_out.add(name)
            return True
        if not has_failed:
            self._ended[name] += 1
        return self._to_follow >= 0

    @property
    def is_due(self) -> bool:
        """Whether a measurement could tell anything new."""
        # Keep measuring a flagged worker, since a `client.run` may free the memory.
        return bool(self._is_stale or self.suspicion or self.problem)

    def rest(self) -> None:
        """While idle, arrange to measure after the next tasks: a new job may leak."""
        self._height = sum(growth.level for growth in self._growths)
        self._to_follow = max(self._to_follow, 2)

    async def measure(self) -> None:
        async with self._turn:
            await self._measure()

    async def _measure(self) -> None:
        ended, self._ended = self._ended, Counter()
        ran_out, self._ran_out = self._ran_out, set()
        self._is_stale = False
        if self._state.actors:  # whose state is meant to stay, and may grow
            self.suspicion = self.problem = None
            return
        is_exact = await self._record(ended, ran_out)
        if is_exact and self.suspicion and not self.problem:
            await unless_slow(gc.collect)  # A failed task's traceback keeps its arrays.
            if (is_exact := await self._record({}, ran_out)) and self.suspicion:
                logger.warning("The worker leaks: %s", self.suspicion.error())
        if is_exact or not self.suspicion:
            self.problem = self.suspicion

    async def _record(self, ended: dict[str, int], ran_out: set[str]) -> bool:
        """Measure each GPU. Return whether no task ran meanwhile."""
        runtime, before = self._runtime, self._activity()
        stored = self._stored()
        found = await unless_slow(self._read)
        if not (found and runtime.slot):
            return False
        is_exact = before is not None and before == self._activity()
        # Results may have come or gone meanwhile.
        stored = list(map(max, stored, self._stored()))
        for n, (ordinal, in_use) in enumerate(found):
            room = runtime.memories[ordinal].allowed(runtime.slot.memory, in_pool=True)
            growth, level = self._growths[n], max(0, in_use - stored[n])
            # Dask's own store counts host results too. Releasing one of those would
            # look like a rise in unexplained GPU memory.
            if not self._counts_device_bytes() and in_use <= self._in_use[n]:
                level = min(level, growth.level)
            self._rooms[n], self._in_use[n] = room, in_use
            growth.record(level, room, ended, is_exact=is_exact)
            for name in ran_out:
                growth.ran_out(name)
        height = sum(growth.level for growth in self._growths)
        if height > self._height + self._rooms[0] // 256:
            self._height, self._to_follow = height, _FOLLOWED_TASKS
        gpus = zip(self._devices, self._growths, self._rooms, strict=True)
        leaks = (_describe(g.level, gpu) for gpu, g, room in gpus if g.is_leak(room))
        self.suspicion = next(leaks, None)
        return is_exact

    def _activity(self) -> int | None:
        """Return the number of tasks run so far, or ``None`` while one runs."""
        if any(ticket.is_admitted for ticket in self._runtime.gate.tickets.values()):
            return None
        return int(self._state.executed_count)

    def _counts_device_bytes(self) -> bool:
        return isinstance(self._runtime.worker.data, DeviceStore)

    def _stored(self) -> list[int]:
        """Return, for each GPU, the most bytes that stored results have on it."""
        if isinstance(store := self._runtime.worker.data, DeviceStore):
            return [gpu.device_bytes for gpu in store.statistics().by_device]
        return [self._state.nbytes] * len(self._devices)

    def _read(self) -> list[tuple[int, int]]:
        """In a thread: return each GPU's ordinal, and the bytes in use there."""
        # Querying an allocator would create a CUDA context where there is none.
        if not driver.started_on() or driver.is_unused():
            return []
        gpus = zip(self._devices, driver.own_ordinals(), strict=False)
        (first, nbytes), *rest = [(at, self._held(gpu, at)) for gpu, at in gpus]
        # cuDF's own spilling rightly fills the first GPU until memory runs out.
        return [(first, nbytes - cudf_spilling.device_bytes()), *rest]

    def _held(self, device: Device, ordinal: int) -> int:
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
        f"its memory grows with its tasks, and it holds {format_bytes(leaked)} on "
        f"{device} beyond the results that it stores",
        "Look for globals, caches and threads that keep device memory after their "
        "task, or set HealthCheck(replace_leaking=True)",
    )
