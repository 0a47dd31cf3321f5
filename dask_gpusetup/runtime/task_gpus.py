"""Which of a worker's several GPUs each task computes on.

Dask only counts resources: it knows that two of a worker's four GPUs are taken, but not
which. Here each task is given GPUs, and the first becomes its thread's current device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.store import reschedule
from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.gate import Gate, Proceed, TaskHooks, Ticket

#: Returns the bytes of these values on each GPU, by ordinal. Under None are those that
#: came from other workers and are on no GPU yet, so that they can be put on any.
Locate = Callable[[Sequence[Key]], Awaitable[Mapping[int | None, int]]]

#: If no task ahead of it ends for this many seconds, a waiting task shares their GPU.
#: They may be waiting for it, which would otherwise be a deadlock.
_PATIENCE = 60.0
#: Parts like 0.1 do not add up exactly.
_ROUNDING = 1e-9


def placing_tasks(
    worker: Worker, gate: Gate, count: int, locate: Locate
) -> AbstractContextManager[None]:
    """Within a block, spread the worker's tasks over its GPUs 0 to ``count - 1``."""
    placer = _Placer(worker, gate, count, locate)
    hooks = TaskHooks(
        around=placer.around, on_thread=placer.on_thread, on_actor=placer.on_actor
    )
    return gate.hooked(Stage.DEVICE, hooks)


@dataclass
class _Hold:
    """The GPUs that a task has, or while it waits, its best choice so far."""

    #: Those that it may be given. Each is a run of ordinals.
    choices: Sequence[range]
    #: Of each GPU, from 0 to 1.
    part: float
    gpus: range = range(0)
    is_waiting: bool = True


class _Placer:
    """Its state is changed on the event loop only."""

    def __init__(self, worker: Worker, gate: Gate, count: int, locate: Locate) -> None:
        self._state = worker.state
        self._gate = gate
        self._count = count
        self._locate = locate
        #: In order of arrival.
        self._holds: dict[Key, _Hold] = {}
        #: Dask frees an actor's resources once it is built, but its data stays.
        self._actors: dict[Key, _Hold] = {}
        #: Whether a task has been given one GPU. Until then, only the tasks' own code
        #: has put values on different GPUs, and they are left so.
        self._has_spread = False

    async def around(self, proceed: Proceed, ticket: Ticket) -> Any:
        key, schedule = ticket.key, self._gate.schedule
        amount = self._amount(key)
        size = min(max(1, math.ceil(amount - _ROUNDING)), self._count)
        starts: Sequence[int] = range(self._count - size + 1)
        found: Mapping[int | None, int] = {}
        if not ticket.awaits_thread:
            starts = [0]  # a coroutine has the event loop's device
        elif len(starts) > 1 and (inputs := schedule.inputs(key)):
            found = await self._locate(inputs)
        if not (amount or found):
            return await proceed()
        if ticket.awaits_thread and size == 1:
            self._has_spread |= amount > 0
            ticket.has_one_gpu = self._has_spread
        if not ticket.has_one_gpu:
            found = {**found, 0: found.get(0, 0) + found.get(None, 0)}
        nbytes = {n: sum(found.get(n + i, 0) for i in range(size)) for n in starts}
        most = max(nbytes.values())
        choices = [range(n, n + size) for n in starts if nbytes[n] == most]
        hold = self._holds[key] = _Hold(choices, min(amount, 1))
        try:
            if not (self._choose(key) or await self._wait(key)):
                return reschedule(key)
            hold.is_waiting, ticket.gpus = False, hold.gpus
            if key in self._state.actors:
                self._actors[key] = hold
            return await proceed()
        finally:
            del self._holds[key]

    def _amount(self, key: Key) -> float:
        """How many of the worker's GPUs a task asks for, by any of their tags."""
        totals, amount = self._state.total_resources, 0.0
        for name, asked in (self._state.tasks[key].resource_restrictions or {}).items():
            total = totals.get(name, 0)
            is_model = name.startswith("GPU-") and total == self._count
            if total and (name in ("GPU", "GPU-MEMORY") or is_model):
                amount = max(amount, asked * self._count / total)
        return amount

    def _choose(self, key: Key) -> bool:
        """Give a task its least loaded choice. Return whether there is room on it."""
        hold, seceded = self._holds[key], self._gate.schedule.seceded_keys()
        # A task that has seceded may be waiting for this one, and an actor never ends.
        # Their GPUs are avoided, but not waited for.
        busy, avoided = [0.0] * self._count, [0.0] * self._count
        is_earlier = True
        for name, other in self._holds.items():
            is_earlier &= other is not hold
            for gpu in other.gpus if is_earlier or not other.is_waiting else ():
                (avoided if name in seceded else busy)[gpu] += other.part
        for name in self._actors.keys() - self._holds.keys():
            if name not in self._state.actors:
                del self._actors[name]
                continue
            for gpu in self._actors[name].gpus:
                avoided[gpu] += self._actors[name].part

        def rank(gpus: range) -> tuple[bool, float]:
            is_full = any(busy[gpu] + hold.part > 1 + _ROUNDING for gpu in gpus)
            return is_full, sum(busy[gpu] + avoided[gpu] for gpu in gpus)

        hold.gpus = min(hold.choices, key=rank)
        return not (hold.part and rank(hold.gpus)[0])

    async def _wait(self, key: Key) -> bool:
        """Wait for room. Return False if the task is cancelled meanwhile."""
        gate, schedule = self._gate, self._gate.schedule
        reason = (
            f"Task {key!r} waits for GPU {self._holds[key].gpus[0]} of its worker, "
            f"which other tasks have. After {_PATIENCE:.0f} s it will share it. If "
            "they wait for this task, call secede() in them."
        )

        def is_gone() -> bool:
            return schedule.is_cancelled(key) or not schedule.has_inputs(key)

        def is_over() -> bool:
            return is_gone() or self._choose(key)

        def has_progress(ahead: set[Key]) -> bool:
            return is_over() or not ahead <= self._holds.keys()

        schedule.waiting.add(key)
        try:
            while not is_over():
                keys = list(self._holds)
                progress = functools.partial(has_progress, {*keys[: keys.index(key)]})
                with gate.warning_if_slow(reason):
                    if not await gate.until(progress, _PATIENCE):
                        break
            return not is_gone()
        finally:
            schedule.waiting.discard(key)

    def on_thread(self, call: Callable[[], Any], ticket: Ticket | None) -> Any:
        with _on(ticket.gpus[0]) if ticket and ticket.gpus else nullcontext():
            return call()

    def on_actor(self, call: Callable[[], Any], key: Key) -> Any:
        hold = self._actors.get(key)
        with _on(hold.gpus[0]) if hold else nullcontext():
            return call()


@contextmanager
def _on(ordinal: int) -> Iterator[None]:
    """Make a GPU the thread's current device, whatever the block then does to that.

    CuPy, PyTorch, Numba and RMM all follow the driver's current context.
    """
    # PyTorch keeps a current device of its own while that GPU has no context.
    driver.create_contexts()
    before = driver.call("cuCtxGetCurrent")
    # Not `driver.current_context`, which would hide faults in a task's graph capture.
    driver.call("cuCtxSetCurrent", driver.primary_context(ordinal))
    try:
        yield
    finally:
        # With no context, the CUDA runtime would go back to the last device set in it.
        with suppress(SetupError):  # the GPU is lost, and the task's outcome stands
            context = before if int(before) else driver.primary_context(0)
            driver.call("cuCtxSetCurrent", context)
