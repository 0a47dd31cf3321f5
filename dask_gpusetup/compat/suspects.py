"""What a worker with a dead context asks of its scheduler.

A worker sends this module as source text, so it imports nothing of this package.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

from distributed.comm import connect

#: The annotation that counts the contexts that died while a task was under suspicion.
SUSPECT = "gpusetup-suspect"
_POLL_SECONDS = 0.05
_REPLACEMENT_SECONDS = 120


def mark_suspects(
    address: str, keys: list[Any], kept: list[Any], dask_scheduler: Any
) -> None:
    """Annotate ``keys`` as suspects, and keep ``kept`` for the worker's replacement.

    A guilty one then kills a worker that has just started, and not a peer with results.
    """
    tasks = dask_scheduler.tasks
    for task in filter(None, map(tasks.get, keys)):
        # Tasks of one layer share their annotations, so these are copied.
        annotations = task.annotations or {}
        task.annotations = {**annotations, SUSPECT: annotations.get(SUSPECT, 0) + 1}
    if kept and (state := dask_scheduler.workers.get(address)):
        found = list(filter(None, map(tasks.get, kept)))
        _Reservation(dask_scheduler, found, state)


class _Reservation(set[str]):
    """The worker restrictions of suspects, until they have run on the replacement.

    Until that joins, it has only the old address, which no running worker has. The
    tasks get their own restrictions back once they have ended, or if the replacement
    leaves or never comes.
    """

    def __init__(self, scheduler: Any, tasks: list[Any], old: Any) -> None:
        super().__init__([old.address])
        self._scheduler = scheduler
        self._old = old
        self._own: dict[Any, tuple[Any, Any, bool]] = {}
        for task in tasks:
            if isinstance(task.worker_restrictions, _Reservation):
                task.worker_restrictions.give_back(task)
            self._own[task] = (
                task.worker_restrictions,
                task.host_restrictions,
                task.loose_restrictions,
            )
            task.worker_restrictions = self
            task.host_restrictions, task.loose_restrictions = None, False
        self._keeping = asyncio.ensure_future(self._keep())

    def give_back(self, task: Any) -> None:
        if task.worker_restrictions is self:
            workers, task.host_restrictions, task.loose_restrictions = self._own[task]
            # A task that was restricted to the old worker may run on its replacement.
            is_for_old = workers and self._old.address in workers
            task.worker_restrictions = {*workers, *self} if is_for_old else workers

    async def _keep(self) -> None:
        deadline = time.monotonic() + _REPLACEMENT_SECONDS
        nanny_gone = asyncio.ensure_future(self._nanny_gone())
        try:
            while not (new := self._replacement()) and time.monotonic() < deadline:
                if self._scheduler.status.name != "running":
                    return
                if nanny_gone.done() and nanny_gone.result():
                    break
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            nanny_gone.cancel()
        if new:
            self.add(new.address)
            self._wake()
            while new.status.name in ("running", "paused") and any(
                task.state in ("waiting", "no-worker", "processing")
                for task in self._own
            ):
                await asyncio.sleep(_POLL_SECONDS)
        for task in self._own:
            self.give_back(task)
        self._wake()

    async def _nanny_gone(self) -> bool:
        """Wait for the nanny's end, as in a scale-down. False if it is out of reach."""
        try:
            comm = await connect(self._old.nanny, **self._scheduler.connection_args)
        except OSError:
            return False
        try:
            with suppress(OSError):
                await comm.read()
        finally:
            comm.abort()
        return True

    def _replacement(self) -> Any:
        old, running = self._old, self._scheduler.running
        return next((w for w in running if w.nanny == old.nanny and w is not old), None)

    def _wake(self) -> None:
        waiting = [task.key for task in self._own if task.state == "no-worker"]
        released = dict.fromkeys(waiting, "released")
        self._scheduler.transitions(released, "gpusetup-health")
