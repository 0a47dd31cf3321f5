"""Replace a healthy worker, losing no result and interrupting no task."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack

from distributed.core import Status

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.pieces.health_check import replacement
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

_FIRST_DELAY_SECONDS = 2
_LONGEST_DELAY_SECONDS = 300
#: How long running tasks are waited for. They may be waiting for one that is held back.
_DRAIN_SECONDS = 300


class Renewal:
    """Tries until it succeeds. Between attempts, the worker works as usual."""

    def __init__(self, runtime: WorkerRuntime, devices: Sequence[Device]) -> None:
        self._worker, self._gate = runtime.worker, runtime.gate
        self._departure = runtime.departure
        self._devices = devices
        self._delay: float = _FIRST_DELAY_SECONDS
        self._not_before = 0.0
        self._lacked_peers = False
        self._attempt: asyncio.Task[None] | None = None

    def start(self, reason: str) -> None:
        """Make an attempt, unless one is under way, has just failed, or would fail."""
        worker = self._worker
        is_due = time.monotonic() >= self._not_before
        if self._attempt or not (is_due or (self._lacked_peers and not worker.data)):
            return
        # Another status means that something else is retiring the worker.
        if worker.status in (Status.running, Status.paused) and self._can_drain():
            # Closed here and now, since Dask is about to start the next task.
            closure = ExitStack()
            closure.enter_context(self._gate.closed())
            self._attempt = asyncio.create_task(self._try(reason))
            self._attempt.add_done_callback(lambda _: closure.close())

    def cancel(self) -> None:
        # Without its nanny, the worker is past the point of return.
        if self._attempt and self._worker.nanny:
            self._attempt.cancel()
            self._attempt = None

    def _can_drain(self) -> bool:
        # An actor cannot move, and a task that has seceded is waiting for others.
        return not (self._worker.state.actors or self._worker.state.long_running)

    async def _try(self, reason: str) -> None:
        worker, self._lacked_peers = self._worker, False
        try:
            if (
                await self._drain()
                and await replacement.prepare_nanny(worker, counts=False)
                and worker.status in (Status.running, Status.paused)
            ):
                await self._departure.leave(
                    reason, keep=self._devices, is_optional=True
                )
                self._lacked_peers = True
            if worker.nanny:
                logger.info("The worker will be replaced later: %s.", reason)
        finally:
            self._attempt = None
            # Workers that come due together have refused each other's results.
            self._not_before = time.monotonic() + self._delay * random.uniform(0.5, 1.5)
            self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)

    async def _drain(self) -> bool:
        def is_settled() -> bool:
            # By Dask's state, which has then taken in the outcome of the last task.
            return not (self._gate.schedule.running() and self._can_drain())

        return await self._gate.until(is_settled, _DRAIN_SECONDS) and self._can_drain()
