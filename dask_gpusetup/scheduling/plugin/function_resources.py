"""Mark functions with resources, and restrict the tasks that call them."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import Any

from distributed.scheduler import Scheduler, TaskState

from dask_gpusetup.compat import private_imports

with private_imports():
    from dask._task_spec import Alias, DataNode, GraphNode, Task
    from distributed.shuffle._core import P2PBarrierTask

_ATTRIBUTE = "gpusetup_resources"
_LOGGER = "dask_gpusetup.restrict"
# A longer list is data, and searching it would hold the scheduler up.
_LONGEST_SEARCHED = 32


def add_resources(function: Any, resources: dict[str, float]) -> None:
    """Make every task that calls ``function`` ask for these resources."""
    # A wrapper inherits what the function inside it asks for.
    inherited = getattr(getattr(function, "__wrapped__", None), _ATTRIBUTE, {})
    vars(function)[_ATTRIBUTE] = _at_least(inherited, resources)
    # Unpickling a logger creates it, in any process, with or without this package.
    # So a scheduler learns from the graph itself that there is something to search for.
    vars(function)["gpusetup_logger"] = logging.getLogger(_LOGGER)


def any_function_is_restricted() -> bool:
    """Return whether this process has made or unpickled a restricted function."""
    return _LOGGER in logging.Logger.manager.loggerDict


def resources_in(node: object) -> dict[str, float]:
    """Return what the functions in a task ask for, however the task was fused."""
    found: dict[str, float] = {}
    stack: list[Any] = [node]
    seen = set()
    while stack:
        item = stack.pop()
        kind = type(item)
        if kind is FunctionType:
            if resources := item.__dict__.get(_ATTRIBUTE):
                found = _at_least(found, resources)
        elif kind is dict or kind is tuple or kind is list:
            values = item.values() if kind is dict else item
            if id(item) not in seen and (
                len(item) <= _LONGEST_SEARCHED
                or isinstance(next(iter(values)), GraphNode)
            ):
                seen.add(id(item))
                stack += values
        elif issubclass(kind, Task):
            stack += (item.func, *item.args, *item.kwargs.values())
        elif kind is DataNode:
            stack.append(item.value)
        elif kind is partial:
            stack += (item.func, *item.args, *item.keywords.values())
    return found


def _at_least(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return first | {k: max(amount, first.get(k, 0)) for k, amount in second.items()}


def restrict_tasks(scheduler: Scheduler, keys: Iterable[Any]) -> None:
    """Give new tasks the resources of their functions."""
    restricted = []
    for key in keys:
        task = scheduler.tasks[key]
        if task.state == "released" and (resources := resources_in(task.run_spec)):
            annotated = task.resource_restrictions or {}
            task.resource_restrictions = _at_least(annotated, resources)
            restricted.append(task)
    for task in restricted:  # The list grows, so that companions' companions follow.
        for other in _companions(task):
            if other.state == "released" and not other.resource_restrictions:
                other.resource_restrictions = task.resource_restrictions
                restricted.append(other)


def _companions(task: TaskState) -> Iterable[TaskState]:
    """Yield Dask's own tasks that belong with this one: its aliases and its shuffle."""
    yield from (t for t in task.dependents if isinstance(t.run_spec, Alias))
    in_shuffle = isinstance(task.run_spec, P2PBarrierTask)
    for other in task.dependencies:
        if in_shuffle or isinstance(other.run_spec, P2PBarrierTask):
            yield other
