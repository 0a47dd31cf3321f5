"""When a task may start, so that it never runs out of memory for others' sake."""

from __future__ import annotations

import asyncio
import functools
import itertools
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed import Reschedule, Worker
from distributed.core import error_message

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.store import WorkerSchedule, reschedule, thread_pools
from dask_gpusetup.errors import logger
from dask_gpusetup.pieces.spill_policy.task_history import TaskHistory
from dask_gpusetup.spill.device_store import DeviceStore, intercepted
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.running_task import RunningTask

#: How long a task that waits for room, or runs alone, holds later ones back, in
#: seconds. A running task may be waiting for one of those.
_PATIENCE = 60.0
_POLL = 0.005
#: How often a task is run at most. A run alone is repeated only if others got in.
_MOST_RUNS = 3
#: A failure of a GPU's allocator has both in its class or its text.
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|bad_alloc", re.IGNORECASE)
_ON_GPU = re.compile(r"cuda|cumem|cupy|rmm|resource_exhausted", re.IGNORECASE)
_RAN_AGAIN = "The task was run again after it had run out of GPU memory: "


class _Attempt:
    def __init__(
        self, key: Key, inputs: list[Key], number: int, earlier: str | None
    ) -> None:
        self.key = key
        self.inputs = inputs
        #: Whether it has the GPU to itself, after a first attempt ran out of memory.
        self.is_alone = number > 1
        self.is_last = number == _MOST_RUNS
        #: Whether other tasks ran beside it, and whether other values took memory.
        self.had_neighbours = self.shared_memory = False
        self.can_never_fit = False
        #: The error for which the last attempt was given up, and that for this one.
        self.earlier_error = earlier
        self.retried_error: str | None = None
        self.task: RunningTask
        self.awaits_thread = False
        self.call: Callable[[], Any] | None = None


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def give_up() -> None:
    """In a task's thread: say that it has asked for more than it could ever get."""
    if attempt := _attempt.get():
        attempt.can_never_fit = True


@contextmanager
def admitting(
    worker: Worker, store: DeviceStore, schedule: WorkerSchedule
) -> Iterator[None]:
    """Within a block, start each of the worker's tasks through an `_Admission`."""
    admission = _Admission(store, schedule)
    with ExitStack() as undo:
        undo.enter_context(patched(worker, "execute", admission.execute, expects="key"))
        for pool in thread_pools(worker, but=("actor", "offload")):
            undo.enter_context(patched(pool, "submit", admission.submit))
        yield


