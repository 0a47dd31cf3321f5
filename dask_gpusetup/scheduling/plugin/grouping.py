"""Keep restricted data where it is for the steps that only group or rename it.

XGBoost, for one, pairs each partition with its labels in a dict, and then trains on
whichever workers hold the dicts.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from distributed.scheduler import Scheduler, TaskState

from dask_gpusetup.compat import private_imports
from dask_gpusetup.scheduling.plugin.demand import ResourceRequest, at_once
from dask_gpusetup.scheduling.plugin.function_resources import resources_in

with private_imports():
    from dask._task_spec import Alias, NestedContainer, Task


class Grouping:
    """Gives a task that only builds a container or an alias its inputs' resources.

    The task itself needs none. So the restriction is lifted once no worker has those
    resources, or else the task would wait for such a worker, or start one.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._borrowers: dict[ResourceRequest, WeakSet[TaskState]] = {}

    def restrict(self, keys: Iterable[Any]) -> None:
        """Call this for a new graph, once its restricted functions have been found."""
        tasks = [self._scheduler.tasks[key] for key in keys]
        available: dict[ResourceRequest, bool] = {}
        for task in tasks:  # The list grows, so that groups of groups follow.
            if not (
                _only_groups(task.run_spec)
                and task.state == "released"
                and not task.resource_restrictions
                and not (task.worker_restrictions or task.host_restrictions)
                and (request := _request_of_inputs(task))
            ):
                continue
            if request not in available:
                available[request] = self._is_available(request)
            if available[request] or _awaits_restricted_input(task):
                task.resource_restrictions = dict(request)
                self._borrowers.setdefault(request, WeakSet()).add(task)
                tasks.extend(task.dependents)

    def release(self) -> None:
        """Take back the resources that no worker has any more."""
        ready: dict[Any, Any] = {}
        for request, tasks in list(self._borrowers.items()):
            if not tasks:
                del self._borrowers[request]
            elif not self._is_available(request):
                # Inputs first, since a step may be waiting for another such step.
                for task in sorted(tasks, key=lambda task: task.priority or ()):
                    if not _awaits_restricted_input(task):
                        task.resource_restrictions = None
                        tasks.discard(task)
                        if task.state == "no-worker":
                            ready[task.key] = "released"
        self._scheduler.transitions(ready, "gpusetup-grouping")

    def _is_available(self, request: ResourceRequest) -> bool:
        workers = self._scheduler.workers.values()
        return any(at_once(request, worker.resources, 1) for worker in workers)


def _only_groups(node: object) -> bool:
    """Return whether a task builds containers or an alias, and calls nothing."""
    if isinstance(node, NestedContainer):
        return all(_only_groups(arg) for arg in node.args if isinstance(arg, Task))
    if isinstance(node, Task) and (node.func is tuple or node.func is set):
        # This is how `dask.delayed` writes a tuple or a set.
        return all(
            isinstance(a, NestedContainer) and _only_groups(a) for a in node.args
        )
    return isinstance(node, Alias)


def _request_of_inputs(task: TaskState) -> ResourceRequest:
    """Return the widest request among the inputs that `restrict` has placed."""
    requests = [
        other.resource_restrictions
        for other in task.dependencies
        if other.resource_restrictions
        and (_only_groups(other.run_spec) or resources_in(other.run_spec))
    ]
    widest = max(requests, key=lambda r: (len(r), sum(r.values())), default={})
    # Inputs from different kinds of worker cannot all stay where they are.
    is_one_kind = all(request.keys() <= widest.keys() for request in requests)
    return tuple(widest.items()) if is_one_kind else ()


def _awaits_restricted_input(task: TaskState) -> bool:
    return any(o.resource_restrictions and not o.who_has for o in task.dependencies)
