"""Let pieces delay a worker's tasks, and run code around each.

Dask calls ``Worker.execute`` as soon as a thread is free. The `Gate` wraps that call.
It gives the task a `Ticket`, on which pieces note what the task needs. It holds the
task back while that conflicts with another ticket, and then runs it through the pieces'
hooks. The gate belongs to the worker's runtime, so a piece can be replaced while tasks
wait or run.
"""

from __future__ import annotations

import asyncio
import enum
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.store import WorkerSchedule, reschedule, thread_pools
from dask_gpusetup.errors import logger
from dask_gpusetup.runtime.hook_list import HookList

#: Dask tells nobody that a task has seceded or was cancelled, so waiters look this
#: often, in seconds.
_LOOK_AGAIN = 0.05
#: After this many seconds, clients are told what a task is waiting for.
_SILENT_SECONDS = 30.0
#: Tasks that use less than this part of a core, for so many seconds, may be waiting for
#: one that is held back.
_ASLEEP_CORES, _ASLEEP_SECONDS = 0.25, 3.0


class Alone(enum.Enum):
    """Among which tasks one runs alone."""

    ON_DEVICE = enum.auto()
    ON_WORKER = enum.auto()


#: The most seconds that a task is held back so that one can run alone. Without a limit,
#: tasks that wait for each other would deadlock.
_PATIENCE = {Alone.ON_DEVICE: 60.0, Alone.ON_WORKER: 300.0}


@dataclass(eq=False, slots=True)
class Ticket:
    """One run of a task, from the call of ``execute`` to its return."""

    key: Key
    alone: Alone | None = None
    #: Whether it is expected to need device memory.
    needs_memory: bool = False
    #: Whether it has device inputs, or has been seen to allocate.
    holds_memory: bool = False
    #: Whether its thread waits inside an allocation, for another task to end.
    awaits_memory: bool = False
    #: The size of its last allocation that spilling could not make room for.
    refused_bytes: int = 0
    #: Whether it has failed for want of device memory.
    ran_out: bool = False
    #: Whether the gate has let it through.
    is_admitted: bool = False
    #: Whether Dask has yet to hand it to a thread pool.
    awaits_thread: bool = False
    #: The ordinals of the GPUs that it was given, if the worker has several.
    gpus: range = range(0)
    #: Whether it expects all of its inputs on the first of those.
    has_one_gpu: bool = False

    def conflict(self, other: Ticket) -> Alone | None:
        """Why the two must not run together, if they must not."""
        wishes = self.alone, other.alone
        if Alone.ON_WORKER in wishes:
            return Alone.ON_WORKER
        both = all(t.needs_memory or t.holds_memory for t in (self, other))
        return Alone.ON_DEVICE if both and Alone.ON_DEVICE in wishes else None


#: Set on the event loop, and on the thread that runs the task.
current_ticket: ContextVar[Ticket | None] = ContextVar("ticket", default=None)

Proceed = Callable[[], Awaitable[Any]]


class TaskHooks(NamedTuple):
    """What a piece does around each task. An earlier stage is further outside."""

    #: Fills in the ticket, before the task is let through.
    prepare: Callable[[Ticket], None] | None = None
    #: Awaits ``proceed()``, and returns the event by which Dask learns the outcome.
    around: Callable[[Proceed, Ticket], Awaitable[Any]] | None = None
    #: On the task's thread, returns ``call()``. It gets no ticket for other work of the
    #: worker's threads, such as an actor's method.
    on_thread: Callable[[Callable[[], Any], Ticket | None], Any] | None = None
    #: Around `on_thread`, for a method of the actor that has this key.
    on_actor: Callable[[Callable[[], Any], Key], Any] | None = None