class _Admission:
    """A task starts when its inputs are on the device. If they do not fit beside those
    of running tasks, it waits for one of these to end.

    What a task will allocate is not known beforehand. So one that runs out of memory
    while other tasks or other values hold some is run once more, alone.
    """

    def __init__(self, store: DeviceStore, schedule: WorkerSchedule) -> None:
        self._store = store
        self._schedule = schedule
        self._history = TaskHistory(store, schedule)
        self._running: dict[Key, _Attempt] = {}
        self._alone: Key | None = None
        self._alone_since = 0.0
        #: The tasks that wait for room, first come first, and since when.
        self._queue: dict[Key, float] = {}
        self._loading = asyncio.Lock()

    async def execute(self, stock: Any, key: Key, **options: Any) -> Any:
        store, error = self._store, None
        for number in itertools.count(1):
            needed = self._schedule.inputs(key)
            attempt = _Attempt(key, store.device_keys(needed), number, error)
            is_clear = not (number > 1 or self._queue or self._alone is not None)
            reads = store.tasks.read_if_ready(attempt.inputs) if is_clear else None
            try:
                if reads is None:
                    reads = await self._admit(attempt)
                    # It was cancelled meanwhile, though it may be wanted again by now.
                    if reads is None or not self._schedule.has_inputs(key):
                        return reschedule(key)
                event = await self._run(attempt, reads, stock, options)
            finally:
                if self._alone == key:
                    self._alone = None
            if (error := attempt.retried_error) is None:
                return event

    async def _run(
        self, attempt: _Attempt, reads: dict[Key, Any], stock: Any, options: Any
    ) -> Any:
        key = attempt.key
        if self._running or self._store.sends:
            for each in (attempt, *self._running.values()):
                each.had_neighbours = True
        self._running[key] = attempt
        attempt.shared_memory = self._store.tasks.holds_more_than(attempt.inputs)
        attempt.task = self._history.start(key, attempt.inputs)
        attempt.awaits_thread = not self._schedule.is_coroutine(key)
        tokens = _attempt.set(attempt), intercepted.set(reads)
        event = None
        try:
            event = await stock(key, **options)
        finally:
            _attempt.reset(tokens[0])
            intercepted.reset(tokens[1])
            del self._running[key]
            if self._schedule.is_cancelled(key):
                attempt.task.close(getattr(event, "value", None))
            else:
                attempt.task.close()
        has_result = hasattr(event, "value")
        self._store.tasks.expect_result(
            key, attempt.task.result if has_result else None
        )
        if has_result:
            self._history.finish(key, attempt.task.added_bytes)
        elif self._store.tasks.on_failure and (
            error := getattr(event, "exception_text", "")
        ):
            self._store.tasks.on_failure(error)
        return event

    async def _admit(self, attempt: _Attempt) -> dict[Key, Any] | None:
        """Return how to read each input: as its value, or as why that cannot be had.

        Return None if the task is cancelled while it waits.
        """
        key, store, waiting = attempt.key, self._store, self._schedule.waiting
        try:
            while True:
                waiting.add(key)
                while self._is_held_back(key):
                    await asyncio.sleep(_POLL)
                if self._schedule.is_cancelled(key):
                    return None
                async with self._loading:
                    if self._is_held_back(key):
                        continue
                    others = self._others(key)
                    if not (attempt.is_alone and others):
                        waiting.discard(key)
                        if attempt.is_alone:
                            self._alone, self._alone_since = key, time.monotonic()
                        reads, is_short = await store.in_thread(self._load, attempt)
                        others |= self._others(key)
                        if not (is_short and others):
                            return reads
                        del reads
                    waiting.add(key)
                    self._alone = None if self._alone == key else self._alone
                    self._queue.setdefault(key, time.monotonic())
                await self._wait_for_one_of(key, others)
        finally:
            waiting.discard(key)
            self._queue.pop(key, None)

    def _load(self, attempt: _Attempt) -> tuple[dict[Key, Any], bool]:
        """Also return whether the inputs failed for want of memory."""
        try:
            return self._store.tasks.read(attempt.inputs, alone=attempt.is_alone), False
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the other inputs
            failure = functools.partial(_raise, error)
            return dict.fromkeys(attempt.inputs, failure), is_out_of_memory(error)

    def _is_held_back(self, key: Key) -> bool:
        if self._alone not in (None, key) and self._alone in self._others(key):
            return time.monotonic() < self._alone_since + _PATIENCE
        for first, since in self._queue.items():
            if first == key:
                break
            if time.monotonic() < since + _PATIENCE:
                return True
        return False

    def _others(self, key: Key) -> set[object]:
        """Who else holds device memory for a while: tasks, and replies to peers."""
        return {*self._schedule.executing_keys(), *self._store.sends} - {key}

    async def _wait_for_one_of(self, key: Key, others: set[object]) -> None:
        warn_at = time.monotonic() + _PATIENCE
        while others <= self._others(key) and not self._schedule.is_cancelled(key):
            await asyncio.sleep(_POLL)
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                logger.warning(
                    "Task %r does not fit on the GPU beside the running tasks, and has "
                    "waited a minute for one to end. If they wait for it in turn, call "
                    "secede() in them, or use smaller chunks.",
                    key,
                )

    def submit(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        attempt = _attempt.get()
        # Only Dask's own call of the task is wrapped, not one that the task submits.
        if attempt is None or not attempt.awaits_thread:
            return stock(*args, **kwargs)
        attempt.awaits_thread = False
        attempt.call = functools.partial(args[0], *args[1:], **kwargs)
        return stock(self._in_task_thread, attempt)

    def _in_task_thread(self, attempt: _Attempt) -> Any:
        assert attempt.call is not None
        if before_task := self._store.tasks.before_each:
            before_task()
        self._guarded(attempt.task.begin)
        try:
            outcome = attempt.call()
        finally:
            attempt.call = None  # lets go of the inputs before the next task starts
        self._guarded(attempt.task.end, outcome.get("result"))
        error = outcome.get("actual_exception")
        if error is None:
            return outcome
        if not self._is_worth_again(attempt, outcome):
            if attempt.earlier_error is None:
                return outcome
            # A task that cannot run twice fails in a way that says nothing of memory.
            error.add_note(_RAN_AGAIN + attempt.earlier_error)
            return {**outcome, **error_message(error)}
        attempt.retried_error = outcome["exception_text"]
        self._history.ran_out_of_memory(attempt.key)
        self._store.faults.report(
            f"A task of {key_split(attempt.key)!r} ran out of GPU memory beside other "
            "tasks or stored values, and runs again alone",
            error,
        )
        traceback.clear_frames(error.__traceback__)
        return {**outcome, "actual_exception": Reschedule()}

    def _guarded(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function whose failure must not be a task's."""
        try:
            function(*args)
        except Exception as error:
            self._store.faults.report(
                "A step of spilling around a task has failed", error
            )

    def _is_worth_again(self, attempt: _Attempt, outcome: dict[str, Any]) -> bool:
        text = f"{type(outcome['actual_exception'])} {outcome.get('exception_text')}"
        if not (_OUT_OF_MEMORY.search(text) and _ON_GPU.search(text)):
            return False
        # A task that has seceded is likely passing on the error of one that it awaited.
        has_seceded = attempt.key not in self._schedule.executing_keys()
        if attempt.is_last or attempt.can_never_fit or has_seceded:
            return False
        if attempt.had_neighbours or attempt.is_alone:
            return attempt.had_neighbours
        tasks = self._store.tasks
        return attempt.shared_memory or tasks.holds_more_than(attempt.inputs)


def _raise(error: Exception) -> None:
    raise error
