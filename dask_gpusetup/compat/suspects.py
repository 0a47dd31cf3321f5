"""Mark, on the scheduler, the tasks that may have killed a worker's CUDA context.

A worker sends this module as source text, so it imports nothing of this package.
"""

from __future__ import annotations

from typing import Any

from distributed import SchedulerPlugin

#: The annotation that counts how many dead contexts a task may have caused.
SUSPECT = "gpusetup-suspect"


def mark_suspects(
    address: str, keys: list[Any], is_replaced: bool, dask_scheduler: Any
) -> None:
    """Count one dead context against each key. ``is_replaced`` if a restart follows."""
    tasks = list(filter(None, map(dask_scheduler.tasks.get, keys)))
    for task in tasks:
        # Tasks of one layer share their annotations, so these are copied.
        annotations = task.annotations or {}
        task.annotations = {**annotations, SUSPECT: annotations.get(SUSPECT, 0) + 1}
    if is_replaced and (old := dask_scheduler.workers.get(address)):
        pinned = [
            task
            for task in (*tasks, *old.processing)
            if address in (task.worker_restrictions or ())
        ]
        if pinned:
            dask_scheduler.add_plugin(_Successor(old.nanny, pinned), name=address)


class _Successor(SchedulerPlugin):
    """Lets tasks that are restricted to a worker run on its nanny's next one."""

    def __init__(self, nanny: str, tasks: list[Any]) -> None:
        self._nanny, self._tasks = nanny, tasks

    async def add_worker(self, scheduler: Any, worker: str) -> None:
        if scheduler.workers[worker].nanny == self._nanny:
            for task in self._tasks:
                if task.worker_restrictions:
                    task.worker_restrictions = {*task.worker_restrictions, worker}
            name = next(n for n, plugin in scheduler.plugins.items() if plugin is self)
            scheduler.remove_plugin(name)
