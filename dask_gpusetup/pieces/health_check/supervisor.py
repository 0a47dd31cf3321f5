"""Run `HealthCheck`'s checks around each task and on timers, and act on a fault."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic
from typing import Any

from dask.typing import Key
from distributed.core import Status
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.health_check.card import CardWatch
from dask_gpusetup.pieces.health_check.leaks import LeakWatch
from dask_gpusetup.pieces.health_check.recovery import Recovery
from dask_gpusetup.pieces.health_check.renewal import Renewal
from dask_gpusetup.pieces.health_check.replacement import Limits, recent_restarts
from dask_gpusetup.pieces.health_check.replies import get_data
from dask_gpusetup.pieces.health_check.tasks import Tasks
from dask_gpusetup.runtime import departure
from dask_gpusetup.runtime.gate import Alone, Proceed, TaskHooks, Ticket
from dask_gpusetup.runtime.gpu_watch import (
    DEAD_CONTEXT,
    checking,
    examine_context,
    in_thread,
    unless_slow,
)
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

#: The context's ID, which shows a reset, is read at most this often. A reset is assumed
#: to take longer, and two reads for each trivial task would slow it by 1%.
_RESET_SECONDS = 0.02


class Supervisor:
    """Runs on the event loop, and asks the driver and NVML in other threads.

    The context is examined once a second, and after a task has failed. Around any other
    task only the context's ID is read, here on the loop: after a reset no call need
    fail, and a task would compute with whatever now lies at its inputs' addresses.
    """

    def __init__(
        self, runtime: WorkerRuntime, devices: Sequence[Device], limits: Limits
    ) -> None:
        self._runtime = runtime
        self._worker = worker = runtime.worker
        self._devices = devices
        self._limits = limits
        self._tasks = Tasks(worker, runtime.gate)
        self._card = CardWatch(*devices)
        self._leaks = None
        if limits.leak_threshold is not None:
            self._leaks = LeakWatch(runtime, devices, limits.leak_threshold)
        self._measuring: asyncio.Task[None] | None = None
        self._renewal = Renewal(runtime, devices, self._why_renew)
        self._recovery: Recovery | None = None
        self._tasks_left = limits.max_tasks or float("inf")
        self._next_id_read = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        runtime = self._runtime
        hooks = TaskHooks(self._prepare, self._around_task, self._on_thread)
        with (
            runtime.watch.running(self._devices, self._found),
            runtime.gate.hooked(Stage.CONTEXT, hooks),
            runtime.replies.adding(Stage.CONTEXT, partial(get_data, runtime)),
            checking(self._worker, "card", self._look_at_card),
            checking(self._worker, "leaks", self._look_at_memory),
        ):
            in_thread(self._card.examine)  # to hear Xids from now on
            self._runtime.is_doomed = self._is_doomed
            try:
                yield
            finally:
                self._runtime.is_doomed = lambda: False
                if self._worker.status == Status.closing:
                    self._renewal.cancel()
                in_thread(self._card.close)

    def status(self) -> dict[str, Any]:
        parts = self._recovery, self._leaks, self._runtime.watch
        found = [part.problem for part in parts if part]
        return {
            "problems": [problem._asdict() for problem in found if problem],
            "restarts": len(recent_restarts()),
        }

    def _is_doomed(self) -> bool:
        if self._recovery:
            return not self._recovery.carries_on
        return bool(driver.context_fault())

    def _prepare(self, ticket: Ticket) -> None:
        if self._tasks.strikes(ticket.key):
            ticket.alone = Alone.ON_WORKER

    async def _around_task(self, proceed: Proceed, ticket: Ticket) -> Any:
        """Run a task, and check the context before and after it.

        For a suspect, which may have killed an earlier context, both checks wait for
        all queued kernels. An error between them can then only be its own.
        """
        tasks, key = self._tasks, ticket.key
        is_suspect = ticket.alone is Alone.ON_WORKER
        is_idle = False
        if is_suspect:
            is_idle = await self._look_closely(key)
        elif monotonic() > self._next_id_read:
            await self._look_for_reset()
        if self._recovery:
            return await self._recovery.run(key, proceed)
        tasks.begin(key, is_alone=not tasks.running)
        self._tasks_left -= 1
        if self._tasks_left == 0:  # now, so that no other thread begins one more
            self._renew_if_due()
        if is_idle:
            tasks.record_idleness(key, True)
        try:
            if is_suspect:
                event = await tasks.unless_abandoned(proceed())
                await self._look_closely(key)
            else:
                event = await proceed()
                if monotonic() > self._next_id_read:
                    await self._look_for_reset()
            if self._recovery:
                return await self._recovery.outcome(key, event)
        finally:
            tasks.end(key)
        self._count(key, event)
        return event

    def _on_thread(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        if ticket and ticket.key == self._tasks.alone:
            self._tasks.ask_if_gpu_is_idle(ticket.key)
        outcome = call()
        if ticket and self._leaks:
            self._leaks.note_error(ticket.key, outcome.get("actual_exception"))
        return outcome

    def _count(self, key: Key, event: Any) -> None:
        self._tasks.ended.append(key)
        if self._tasks_left <= 0:
            self._renew_if_due()
        if self._leaks:
            has_failed = type(event) is ExecuteFailureEvent
            is_wanted = self._leaks.count(key, has_failed=has_failed)
            if is_wanted or self._limits.replace_leaking:
                self._start_measuring(asyncio.current_task())

    def _start_measuring(self, execution: asyncio.Task[Any] | None) -> None:
        """Measure GPU memory, and then start replacing the worker if that is due.

        ``execution`` is the asyncio task of a Dask task that is ending. If it is given,
        no other task starts until the measurement is done.
        """
        earlier = self._measuring

        async def measure() -> None:
            # Dask stores a task's result when its execution has ended.
            if awaited := [task for task in (execution, earlier) if task]:
                await asyncio.wait(awaited)
            # Skip this measurement if a later one has been requested.
            if self._measuring is asyncio.current_task():
                await self._measure()
                self._renew_if_due()

        closure = ExitStack()
        if execution:
            closure.enter_context(self._runtime.gate.closed())
        self._measuring = asyncio.create_task(measure())
        self._measuring.add_done_callback(lambda _: closure.close())

    async def _measure(self) -> None:
        if self._leaks and not (self._recovery or self._runtime.watch.problem):
            try:
                await self._leaks.measure()
            except SetupError as error:  # The other checks report a GPU that fails.
                logger.debug("The GPU's memory cannot be measured: %s", error)

    def _renew_if_due(self) -> None:
        leaks = self._leaks if self._limits.replace_leaking else None
        is_due = self._tasks_left <= 0 or (leaks and leaks.suspicion)
        if is_due and not self._recovery:
            self._renewal.start()

    async def _why_renew(self) -> str | None:
        """Return the reason to replace this worker, if there is one.

        It is called once no task runs, so that a task's memory is not taken for a leak.
        """
        if self._tasks_left <= 0:
            return f"it has run {self._limits.max_tasks} tasks"
        await self._measure()
        leak = self._leaks and self._leaks.problem
        return leak.cause if leak else None

    async def _look_closely(self, key: Key) -> bool:
        """Wait for all queued GPU work, and return whether it ended without error.

        If another task may be capturing a CUDA graph, which the wait would invalidate,
        check without waiting and return False.
        """
        if self._recovery or self._tasks.may_capture(key):
            await self._look_at_context()
            return False
        problem = await in_thread(partial(examine_context, self._devices, wait=True))
        await self._found(problem)
        if not problem:
            self._tasks.ended.clear()
        return not problem

    async def _look_for_reset(self) -> None:
        if driver.was_reset():
            await self._look_at_context()
        else:
            self._next_id_read = monotonic() + _RESET_SECONDS

    async def _look_at_context(self) -> None:
        if not self._recovery:
            await self._runtime.watch.look()

    async def _look_at_card(self) -> None:
        await self._found(await in_thread(self._card.examine))

    async def _look_at_memory(self) -> None:
        if self._leaks and (not self._measuring or self._measuring.done()):
            if self._leaks.is_due:
                self._start_measuring(None)
            else:
                self._leaks.rest()
        self._renew_if_due()

    async def _found(self, problem: Fault | None) -> None:
        if problem and problem.kind == DEAD_CONTEXT and not self._recovery:
            # A hardware fault also kills the context, and then no task is to blame.
            examine = partial(self._card.examine, thorough=True)
            problem = await unless_slow(examine) or problem
        if problem and not self._recovery and not departure.is_closing(self._worker):
            self._renewal.cancel()
            self._recovery = Recovery(
                self._runtime,
                self._devices,
                self._tasks,
                problem,
                self._limits.max_restarts,
            )
