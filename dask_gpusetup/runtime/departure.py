"""The steps by which a worker leaves its cluster without any task being blamed.

Dask counts a worker's death against each task that was assigned to it, unless the
scheduler was told to expect it.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.core import Status, rpc
from distributed.worker_state_machine import RescheduleEvent

from dask_gpusetup.compat.on_nanny import expect_exit
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.exit_status import fail_command, fail_nanny
from dask_gpusetup.runtime.slot_queue import keep_for_replacement

#: The topic under which ``client.get_events`` lists why workers have left.
TOPIC = "gpusetup-health"
STIMULUS = "gpusetup-health"
# Tells the scheduler's plugin that a worker like the one that leaves will join.
_RESTART = "gpusetup-restart"
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 30


def stop_taking_tasks(worker: Worker) -> None:
    if worker.status in (Status.running, Status.paused):
        worker.status = Status.closing_gracefully


def hand_back_tasks(worker: Worker) -> None:
    """Take no more tasks, and have the scheduler place those that have not begun."""
    stop_taking_tasks(worker)
    for key, task in worker.state.tasks.items():
        if task.state in ("waiting", "ready", "constrained"):
            message = {"op": "reschedule", "key": key, "stimulus_id": STIMULUS}
            worker.batched_send(message)


async def hold(key: Key) -> RescheduleEvent:
    """Stand in for a task's outcome until the worker closes. It then runs elsewhere."""
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    return RescheduleEvent(key=key, stimulus_id=STIMULUS)


async def announce(worker: Worker, action: str, reason: str) -> None:
    """Log an event, and wait until the scheduler has all that was sent before it."""
    mark = uuid.uuid4().hex
    worker.log_event(TOPIC, {"action": action, "reason": reason, "id": mark})
    with suppress(OSError, ValueError):  # a timeout, or a blocked handler
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while mark not in str(await worker.scheduler.events(topic=TOPIC)):
                await asyncio.sleep(_POLL_SECONDS)


async def restart(worker: Worker, devices: Sequence[Device], reason: str) -> None:
    """Close the worker, and leave its nanny to start another on ``devices``."""
    # A heartbeat that finds the worker gone from the scheduler would close the nanny.
    nanny, worker.nanny = worker.rpc(str(worker.nanny)), None
    await keep_for_replacement(nanny.run, devices)
    await _unregister(worker, _RESTART)
    with suppress(OSError):
        await run_remotely(nanny.run, expect_exit, reason)
    await worker.close(executor_wait=False, reason=reason)


async def leave_for_good(worker: Worker, error: Exception, reason: str) -> None:
    """Close the worker and its nanny, and have their command fail with ``error``."""
    fail_command(error)
    if worker.nanny:
        await _fail_nanny(worker.rpc(str(worker.nanny)), error)
    if worker.contact_address:  # It has none until it registers.
        await _unregister(worker, STIMULUS)
    await worker.close(executor_wait=False, reason=reason)


def exit_for_good(worker: Worker, error: Exception) -> None:
    """Like `leave_for_good`, from a thread, for a worker that hangs before it joins."""

    async def end_nanny() -> None:
        nanny = rpc(worker.nanny, connection_args=worker.connection_args)
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await _fail_nanny(nanny, error)
            await nanny.close_gracefully(reason="gpusetup-failed")

    try:
        logger.critical("The worker ends: %s", error)
        if worker.nanny:
            asyncio.run(end_nanny())
    finally:
        os._exit(1)


async def _fail_nanny(nanny: Any, error: Exception) -> None:
    # The command runs in the nanny's process, and would end with status 0.
    with suppress(OSError):
        await nanny.run(function=pickle.dumps(fail_nanny), args=pickle.dumps((error,)))


async def _unregister(worker: Worker, stimulus_id: str) -> None:
    worker.periodic_callbacks["heartbeat"].stop()
    # The scheduler answers with an order to close, which would wait for running tasks.
    worker.stream_handlers["close"] = lambda **_: None
    try:
        await worker.scheduler.unregister(
            address=worker.contact_address, expected=True, stimulus_id=stimulus_id
        )
    except OSError as error:
        logger.warning("The scheduler was not told that this worker leaves: %s", error)
