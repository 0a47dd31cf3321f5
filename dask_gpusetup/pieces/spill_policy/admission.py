"""Bring a task's inputs to the GPU before it starts, and record its work as it ends.

The record is a CUDA event after the kernels that the task has queued. A spill or a send
of its result waits for that. A `Ticket` holds what is known of one run of a task.
"""

from __future__ import annotations

import asyncio
import functools
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from dask.typing import Key
from dask.utils import format_bytes
from distributed import Worker
from distributed.core import error_message

from dask_gpusetup.compat.annotations import annotate_retry
from dask_gpusetup.compat.on_scheduler import ON_DEVICE
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.compat.store import reschedule
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.spill_policy import memory_errors
from dask_gpusetup.pieces.spill_policy.neighbours import Neighbours
from dask_gpusetup.pieces.spill_policy.task_history import TaskHistory
from dask_gpusetup.runtime.gate import Alone, Proceed, TaskHooks, Ticket
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill import captures
from dask_gpusetup.spill.device_store import DeviceStore, intercepted
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.running_task import RunningTask
from dask_gpusetup.transfer import between_gpus

#: The annotation of a task that is run again after it has lacked GPU memory.
_RAN_OUT = "gpusetup-ran-out"
_SCHEDULER_TIMEOUT = 5
#: For each input, a function that returns it, or raises why it cannot be had.
Reads = dict[Key, Callable[[], Any]]


def admitting(worker: Worker, store: DeviceStore) -> AbstractContextManager[None]:
    """Within a block, start each of the worker's tasks through an `_Admission`."""
    runtime = WorkerRuntime.of(worker)
    each = _Admission(runtime, store)
    hooks = TaskHooks(each.prepare, each.around, each.on_thread)
    return runtime.gate.hooked(Stage.SPILL, hooks)


