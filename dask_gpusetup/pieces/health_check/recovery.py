"""Close a worker whose GPU or CUDA context has failed, and settle its tasks.

A *guilty* task is one that `verdict` blames for the dead context. It fails, and the
other running tasks, the *suspects*, run again alone. Results that are not on the GPU
move to other workers or, if there is none, to files that the nanny serves meanwhile.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Sequence
from typing import Any

from dask.typing import Key
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.compat.store import reschedule
from dask_gpusetup.compat.suspects import mark_suspects
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.pieces.health_check import replacement, verdict
from dask_gpusetup.pieces.health_check.tasks import Tasks
from dask_gpusetup.runtime import departure
from dask_gpusetup.runtime.gate import Proceed
from dask_gpusetup.runtime.gpu_watch import DEAD_CONTEXT, log_faulty_card
from dask_gpusetup.runtime.hand_over import peers
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.on_device import keys_on_device

#: How long a task that may be found guilty is given to raise its own error.
_GRACE_SECONDS = 10
_AS_STOCK = (
    "No other worker can take its place, so it goes on as a stock worker would, and "
    "tasks that use the GPU fail. It leaves once that loses nothing"
)


class Recovery:
    """Starts at once, on the event loop, and ends with the worker closed.

    From then on no task starts, and all but the guilty are rescheduled. The exception
    is a worker that cannot be replaced and has no peer with its resources. It sets
    `carries_on` and keeps running tasks, which would otherwise wait for ever.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        devices: Sequence[Device],
        tasks: Tasks,
        problem: Fault,
        max_restarts: int,
    ) -> None:
        self._runtime, self._worker = runtime, runtime.worker
        self._fault = problem
        self._devices = devices
        self._tasks = tasks
        self._max_restarts = max_restarts
        self.carries_on = False
        self._running = {key: tasks.strikes(key) for key in tasks.running}
        self._alone, self._was_idle = tasks.alone, tasks.was_idle
        self._ended: dict[Key, Any] = {}
        self._notes: dict[Key, str] = {}
        self._judged = asyncio.Event()
        departure.stop_taking_tasks(self._worker)
        self._leaving = asyncio.create_task(self._recover())

    @property
    def problem(self) -> Fault:
        why = _AS_STOCK if self.carries_on else self._runtime.departure.why_it_stays
        return self._fault._replace(fix=why) if why else self._fault

    async def run(self, key: Key, proceed: Proceed) -> Any:
        """Return the event for Dask's state machine, for a task that has not begun."""
        await self._judged.wait()
        # After a reset no call need fail, and a task could compute with wrong bytes.
        may_run = self.carries_on and not driver.was_reset()
        return await self.outcome(key, await proceed() if may_run else None)

    async def outcome(self, key: Key, event: Any) -> Any:
        """Return the event to use in place of a task's own ``event``, if it has one."""
        self._ended[key] = own = event if type(event) is ExecuteFailureEvent else None
        self._tasks.gate.notify()
        await self._judged.wait()
        del self._ended[key]
        if not (note := self._notes.pop(key, None)):
            if not self.carries_on:
                return reschedule(key)
            if event and not (own or driver.was_reset()):
                return event
            note = (
                f"On worker {self._worker.address}, {self._fault.cause}. {_AS_STOCK}."
            )
        run_id = own.run_id if own else self._worker.state.tasks[key].run_id
        return verdict.failure_with_note(key, run_id, own, self._fault.cause, note)

    async def _recover(self) -> None:
        worker, fault = self._worker, self._fault
        error: SetupError | None = fault.error()
        try:
            if fault.kind == DEAD_CONTEXT:
                error = await self._why_not_replaced()
                await self._judge(is_replaced=error is None)
            if self.carries_on:
                await self._carry_on()
        except Exception as cause:  # It takes no tasks, so it must leave in any case.
            logger.warning("The worker's tasks could not be judged: %s", cause)
        finally:
            self.carries_on = False
            self._judged.set()
        if not departure.is_closing(worker):
            log_faulty_card(worker, self._devices, fault)
            await self._runtime.departure.leave(
                fault.cause, error, keep=self._devices, unreadable=keys_on_device
            )

    async def _carry_on(self) -> None:
        worker = self._worker
        logger.error("The worker cannot be replaced: %s", self.problem.error())
        departure.warn_clients(worker, str(self.problem.error()))
        while not departure.is_closing(worker):
            departure.resume_taking_tasks(worker)
            count = worker.state.executed_count
            # Dask does not tell a worker of a new peer. The pause varies, so that two
            # workers do not go on giving way to each other.
            await asyncio.sleep(random.uniform(0.5, 1.5))
            if await self._may_leave(count):
                # Two broken workers could each leave their tasks to the other. So stop
                # taking tasks, and ask again: at least one sees the other stopped.
                departure.stop_taking_tasks(worker)
                await departure.flush(worker)
                if await self._may_leave(count):
                    return

    async def _may_leave(self, executed_count: int) -> bool:
        worker, state = self._worker, self._worker.state
        is_busy = state.all_running_tasks or state.executed_count != executed_count
        is_needed = state.actors or (worker.data and not await peers(worker))
        return not (is_busy or is_needed) or await self._has_equal_peer()

    async def _has_equal_peer(self) -> bool:
        """Whether another worker has the resources for this one's tasks."""
        worker = self._worker
        if not (running := await peers(worker)):
            return False
        # Tags of the GPU's model and memory may differ.
        own = {n for n in worker.state.total_resources if not n.startswith("GPU-")}
        others = (await worker.scheduler.identity(n_workers=-1))["workers"]
        return any(own <= set(others[a]["resources"]) for a in running & set(others))

    async def _why_not_replaced(self) -> SetupError | None:
        cause, count = self._fault.cause, len(replacement.recent_restarts())
        if not self._worker.nanny:
            fix = "Start the worker again. With a nanny, that happens by itself"
        elif count >= self._max_restarts:
            cause += f", and max_restarts={self._max_restarts} is used up for this hour"
            fix = "Fix the tasks that do this, or raise HealthCheck's max_restarts"
        elif await replacement.prepare_nanny(self._worker, counts=True):
            return None
        else:
            fix = (
                "Start the worker again, and leave its nanny's `run` handler unblocked"
            )
        return SetupError(cause, fix)

    async def _judge(self, is_replaced: bool) -> None:
        """Fail the guilty tasks, and mark the suspects to run again alone."""
        worker, tasks, running = self._worker, self._tasks, self._running
        is_replaced_now = is_replaced and not worker.state.actors
        if not is_replaced:
            # Let the scheduler learn that this worker has stopped before looking for a
            # peer. Two broken workers could otherwise each rely on the other.
            await departure.flush(worker)
        if self._was_idle or (len(running) == 1 and not is_replaced_now):
            await self._until(lambda: not running.keys().isdisjoint(self._ended))
        # A reset raises no error, and is noticed as soon as its task ends.
        is_reset, ended = driver.was_reset(), self._ended
        failed = [key for key in running if key in ended and (is_reset or ended[key])]
        was_idle = True if is_reset and self._alone is not None else self._was_idle
        evidence = verdict.Evidence(
            running,
            failed,
            was_idle=False if worker.state.actors else was_idle,
            is_replaced=is_replaced_now,
            has_peers=await self._has_equal_peer(),
        )
        guilty = verdict.guilty(evidence)
        # The guilty are marked too, for the retries that they may have.
        suspects = list(dict.fromkeys([*running, *([] if is_reset else tasks.ended)]))
        try:
            await run_remotely(
                worker.scheduler.run_function,
                mark_suspects,
                worker.contact_address,
                suspects,
                is_replaced,
            )
        except ValueError as error:  # a blocked handler
            # Unmarked, the guilty task would go on to kill one worker after another.
            logger.error("Suspect tasks cannot be run again alone: %s", error)
            guilty.update(failed)
        note = verdict.note(worker.address, self._fault.cause, evidence)
        self._notes = dict.fromkeys(guilty, note)
        self.carries_on = not (is_replaced or evidence.has_peers)
        self._judged.set()
        if guilty - ended.keys():
            tasks.abandon_trial()
        # Their failures must reach the scheduler before the worker unregisters.
        state = worker.state
        await self._until(
            lambda: guilty.isdisjoint(t.key for t in state.all_running_tasks)
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._tasks.gate.until(condition, _GRACE_SECONDS)