class Gate:
    """Wraps ``Worker.execute`` while it has hooks. Use it on the event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.schedule = WorkerSchedule(worker)
        #: In order of arrival.
        self.tickets: dict[Key, Ticket] = {}
        self._hooks: HookList[TaskHooks] = HookList(self._patched)
        self._closures = 0
        self._lone_tickets = 0
        self._waiters = 0
        self._changed = asyncio.Condition()

    def hooked(self, stage: int, hooks: TaskHooks) -> AbstractContextManager[None]:
        """Within a block, run tasks through ``hooks``."""
        return self._hooks.adding(stage, hooks)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Within a block, let no task through."""
        self._closures += 1
        try:
            yield
        finally:
            self._closures -= 1
            self.notify()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Like `closed`, but also wrap ``execute`` if no hook has done so yet."""
        with self.hooked(0, TaskHooks()), self.closed():
            yield

    def admitted(self) -> list[Ticket]:
        """The tasks that have been let through, except those that have seceded."""
        seceded = self.schedule.seceded_keys()
        found = self.tickets.values()
        return [t for t in found if t.is_admitted and t.key not in seceded]

    async def until(
        self, condition: Callable[[], object], seconds: float = float("inf")
    ) -> bool:
        """Wait for ``condition``, or for ``seconds``. Return whether it is true."""
        deadline = time.monotonic() + seconds
        self._waiters += 1
        try:
            async with self._changed:
                while not condition():
                    if time.monotonic() >= deadline:
                        return False
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_LOOK_AGAIN):
                            await self._changed.wait()
        finally:
            self._waiters -= 1
        return True

    def notify(self) -> None:
        """Have the waiters look at their conditions again."""

        async def wake() -> None:
            async with self._changed:
                self._changed.notify_all()

        if self._waiters:
            self._worker.loop.add_callback(wake)

    @contextmanager
    def warning_if_slow(self, reason: str) -> Iterator[None]:
        """If a block that waits takes long, tell the log and every client why."""

        def warn() -> None:
            logger.warning("%s", reason)
            self._worker.log_event("warn", f"On worker {self._worker.name}: {reason}")

        timer = asyncio.get_running_loop().call_later(_SILENT_SECONDS, warn)
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def _patched(self) -> Iterator[None]:
        worker = self._worker
        with ExitStack() as undo:
            undo.enter_context(patched(worker, "execute", self._execute, expects="key"))
            # The executor "offload" belongs to the process, and runs no task.
            for pool in thread_pools(worker, but=("offload",)):
                undo.enter_context(patched(pool, "submit", self._submit))
            yield

    async def _execute(self, stock: Any, key: Key, **options: Any) -> Any:
        ticket = self.tickets[key] = Ticket(key)
        for hooks in self._hooks.inner_first:
            if hooks.prepare:
                hooks.prepare(ticket)
        is_lone = ticket.alone is not None
        self._lone_tickets += is_lone
        token = current_ticket.set(ticket)
        try:
            if (self._closures or self._lone_tickets) and not await self._wait(ticket):
                return reschedule(key)
            ticket.is_admitted = True
            ticket.awaits_thread = not self.schedule.is_coroutine(key)
            proceed: Proceed = partial(stock, key, **options)
            for hooks in self._hooks.inner_first:
                if hooks.around:
                    proceed = partial(hooks.around, proceed, ticket)
            return await proceed()
        finally:
            current_ticket.reset(token)
            self._lone_tickets -= is_lone
            del self.tickets[key]
            self.notify()

    async def _wait(self, ticket: Ticket) -> bool:
        """Hold a task back for as long as need be. Return False if it is cancelled."""
        key, schedule = ticket.key, self.schedule

        def is_gone() -> bool:
            return schedule.is_cancelled(key) or not schedule.has_inputs(key)

        def has_progress(blockers: dict[Ticket, Alone]) -> bool:
            return is_gone() or not blockers.keys() <= self._blockers(ticket).keys()

        schedule.waiting.add(key)
        try:
            is_patient = True
            while not is_gone():
                blockers = self._blockers(ticket) if is_patient else {}
                if self._closures:
                    await self.until(lambda: not self._closures)
                elif blockers:
                    seconds = max(_PATIENCE[why] for why in blockers.values())
                    reason = _why_held(ticket, next(iter(blockers)), seconds)
                    with self.warning_if_slow(reason):
                        progress = partial(has_progress, blockers)
                        is_patient = await self._outwait(blockers, progress, seconds)
                else:
                    return True
            return False
        finally:
            schedule.waiting.discard(key)

    async def _outwait(
        self,
        blockers: dict[Ticket, Alone],
        progress: Callable[[], bool],
        seconds: float,
    ) -> bool:
        """Wait for ``progress``. Return False on a timeout, or a likely deadlock."""
        deadline = time.monotonic() + seconds
        # A task runs alone on the worker only to see if it kills the context. That is
        # not worth a deadlock, so give up as soon as the running tasks seem idle.
        may_give_up = Alone.ON_DEVICE not in blockers.values()
        while (left := deadline - time.monotonic()) > 0:
            is_next, cpu = all(t.is_admitted for t in blockers), time.process_time()
            if await self.until(progress, min(left, _ASLEEP_SECONDS)):
                return True
            cores = (time.process_time() - cpu) / _ASLEEP_SECONDS
            if may_give_up and is_next and cores < _ASLEEP_CORES:
                break
        return False

    def _blockers(self, ticket: Ticket) -> dict[Ticket, Alone]:
        """The conflicting tasks that run, or that have waited longer."""
        others = self.admitted()
        for other in self.tickets.values():
            if other is ticket:
                break
            if not other.is_admitted:
                others.append(other)
        return {other: why for other in others if (why := ticket.conflict(other))}

    def _submit(self, stock: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        ticket = current_ticket.get()
        # Only the first is Dask's call of the task. Others are made by the task.
        if ticket and ticket.awaits_thread:
            ticket.awaits_thread = False
        else:
            ticket = None
        call = partial(function, *args, **kwargs)
        for hooks in self._hooks.inner_first:
            if hooks.on_thread:
                call = partial(hooks.on_thread, call, ticket)
            if hooks.on_actor and not ticket and (key := self._actor_called(args)):
                call = partial(hooks.on_actor, call, key)
        # An executor still refers to its arguments after it has reported the result.
        # Popping the call from a list frees the task's inputs before then.
        return stock(_call_popped, [call])

    def _actor_called(self, args: tuple[Any, ...]) -> Key | None:
        """Dask submits an actor's bound method as the first argument of a function."""
        owner = args[0].__self__ if args and inspect.ismethod(args[0]) else None
        actors = self._worker.state.actors.copy() if owner is not None else {}
        return next((key for key, actor in actors.items() if actor is owner), None)


def _call_popped(calls: list[Callable[[], Any]]) -> Any:
    return calls.pop()()


def _why_held(ticket: Ticket, other: Ticket, seconds: float) -> str:
    lone = ticket if ticket.alone else other
    cause = "an earlier task of its name ran out of GPU memory"
    if lone.alone is Alone.ON_WORKER:
        cause = "it may have killed a CUDA context"
    return (
        f"Task {ticket.key!r} waits for {other.key!r}, for up to {seconds:.0f} s. "
        f"{lone.key!r} is to run alone, because {cause}. If these tasks wait for each "
        "other, call secede() in them."
    )