class _Admission:
    """Starts a task once its inputs are on the GPU.

    If they do not fit beside what running tasks hold, it waits for one of those to end.
    What a task will allocate is not known beforehand, and no task is ever run again
    from here. But after one has run out of memory that others held, tasks of its name
    get the GPU to themselves.
    """

    def __init__(self, runtime: WorkerRuntime, store: DeviceStore) -> None:
        self._runtime = runtime
        self._store = store
        self._schedule = schedule = runtime.gate.schedule
        self._history = TaskHistory(store, schedule)
        self._running: dict[Ticket, RunningTask] = {}
        self._loading = asyncio.Lock()
        #: Counts the tasks that need memory. One may come and go during a load.
        self._arrivals = 0

    def prepare(self, ticket: Ticket) -> None:
        if self._schedule.annotation(ticket.key, _RAN_OUT):
            self._history.ran_out_of_memory(ticket.key)
        if self._history.has_run_out(ticket.key):
            ticket.alone = ticket.alone or Alone.ON_DEVICE
            ticket.needs_memory = True
        else:
            ticket.needs_memory = self._history.adds_memory(ticket.key) or bool(
                self._inputs(ticket)
            )
        self._arrivals += ticket.needs_memory

    async def around(self, proceed: Proceed, ticket: Ticket) -> Any:
        key, store, inputs = ticket.key, self._store, self._inputs(ticket)
        wants_whole_gpu = self._history.has_run_out(key)
        gpu = ticket.gpus[0] if ticket.has_one_gpu else None
        must_load = wants_whole_gpu or (
            gpu is not None and between_gpus.elsewhere(store, inputs, gpu)
        )
        reads = None if must_load else store.tasks.read_if_ready(inputs)
        if reads is None:
            reads = await self._load(ticket, inputs, wants_whole_gpu)
            # It was cancelled meanwhile, though it may be wanted again by now.
            if reads is None or not self._schedule.has_inputs(key):
                return reschedule(key)
        ticket.holds_memory = bool(inputs)
        task = self._running[ticket] = self._history.start(key, inputs, gpu)
        token, event = intercepted.set(reads), None
        try:
            event = await proceed()
        finally:
            intercepted.reset(token)
            del self._running[ticket]
            if self._schedule.is_cancelled(key):
                task.close(getattr(event, "value", None))
            else:
                task.close()
        has_result = hasattr(event, "value")
        store.tasks.expect_result(key, task.result if has_result else None)
        if has_result:
            self._history.finish(key, task.added_bytes)
            if task.result and task.result.contents.spans is not None:
                self._runtime.worker.state.tasks[key].metadata[ON_DEVICE] = True
        elif ticket.ran_out and self._history.has_run_out(key):
            await self._mark_retry(key)
        return event

    def on_thread(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        if ticket is None or (task := self._running.get(ticket)) is None:
            return call()
        self._guarded(task.begin)
        with captures.in_task() as graphs:
            outcome = call()
        error = outcome.get("actual_exception")
        if error is not None and memory_errors.is_own(error, ticket):
            ticket.ran_out = True
            self._guarded(self._explain, ticket, task, outcome)
        self._guarded(task.end, outcome.get("result"), graphs, self._runtime.memories)
        return outcome

    async def _mark_retry(self, key: Key) -> None:
        """Annotate the task, so that its retry gets a GPU to itself on any worker."""
        run = self._runtime.worker.scheduler.run_function
        # The scheduler may be out of reach, or block that handler.
        with suppress(OSError, ValueError):
            async with asyncio.timeout(_SCHEDULER_TIMEOUT):
                await run_remotely(run, annotate_retry, key, _RAN_OUT)

    def _inputs(self, ticket: Ticket) -> list[Key]:
        return self._store.device_keys(self._schedule.inputs(ticket.key))

    async def _load(
        self, ticket: Ticket, inputs: list[Key], wants_whole_gpu: bool
    ) -> Reads | None:
        """Load the inputs, waiting for room. Return None if the task is cancelled."""
        key, store, gate = ticket.key, self._store, self._runtime.gate
        sizes = store.loader.bytes_of(inputs)
        if error := memory_errors.can_never_fit(self._runtime, key, sizes):
            return _failing(inputs, error)
        if not (inputs or wants_whole_gpu):
            # The store is above its limit. Only a task that adds to that need wait.
            if self._history.may_add_memory(key):
                await store.in_thread(self._read, ticket, inputs, False)
            return {}
        self._schedule.waiting.add(key)
        try:
            while not self._schedule.is_cancelled(key):
                async with self._loading:
                    self._schedule.waiting.discard(key)
                    before = Neighbours(self._runtime, store, ticket)
                    ticket.holds_memory, arrivals = True, self._arrivals
                    reads = await store.in_thread(
                        self._read, ticket, inputs, wants_whole_gpu
                    )
                    if not isinstance(reads, Exception):
                        return reads
                    ticket.holds_memory = False
                    self._schedule.waiting.add(key)
                if not is_out_of_memory(reads):
                    return _failing(inputs, reads)
                if before.has_one_ended() or self._arrivals != arrivals:
                    continue
                if not (others := Neighbours(self._runtime, store, ticket)):
                    error = memory_errors.do_not_fit(store, key, sizes, reads)
                    return _failing(inputs, error)
                with gate.warning_if_slow(_why_it_waits(key, sum(sizes.values()))):
                    await gate.until(functools.partial(self._is_over, key, others))
            return None
        finally:
            self._schedule.waiting.discard(key)

    def _is_over(self, key: Key, others: Neighbours) -> bool:
        return others.has_one_ended() or self._schedule.is_cancelled(key)

    def _read(
        self, ticket: Ticket, inputs: list[Key], wants_whole_gpu: bool
    ) -> Reads | Exception:
        try:
            if ticket.has_one_gpu:
                return self._read_onto(ticket.gpus[0], inputs, wants_whole_gpu)
            return self._store.tasks.read(inputs, alone=wants_whole_gpu)
        except Exception as error:  # the caller waits for room, or fails the task
            traceback.clear_frames(error.__traceback__)  # they hold the other inputs
            return error

    def _read_onto(self, gpu: int, inputs: list[Key], wants_whole_gpu: bool) -> Reads:
        """Read the inputs, with a copy for the task of each that is on another GPU."""
        store = self._store
        between_gpus.decode_on(store, inputs, gpu)
        reads = store.tasks.read(inputs, alone=wants_whole_gpu)
        for key in between_gpus.elsewhere(store, list(reads), gpu):
            copied = {key: between_gpus.copy_to(store, key, reads[key](), gpu)}
            reads[key] = functools.partial(copied.pop, key)
        return reads

    def _explain(self, ticket: Ticket, task: RunningTask, outcome: Any) -> None:
        """Add a note to the error, and give later tasks the room if that can help."""
        refused, store = ticket.refused_bytes, self._store
        # `refused` is set by a hooked allocator, after all idle values have spilled.
        idle = 0 if refused else task.idle_bytes()
        others = [t for t in list(self._running) if t is not ticket and t.holds_memory]
        # Without such a hook, any task that ran meanwhile may have held the memory.
        can_help = bool(idle or others or (not refused and task.had_company))
        can_help &= not memory_errors.exceeds_gpu(self._runtime, refused)
        if can_help:
            self._history.ran_out_of_memory(ticket.key)
        error = outcome["actual_exception"]
        error.add_note(memory_errors.note(store, ticket, idle, can_help))
        outcome.update(error_message(error))

    def _guarded(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function whose failure must not be a task's."""
        try:
            function(*args)
        except Exception as error:  # the task's own outcome stands
            self._store.faults.report(
                "A step of spilling around a task has failed", error
            )


def _failing(inputs: list[Key], error: Exception) -> Reads:
    return dict.fromkeys(inputs, functools.partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error


def _why_it_waits(key: Key, nbytes: int) -> str:
    return (
        f"The inputs of task {key!r}, {format_bytes(nbytes)}, do not fit on the GPU "
        "beside the running tasks, so it waits for one to end. If they wait for it in "
        "turn, call secede() in them, or use smaller chunks."
    )
