"""``when_full="wait"``: keep a worker from all work until it has a slot."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from distributed.comm import Comm, connect
from distributed.core import Status, send_recv

from dask_gpusetup.compat.deferred_start import DeferredStart, NannyPlugins
from dask_gpusetup.compat.launch import is_ucx, protocol_of
from dask_gpusetup.compat.on_scheduler import RESTARTING, WAITING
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
# A timeout on the event loop closes the worker in good order, so it comes first.
_GRACE_SECONDS = 1


def check_plans(pieces: Sequence[BasePiece]) -> None:
    """Refuse what no slot of this host can have, before any time or data is lost."""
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
        fix = "Use tcp:// or tls://, or start it once a slot is free"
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
    """Calls ``attempt`` until that no longer raises `SlotsFull`. Then tasks may come.

    A worker that has not joined stays out of the cluster, though its start returns.
    One that has joined stays in it and keeps its results, but begins no task. Any other
    error ends the worker and its nanny, as it would have ended their start.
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
        name = self._worker.name
        who = "This worker" if name is None else f"Worker {name}"
        logger.warning("%s waits for a slot: %s", who, full.cause)
        if has_joined(self._worker):
            departure.stop_taking_tasks(self._worker)
            self._begin(None)
        else:
            self._start = DeferredStart(self._worker, self._reach_scheduler)

    async def _reach_scheduler(self) -> None:
        # This is part of the start, so `death_timeout` still ends a vain search.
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
            if not await self._gets_slot(scheduler):
                worker.loop.add_callback(worker.close, reason="gpusetup-no-scheduler")
            elif self._start:
                await self._finish(self._start)
            elif worker.status is Status.closing_gracefully:
                worker.status = Status.running
        except Exception as error:
            worker.nanny = nanny  # A failing plugin takes the nanny to be starting.
            worker.loop.add_callback(self._fail, error)

    async def _gets_slot(self, scheduler: Comm | None) -> bool:
        try:
            scheduler = scheduler or await self._connect()
            await self._poll(scheduler)
        except OSError as error:
            logger.warning("The scheduler has gone, so the wait ends: %s", error)
            return False
        finally:
            self.is_over = True
            self._runtime.queue_place.leave()
            if scheduler:
                scheduler.abort()
        return True

    async def _poll(self, scheduler: Comm) -> None:
        worker, plugins = self._worker, NannyPlugins(self._worker)
        await _ask(scheduler, op="set_metadata", keys=[WAITING], value=True)
        for polls in itertools.count():
            if not self._start:
                departure.hand_back_tasks(worker)
            elif polls % _POLLS_PER_LOOK == 0:
                await plugins.follow(scheduler)
            away = await _ask(
                scheduler, op="get_metadata", keys=[RESTARTING], default=()
            )
            if away and str(worker.name) not in away:
                # The slots that a restart frees are for the workers that had them.
                self._runtime.queue_place.step_aside()
            elif worker.status is not Status.closing:
                with suppress(SlotsFull), self._exit_if_hung():
                    await _to_its_end(self._attempt())
                    break
            await asyncio.sleep(_POLL_SECONDS)
        if self._start:
            await plugins.follow(scheduler)

    async def _finish(self, start: DeferredStart) -> None:
        try:
            with self._exit_if_hung():
                async with asyncio.timeout(self._worker.death_timeout or None) as limit:
                    await start.finish()
        except TimeoutError:
            if limit.expired():  # Its own error has no text.
                raise self._too_slow() from None
            raise

    def _too_slow(self) -> SetupError:
        return SetupError(
            "after the wait, its set-up has taken longer than its death_timeout of "
            f"{self._worker.death_timeout or 0:g} s",
            "Find what hangs, or raise --death-timeout",
        )

    @contextmanager
    def _exit_if_hung(self) -> Iterator[None]:
        """Hold a step of the start to ``death_timeout``, even if it blocks the loop.

        The nanny's own timeout is over, since it takes this worker to have started.
        """
        seconds = self._worker.death_timeout or 0
        end = partial(departure.exit_for_good, self._worker, self._too_slow())
        timer = threading.Timer(seconds + _GRACE_SECONDS, end)
        if seconds and self._start and self._runtime.ends_process:
            timer.daemon = True
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    async def _fail(self, error: Exception) -> None:
        worker = self._worker
        if worker.status in (Status.closing, Status.closed):
            return
        logger.error("The worker has waited, but cannot be set up: %s", error)
        if not self._start:
            message = f"Worker {worker.name} has waited for a slot, and leaves: {error}"
            with suppress(OSError, ValueError):
                await worker.scheduler.log_event(topic="warn", msg=message)
                await worker.scheduler.retire_workers(
                    workers=[worker.contact_address], remove=False
                )
        await departure.leave_for_good(worker, error, "gpusetup-failed")


async def _to_its_end(attempt: Awaitable[None]) -> None:
    """Put off a cancellation: the attempt's thread would go on, and keep its locks."""
    task = asyncio.ensure_future(attempt)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


async def _ask(scheduler: Comm, **request: Any) -> Any:
    """Return the answer, or None if the handler is blocked."""
    with suppress(ValueError):
        return await send_recv(scheduler, **request)
