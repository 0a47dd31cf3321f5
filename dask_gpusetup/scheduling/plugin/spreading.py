"""Hand tasks that wait for a busy worker's resources to workers that have no work.

The first worker to join is given every restricted task. Dask's work stealing counts
only threads, so the later ones stay idle: for seconds, or for as long as that worker
has threads to spare.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_gpusetup.scheduling.plugin.demand import ResourceRequest, at_once, request_of

_TASKS_PER_WORKER = 16


def spread(scheduler: Scheduler) -> None:
    stealing: Any = scheduler.extensions.get("stealing")
    if stealing is None:  # The user has turned work stealing off.
        return
    free: dict[ResourceRequest, list[WorkerState]] = {}
    for worker in scheduler.idle.values():
        promised = stealing.in_flight_tasks.get(worker)
        if worker.resources and not worker.processing and not promised:
            free.setdefault(tuple(worker.resources.items()), []).append(worker)
    if not free:
        return
    for busy in scheduler.workers.values():
        for task, request in _blocked(busy):
            able = (
                w for w in free.values() if w and at_once(request, w[-1].resources, 1)
            )
            idle = next(able, None)
            if not idle or task in stealing.in_flight:
                continue
            # Move the task only once it has waited as long as its input would take.
            if scheduler.get_comm_cost(task, idle[-1]) <= max(busy.executing.values()):
                stealing.move_task_request(task, busy, idle.pop())


def _blocked(worker: WorkerState) -> Iterator[tuple[TaskState, ResourceRequest]]:
    """Yield some of a worker's tasks that do not fit beside those that it runs."""
    if not 0 < len(worker.executing) < len(worker.processing):
        return
    left = dict(worker.resources)
    for task in worker.executing:
        for name, amount in (task.resource_restrictions or {}).items():
            left[name] = left.get(name, 0) - amount
    waiting = (task for task in worker.processing if task not in worker.executing)
    for task in islice(waiting, _TASKS_PER_WORKER):
        if (request := request_of(task)) and not at_once(request, left, 1):
            yield task, request
