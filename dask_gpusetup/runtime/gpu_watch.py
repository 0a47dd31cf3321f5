"""Find out whether a worker's GPUs still work, without holding up its event loop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from distributed import Worker
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.compat.store import reschedule
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER, TIMEOUT_SECONDS
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.hardware.threads import in_daemon_thread
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.departure import Departure, KeysOf, stop_taking_tasks
from dask_gpusetup.runtime.gate import Gate, Proceed, TaskHooks, Ticket
from dask_gpusetup.runtime.hook_list import HookList
from dask_gpusetup.runtime.periodic import periodically

T = TypeVar("T")
FaultHandler = Callable[[Fault], Awaitable[None]]

_INTERVAL_SECONDS = 1
DEAD_CONTEXT = "dead-context"
FAULTY_GPU = "faulty-gpu"
#: The topic of the events from which a report knows the cards that workers have left.
FAULTY_CARDS = "gpusetup-faulty-cards"
_HANGING = Fault(
    "hanging-driver",
    "the CUDA driver does not answer, so tasks that use the GPU may hang too",
    REPAIR_DRIVER,
)


def lost(device: Device) -> Fault:
    return Fault(FAULTY_GPU, f"{device} is lost", REPAIR_DRIVER)


def examine_context(devices: Sequence[Device], *, wait: bool = False) -> Fault | None:
    """Return what keeps the process from using its GPUs. Call it with `in_thread`."""
    dead = {
        device: status
        for device, ordinal in zip(devices, driver.own_ordinals(), strict=False)
        if (status := driver.context_fault([ordinal], wait=wait))
    }
    if not dead:
        return None
    first, status = next(iter(dead.items()))
    try:
        present = {device.uuid for device in inventory.list_devices()}
    except SetupError:
        return lost(first)
    for device in devices:
        if device.uuid not in present:
            return lost(device)
    # A driver may let one context's error kill all of the process's.
    alike = [str(device) for device in dead if dead[device] == status]
    what = "has been reset" if status == driver.RESET else f"has died of {status}"
    return Fault(
        DEAD_CONTEXT,
        f"the CUDA context on {' and on '.join(alike)} {what}, so no task can use "
        f"{'those GPUs' if alike[1:] else 'that GPU'} here",
        "Restart the worker. With HealthCheck and a nanny, that happens by itself",
    )


def log_faulty_card(worker: Worker, devices: Sequence[Device], fault: Fault) -> None:
    """Log an event on the scheduler, so that reports can name the faulty card."""
    for device in devices:
        if fault.kind == FAULTY_GPU and device.uuid in fault.cause:
            gpu = {"index": device.index, "uuid": device.uuid, "model": device.name}
            place = {"host": socket.gethostname(), "name": str(worker.name), "gpu": gpu}
            worker.log_event(FAULTY_CARDS, place | fault._asdict())


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Start ``function`` in a thread that can be left behind if the driver hangs."""
    return asyncio.wrap_future(in_daemon_thread("health", function))


async def unless_slow(function: Callable[[], T]) -> T | None:
    """Like `in_thread`, but give ``None`` if the driver does not answer."""
    done, _ = await asyncio.wait([in_thread(function)], timeout=TIMEOUT_SECONDS)
    return done.pop().result() if done else None


class GPUWatch:
    """Examines a worker's contexts once a second, and whenever a task fails.

    A piece may handle the faults that are found. Otherwise a dead context is only
    noted, and a worker whose GPU is lost closes: it would fail every task at once, and
    so be sent all of them.
    """

    def __init__(self, worker: Worker, gate: Gate, departure: Departure) -> None:
        self._worker = worker
        self._departure = departure
        self._gate = gate
        self._devices: Sequence[Device] = ()
        self._handlers: HookList[FaultHandler] = HookList(self._looking)
        self._call: asyncio.Future[Fault | None] | None = None
        self._leaving: asyncio.Task[None] | None = None
        #: The fault that has been found, if no piece handles it.
        self.problem: Fault | None = None

    def running(
        self, devices: Sequence[Device], handler: FaultHandler
    ) -> AbstractContextManager[None]:
        """Within a block, watch ``devices``, and give ``handler`` what is found."""
        self._devices, self.problem = devices, None
        return self._handlers.adding(1, handler)

    def running_without_handler(
        self, devices: Sequence[Device], unreadable: KeysOf
    ) -> AbstractContextManager[None]:
        """Only note faults. If a GPU is lost, close, without ``unreadable`` results."""
        self._devices, self.problem = devices, None
        return self._handlers.adding(0, partial(self._note_or_leave, unreadable))

    async def look(self) -> None:
        # A check that is under way may predate the fault, so wait for it and start
        # another. Never run two, or threads would pile up in a hanging driver.
        if self._call is None or await self._has_answered(self._call):
            if self._call is None or self._call.done():
                self._call = in_thread(lambda: examine_context(self._devices))
            if await self._has_answered(call := self._call):
                found = call.result()
                if found and self._handlers.inner_first:
                    await self._handlers.inner_first[0](found)

    async def _has_answered(self, call: asyncio.Future[Fault | None]) -> bool:
        # Once the driver is known to hang, no failed task is held up for it again.
        if not call.done() and self.problem is not _HANGING:
            await asyncio.wait([call], timeout=TIMEOUT_SECONDS)
        if not call.done() and self.problem is None:
            logger.error("%s", _HANGING.error())
            self.problem = _HANGING
        elif call.done() and self.problem is _HANGING:
            self.problem = None
        return call.done()

    @contextmanager
    def _looking(self) -> Iterator[None]:
        with (
            self._gate.hooked(Stage.CONTEXT + 1, TaskHooks(around=self._around_task)),
            checking(self._worker, "context", self.look),
        ):
            yield

    async def _around_task(self, proceed: Proceed, ticket: Ticket) -> Any:
        event = await proceed()
        if type(event) is ExecuteFailureEvent:
            await self.look()
            if self._leaving:
                return reschedule(ticket.key)
        return event

    async def _note_or_leave(self, unreadable: KeysOf, fault: Fault) -> None:
        if not self._leaving:
            self.problem = fault
            if fault.kind == FAULTY_GPU:
                stop_taking_tasks(self._worker)
                log_faulty_card(self._worker, self._devices, fault)
                self._leaving = asyncio.create_task(
                    self._departure.leave(
                        fault.cause, fault.error(), unreadable=unreadable
                    )
                )


def checking(
    worker: Worker, name: str, look: Callable[[], Awaitable[None]]
) -> AbstractContextManager[None]:
    """Within a block, await ``look`` once a second. Only its first error is logged."""
    has_failed = False

    async def check() -> None:
        nonlocal has_failed
        try:
            await look()
        except Exception:  # Tornado would log it again every second.
            if not has_failed:
                logger.exception("A check of the GPU has failed")
            has_failed = True

    return periodically(worker, name, check, _INTERVAL_SECONDS)
