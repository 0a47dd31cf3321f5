"""Take a worker whose GPU or context has failed out of its cluster."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.core import Status
from distributed.worker_state_machine import ExecuteFailureEvent

from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.compat.suspects import mark_suspects
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.pieces.health_check import replacement, results, verdict
from dask_gpusetup.pieces.health_check.tasks import Tasks
from dask_gpusetup.runtime import departure
from dask_gpusetup.runtime.gpu_watch import DEAD_CONTEXT, log_faulty_card

#: How long a task that may be found guilty is given to raise its own error.
_GRACE_SECONDS = 10


class Recovery:
    """Starts at once, on the event loop, and ends with the worker closed.

    From then on no task starts, and none is reported unless it is guilty. The scheduler
    runs the others again when the worker has left.
    """

    def __init__(
        self,
        worker: Worker,
        devices: Sequence[Device],
        tasks: Tasks,
        problem: Fault,
        max_restarts: int,
    ) -> None:
        self.problem = problem
        self._worker = worker
        self._devices = devices
        self._tasks = tasks
        self._max_restarts = max_restarts
        self._running = {key: tasks.strikes(key) for key in tasks.running}
        self._on_trial = tasks.on_trial
        self._ended: dict[Key, Any] = {}
        self._guilty: set[Key] = set()
        self._note = ""
        self._judged = asyncio.Event()
        departure.stop_taking_tasks(worker)
        self._leaving = asyncio.create_task(self._leave())

    async def outcome(self, key: Key, event: Any) -> Any:
        """Return what to report of a task, given its own ``event`` if it has one."""
        self._ended[key] = own = event if type(event) is ExecuteFailureEvent else None
        self._tasks.gate.notify()
        await self._judged.wait()
        if key not in self._guilty:
            return await departure.hold(key)
        run_id = own.run_id if own else self._worker.state.tasks[key].run_id
        return verdict.failure_with_note(
            key, run_id, own, self.problem.cause, self._note
        )

    async def _leave(self) -> None:
        worker, problem = self._worker, self.problem
        error: SetupError | None = problem.error()
        with ExitStack() as until_closed:
            try:
                lost = results.on_device(worker)
                until_closed.enter_context(results.withholding(worker, lost))
                if problem.kind == DEAD_CONTEXT:
                    error = await self._why_not_replaced()
                    await self._judge(lost, is_replaced=error is None)
                self._judged.set()
                if error:
                    logger.critical("The worker ends: %s", error)
                else:
                    logger.error("The worker is replaced: %s.", problem.cause)
                results.give_up(worker, lost)
                action = "leave" if error else "restart"
                log_faulty_card(worker, self._devices, problem)
                await departure.announce(worker, action, problem.cause)
                await results.move_to_peers(worker)
            except Exception:
                if not self._is_closing():
                    logger.exception("The worker leaves without handing its results on")
            reason = f"gpusetup-{problem.kind}"
            if error:
                await departure.leave_for_good(worker, error, reason)
            elif not self._is_closing():
                await departure.restart(worker, self._devices, reason)

    def _is_closing(self) -> bool:
        """Whether other code closes the worker, as a script that has failed does."""
        return self._worker.status in (Status.closing, Status.closed)

    async def _why_not_replaced(self) -> SetupError | None:
        cause, count = self.problem.cause, len(replacement.recent_restarts())
        if not self._worker.nanny:
            fix = "Start the worker again. With a nanny, that happens by itself"
        elif count >= self._max_restarts:
            cause += f", and max_restarts={self._max_restarts} is used up for this hour"
            fix = "Fix the tasks that do this, or raise HealthCheck's max_restarts"
        elif await replacement.prepare_nanny(self._worker, self._devices, counts=True):
            return None
        else:
            fix = (
                "Start the worker again, and leave its nanny's `run` handler unblocked"
            )
        return SetupError(cause, fix)

    async def _judge(self, lost: set[Key], is_replaced: bool) -> None:
        """Fail the guilty, and have the scheduler give the suspects a trial."""
        tasks, running = self._tasks, self._running
        if self._on_trial is not None:
            await self._until(lambda: self._on_trial in self._ended)
        elif len(running) == 1 and not is_replaced:
            await self._until(lambda: bool(self._ended))
        # A reset raises no error, and is noticed as soon as its task ends.
        is_reset, ended = driver.was_reset(), self._ended
        failed = [key for key in running if key in ended and (is_reset or ended[key])]
        is_recent = is_reset or self._on_trial is not None
        earlier = [] if is_recent else list(dict.fromkeys(tasks.ended))
        evidence = verdict.Evidence(
            running,
            failed,
            self._on_trial,
            has_queued_work=any(k in lost or tasks.returned_none(k) for k in earlier),
            is_replaced=is_replaced,
            has_peers=await self._has_peers(),
        )
        guilty = verdict.guilty(evidence)
        # The guilty are marked too, for the retries that they may have.
        suspects = list(dict.fromkeys([*running, *earlier]))
        kept = [*running, *tasks.awaiting_trial(), *lost.intersection(earlier)]
        try:
            await run_remotely(
                self._worker.scheduler.run_function,
                mark_suspects,
                self._worker.contact_address,
                suspects,
                list(dict.fromkeys(kept)) if is_replaced else [],
            )
        except Exception as error:
            # Unmarked, the guilty task would go on to kill one worker after another.
            logger.error("Suspect tasks cannot be run again alone: %s", error)
            guilty.update(failed)
        self._note = _note(self._worker, self.problem, evidence)
        self._guilty = guilty
        self._judged.set()
        if self._on_trial is not None:
            tasks.abandon_trial()
        # Their failures must reach the scheduler before the worker's goodbye does.
        state = self._worker.state
        await self._until(
            lambda: guilty.isdisjoint(t.key for t in state.all_running_tasks)
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._tasks.gate.until(condition, _GRACE_SECONDS)

    async def _has_peers(self) -> bool:
        running = await self._worker.scheduler.ncores_running()
        return bool(set(running) - {self._worker.contact_address})


def _note(worker: Worker, problem: Fault, evidence: verdict.Evidence) -> str:
    deed, doubt = "This task killed its worker", ""
    if evidence.on_trial is None:
        deed = "This task has most likely killed its worker"
        doubt = "It was not run again alone, so the cause may be an earlier task. "
    fate = "is replaced" if evidence.is_replaced else "has left the cluster"
    return (
        f"{deed} {worker.address}: {problem.cause}. The worker {fate}, and the results "
        f"that it had on the GPU are computed again. {doubt}To find a faulty kernel, "
        "run the task under compute-sanitizer, or with CUDA_LAUNCH_BLOCKING=1."
    )
