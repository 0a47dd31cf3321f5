"""Which tasks have used a worker's context, and the trial of one that is a suspect."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.suspects import SUSPECT
from dask_gpusetup.runtime.gate import Alone, Gate

#: How many of the tasks that have ended are suspected of having left a faulty kernel.
_REMEMBERED = 32


class Tasks:
    """Used on the event loop only."""

    def __init__(self, worker: Worker, gate: Gate) -> None:
        self._state = worker.state
        self.gate = gate
        #: Tasks that have been let through, and whose outcome has not been accepted.
        self.running: set[Key] = set()
        #: The last tasks to have ended since the context was known to be sound.
        self.ended: deque[Key] = deque(maxlen=_REMEMBERED)
        #: The suspect that is running alone.
        self.on_trial: Key | None = None
        self._abandoned = asyncio.Event()

    def strikes(self, key: Key) -> int:
        """Return how often the task has been a suspect."""
        task = self._state.tasks.get(key)
        return int(task.annotations.get(SUSPECT, 0)) if task and task.annotations else 0

    def returned_none(self, key: Key) -> bool:
        """Whether a task has ended without a result for which it had to wait."""
        task = self._state.tasks.get(key)
        return task is not None and task.state == "memory" and task.type is None

    def awaiting_trial(self) -> list[Key]:
        """Return the suspects that have arrived and not started."""
        lone = (t for t in self.gate.tickets.values() if t.alone is Alone.ON_WORKER)
        return [ticket.key for ticket in lone if ticket.key not in self.running]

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
        """Stop waiting for a guilty task that carries on, on its dead context."""
        self._abandoned.set()
