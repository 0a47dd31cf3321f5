"""Which tasks have used a worker's context, and the trial of one that is a suspect."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.compat.suspects import SUSPECT

POLL_SECONDS = 0.02
#: How long tasks wait for each other so that one can run alone, in seconds. They may be
#: waiting for each other already, in a way that cannot be seen from here.
PATIENCE_SECONDS = 300
#: How many of the tasks that have ended are suspected of having left a faulty kernel.
_REMEMBERED = 32


class Tasks:
    """Used on the event loop only."""

    def __init__(self, worker: Worker) -> None:
        self._state = worker.state
        #: Tasks that have been let through, and whose outcome has not been accepted.
        self.running: set[Key] = set()
        #: The last tasks to have ended since the context was known to be sound.
        self.ended: deque[Key] = deque(maxlen=_REMEMBERED)
        #: Suspects that have arrived and not started. The first has its turn.
        self.awaiting_trial: list[Key] = []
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

    def busy(self) -> set[Key]:
        """Return the running tasks, but for those that have seceded to wait."""
        return self.running - {task.key for task in self._state.long_running}

    def may_capture(self, key: Key) -> bool:
        """Whether anything but this task may be capturing a graph."""
        return bool(self.running - {key} or self._state.actors)

    async def wait_for_trials(self) -> None:
        """Return when an ordinary task may start. That spoils a trial that drags on."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.awaiting_trial or self.on_trial in self.busy():
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(POLL_SECONDS)
        self.on_trial = None

    async def wait_for_turn(self, key: Key) -> None:
        """Return when a suspect of `awaiting_trial` is next, and no task is busy."""
        while self.awaiting_trial[0] != key:
            await asyncio.sleep(POLL_SECONDS)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.busy() and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)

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
