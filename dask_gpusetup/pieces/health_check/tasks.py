"""Track which tasks have used a worker's CUDA context, and whether one ran alone.

`verdict` needs this to find the task that killed a context. A *suspect* is a task that
may have done so, and is therefore run again alone.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.suspects import SUSPECT
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.gate import Gate
from dask_gpusetup.spill import captures, fences

#: How many of the tasks that have ended are suspected of having left a faulty kernel.
_REMEMBERED = 32
#: Asking whether the GPU is idle would add several percent to a trivial task. So it is
#: done once in this many seconds on average, in bursts of up to a hundred.
_ASK_EVERY = 0.05


class Tasks:
    """Use it on the event loop, except for `ask_if_gpu_is_idle`."""

    def __init__(self, worker: Worker, gate: Gate) -> None:
        self._state = worker.state
        self.gate = gate
        #: Tasks that have started, and whose outcome Dask has not been given yet.
        self.running: set[Key] = set()
        #: The last tasks to have ended since the context was known to be sound.
        self.ended: deque[Key] = deque(maxlen=_REMEMBERED)
        #: The task that has had the worker to itself since it began.
        self.alone: Key | None = None
        self._was_idle: tuple[Key, bool | None] | None = None
        self._may_ask_from = 0.0
        self._abandoned = asyncio.Event()

    def begin(self, key: Key, *, is_alone: bool) -> None:
        self.alone, self._was_idle = key if is_alone else None, None
        self.running.add(key)

    def end(self, key: Key) -> None:
        self.running.discard(key)
        if self.alone == key:
            self.alone = None

    @property
    def was_idle(self) -> bool | None:
        """Whether all earlier GPU work had ended when `alone` began, if known."""
        key, answer = self._was_idle or (None, None)
        return answer if key == self.alone else None

    def record_idleness(self, key: Key, is_idle: bool | None) -> None:
        self._was_idle = key, is_idle
        if is_idle:
            self.ended.clear()

    def ask_if_gpu_is_idle(self, key: Key) -> None:
        """Record whether earlier GPU work has ended, without waiting for any kernel.

        Call it on the thread of a task that begins alone. The query would invalidate a
        CUDA graph capture in another thread, so it is skipped if one may be open.
        """
        now = monotonic()
        if now < self._may_ask_from or self._was_idle or self._state.actors:
            return
        self._may_ask_from = (
            max(self._may_ask_from, now - 100 * _ASK_EVERY) + _ASK_EVERY
        )
        if not fences.may_void_a_capture():
            with captures.excluded(0) as is_clear:
                self.record_idleness(key, driver.is_idle() if is_clear else None)

    def strikes(self, key: Key) -> int:
        """Return how often the task has been a suspect."""
        task = self._state.tasks.get(key)
        return int(task.annotations.get(SUSPECT, 0)) if task and task.annotations else 0

    def may_capture(self, key: Key) -> bool:
        """Whether anything but this task may be capturing a graph."""
        return bool(self.running - {key} or self._state.actors)

    async def unless_abandoned(self, execution: Awaitable[Any]) -> Any:
        """Await a suspect, or return ``None`` after `abandon_trial`."""
        running = asyncio.ensure_future(execution)
        abandoned = asyncio.ensure_future(self._abandoned.wait())
        try:
            await asyncio.wait([running, abandoned], return_when="FIRST_COMPLETED")
            return running.result() if running.done() else None
        finally:
            running.cancel()
            abandoned.cancel()

    def abandon_trial(self) -> None:
        """Stop waiting for a suspect that has been blamed, but is still running."""
        self._abandoned.set()
