"""Replace a healthy worker, losing no result and interrupting no task."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress

from distributed.core import Status

from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.compat.suspects import mark_suspects
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.pieces.health_check import replacement
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

_FIRST_DELAY_SECONDS = 2
_LONGEST_DELAY_SECONDS = 300
#: An attempt is given up after this long if it holds a task back, since the running
#: tasks may be waiting for that one.
_DRAIN_SECONDS = 300
#: How often to look whether a task is held back.
_LOOK_SECONDS = 1
_HOLDS_BACK = (
    "HealthCheck is about to replace this worker, so new tasks wait for the running "
    "ones, for at most {} s. If those wait for a new task, call secede() in them."
)


class Renewal:
    """Holds new tasks back, waits for the running ones, and closes the worker.

    It tries until it succeeds, and between attempts the worker works as usual. ``why``
    is called once no task runs. If it returns no reason, the worker stays.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        devices: Sequence[Device],
        why: Callable[[], Awaitable[str | None]],
    ) -> None:
        self._why = why
        self._worker, self._gate = runtime.worker, runtime.gate
        self._departure = runtime.departure
        self._devices = devices
        self._delay: float = _FIRST_DELAY_SECONDS
        self._not_before = 0.0
        self._attempt: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Make an attempt, unless one is under way, has just failed, or would fail."""
        worker = self._worker
        if self._attempt or time.monotonic() < self._not_before:
            return
        # Another status means that something else is retiring the worker.
        if worker.status in (Status.running, Status.paused) and self._can_drain():
            # Hold new tasks back before any await: Dask is about to start the next.
            closure = ExitStack()
            closure.enter_context(self._gate.closed())
            self._attempt = asyncio.create_task(self._try())
            self._attempt.add_done_callback(lambda _: closure.close())

    def cancel(self) -> None:
        # A leaving worker clears `worker.nanny` once it can no longer stay.
        if self._attempt and self._worker.nanny:
            self._attempt.cancel()
            self._attempt = None

    def _can_drain(self) -> bool:
        # An actor cannot move, and a task that has seceded is waiting for others. A P2P
        # shuffle would start all over, and so might never end.
        state, shuffles = self._worker.state, self._worker.extensions.get("shuffle")
        is_shuffling = shuffles and shuffles.heartbeat()
        return not (state.actors or state.long_running or is_shuffling)

    async def _try(self) -> None:
        has_failed = True
        try:
            if await self._drain():
                reason = await self._why()
                has_failed = reason is not None
                if reason:
                    await self._leave(reason)
        finally:
            self._attempt = None
            if has_failed:
                self._not_before = time.monotonic() + self._delay
                self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)

    async def _leave(self, reason: str) -> None:
        worker = self._worker
        if await replacement.prepare_nanny(worker, counts=False):
            # This lets its tasks that are restricted to it run on the next worker.
            with suppress(ValueError):  # a blocked handler
                run = worker.scheduler.run_function
                await run_remotely(run, mark_suspects, worker.contact_address, [], True)
            if worker.status in (Status.running, Status.paused):
                await self._departure.leave(
                    reason, keep=self._devices, is_optional=True
                )
        if worker.nanny:
            logger.info("The worker will be replaced later: %s.", reason)

    async def _drain(self) -> bool:
        def is_settled() -> bool:
            # Ask Dask's state machine, so that the last task's result is stored too.
            return not (self._gate.schedule.running() and self._can_drain())

        gate, reason = self._gate, _HOLDS_BACK.format(_DRAIN_SECONDS)
        while not await gate.until(is_settled, _LOOK_SECONDS):
            if gate.schedule.waiting:
                with gate.warning_if_slow(reason):
                    if not await gate.until(is_settled, _DRAIN_SECONDS):
                        return False
        return self._can_drain()
