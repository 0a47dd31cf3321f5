"""Close a worker when a GPU of its own falls off the bus, without `HealthCheck`.

It would otherwise fail every task at once, and so be sent all of them.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.runtime import departure, gpu_watch
from dask_gpusetup.runtime.gpu_watch import FAULTY_GPU


class LostGPUWatch:
    """Looks once a second, and whenever a task fails. A dead context is only noted."""

    def __init__(self, worker: Worker, devices: Sequence[Device]) -> None:
        self._worker = worker
        self._devices = devices
        self._leaving: asyncio.Task[None] | None = None
        self.problem: Fault | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with gpu_watch.watching(self._worker, self._execute, self._look):
                yield
        finally:
            self.problem = None

    async def _execute(self, stock: Any, key: Key, **options: Any) -> Any:
        event = await stock(key, **options)
        if type(event) is ExecuteFailureEvent:
            await self._look()
            if self._leaving:
                return await departure.hold(key)
        return event

    async def _look(self) -> None:
        found = await gpu_watch.unless_slow(
            lambda: gpu_watch.examine_context(self._devices)
        )
        if found and not self._leaving:
            self.problem = found
            if found.kind == FAULTY_GPU:
                logger.critical("The worker ends: %s", found.error())
                departure.stop_taking_tasks(self._worker)
                self._leaving = asyncio.create_task(self._leave(found))

    async def _leave(self, problem: Fault) -> None:
        gpu_watch.log_faulty_card(self._worker, self._devices, problem)
        await departure.announce(self._worker, "leave", problem.cause)
        await departure.leave_for_good(
            self._worker, problem.error(), "gpusetup-lost-gpu"
        )
