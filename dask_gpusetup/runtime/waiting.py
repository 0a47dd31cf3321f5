"""``when_full="wait"``: keep a worker from all work until it has a slot."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from distributed.comm import Comm, connect
from distributed.core import Status

from dask_gpusetup.compat.deferred_start import DeferredStart, NannyPlugins
from dask_gpusetup.compat.launch import is_ucx, protocol_of
from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.piece import BasePiece, plan_for
from dask_gpusetup.model.slot_request import (
    SlotRequest,
    SlotsFull,
    list_slots,
    request_among,
)
from dask_gpusetup.runtime import departure
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

_POLL_SECONDS = 0.4
# Each look at the nanny plugins fetches all of them, and they may hold files.
_POLLS_PER_LOOK = 5


async def wait_for_slot(
    attempt: Callable[[], Awaitable[None]], scheduler: Comm
) -> bool:
    """Call ``attempt`` until it no longer raises `SlotsFull`, and return ``True``.

    Return ``False`` if ``scheduler``, an idle connection that this closes, ends first.
    """

    async def watch() -> None:
        with suppress(OSError):
            await scheduler.read()

    ended = asyncio.create_task(watch())
    try:
        while not ended.done():
            with suppress(SlotsFull):
                await _to_its_end(attempt())
                return True
            # The kernel can wait for one lock, but not for any one of several.
            await asyncio.wait([ended], timeout=_POLL_SECONDS)
    finally:
        ended.cancel()
        scheduler.abort()
    logger.warning("The scheduler has gone, so the wait for a slot ends")
    return False


def log_wait(name: object, full: SlotsFull) -> None:
    who = "This worker" if name is None else f"Worker {name}"
    logger.warning("%s waits for a slot: %s", who, full.cause)


def check_plans(pieces: Sequence[BasePiece]) -> None:
    """Raise `SetupError` before the wait, if no slot of this host suits the pieces."""
    errors = []
    for slot in list_slots(request_among(pieces) or SlotRequest()):
        try:
            for piece in pieces:
                plan_for(piece, slot)
            return
        except SetupError as error:
            errors.append(error)
    raise errors[0]


def check_can_wait(runtime: WorkerRuntime, full: SlotsFull) -> None:
    """Raise `SetupError` if the worker would be on a GPU while it waits."""
    if runtime.lease:
        # Two workers that each held half of a GPU would wait for each other.
        why = "has a slot already"
        fix = "Register setup.nanny_plugin(), which restarts it, or start new workers"
    elif is_ucx(protocol_of(runtime.worker)):
        why = "uses ucx://, which starts CUDA as it listens"
        fix = "Start it with `dask gpusetup worker`, or use tcp:// or tls://"
    elif driver.started_on() and not driver.is_unused():
        why = "has a CUDA context already"
        fix = (
            "Move the code that uses the GPU into a task or --pre-import, or register "
            "setup.nanny_plugin()"
        )
    else:
        return
    cause = f"{full.cause}, and this worker cannot wait, since it {why}"
    raise SetupError(cause, fix, full.piece) from None


class Wait:
    """Runs `wait_for_slot` inside a worker, for which no launcher has done so.

    A worker that has not joined stays out of the cluster, though its start returns. One
    that has joined stays in it and keeps its results, but begins no task. Any error but
    `SlotsFull` ends the worker and its nanny, as it would have ended their start.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        attempt: Callable[[], Awaitable[None]],
        full: SlotsFull,
    ) -> None:
        self.is_over = False
        self._runtime, self._worker = runtime, runtime.worker
        self._attempt = attempt
        self._start: DeferredStart | None = None
        self._nanny_plugins, self._polls = NannyPlugins(self._worker), itertools.count()
        log_wait(self._worker.name, full)
        if has_joined(self._worker):
            departure.stop_taking_tasks(self._worker)
            self._begin(None)
        else:
            self._start = DeferredStart(self._worker, self._reach_scheduler)

    async def _reach_scheduler(self) -> None:
        # This is part of the start, so `death_timeout` limits the attempts to connect.
        while self._worker.status is Status.init:
            with suppress(OSError):
                return self._begin(await self._connect())
            await asyncio.sleep(_POLL_SECONDS)

    async def _connect(self) -> Comm:
        worker = self._worker
        comm: Comm = await connect(worker.scheduler.address, **worker.connection_args)
        return comm

    def _begin(self, scheduler: Comm | None) -> None:
        task = asyncio.create_task(self._run(scheduler))
        self._runtime.on_close.callback(task.cancel)

    async def _run(self, scheduler: Comm | None) -> None:
        worker, nanny = self._worker, self._worker.nanny
        # The worker is closed by another task, since closing cancels this one.
        try:
            try:
                has_slot = await wait_for_slot(
                    self._poll, scheduler or await self._connect()
                )
            finally:
                self.is_over = True
                self._runtime.queue_place.leave()
            if not has_slot:
                worker.loop.add_callback(worker.close, reason="gpusetup-no-scheduler")
            elif self._start:
                await self._finish(self._start)
            else:
                departure.resume_taking_tasks(worker)
        except Exception as error:  # It becomes the error of the worker's command.
            worker.nanny = nanny  # A plugin that fails at the start clears this.
            if not departure.is_closing(worker):
                cause = f"it has waited for a slot, but cannot be set up: {error}"
                worker.loop.add_callback(self._runtime.departure.leave, cause, error)

    async def _poll(self) -> None:
        if not self._start:
            departure.hand_back_tasks(self._worker)
        elif next(self._polls) % _POLLS_PER_LOOK == 0:
            await self._nanny_plugins.follow()
        if departure.is_closing(self._worker):
            raise SlotsFull("the worker is closing", "Start another")
        await self._attempt()

    async def _finish(self, start: DeferredStart) -> None:
        seconds = self._worker.death_timeout or None
        try:
            async with asyncio.timeout(seconds) as limit:
                await self._nanny_plugins.follow()
                await start.finish()
        except TimeoutError:
            if not limit.expired():
                raise
            raise SetupError(
                "after the wait, its set-up has taken longer than its death_timeout of "
                f"{seconds:g} s",
                "Find what hangs, or raise --death-timeout",
            ) from None


async def _to_its_end(attempt: Awaitable[None]) -> None:
    """Await ``attempt`` even if cancelled: its thread would go on, and keep locks."""
    task = asyncio.ensure_future(attempt)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)
