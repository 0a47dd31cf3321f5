"""Which workers a task may go to: marks in its functions, and reserved workers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from dask_gpusetup.compat import private, private_imports

with private_imports():
    from dask._task_spec import Alias, DataNode, GraphNode, Task
    from distributed.shuffle._core import P2PBarrierTask, barrier_key

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, TaskState, WorkerState

#: The attribute of a function that holds the resources of any task that calls it.
MARK = "gpusetup_resources"
# A longer list is data, and searching it would hold the scheduler up.
_LONGEST_SEARCHED = 32


def marks_in(node: object) -> dict[str, float] | None:
    """The resources that the functions in a task ask for, however it was fused."""
    found: dict[str, float] | None = None
    stack: list[Any] = [node]
    seen = set()
    while stack:
        item = stack.pop()
        kind = type(item)
        if kind is FunctionType:
            if (mark := item.__dict__.get(MARK)) is not None:
                found = at_least(found or {}, mark)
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


def at_least(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return first | {k: max(amount, first.get(k, 0)) for k, amount in second.items()}


class Placement:
    """Dask's own choice of worker is changed only once somebody asks for that."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._resources: frozenset[str] = frozenset()
        self._reserved: set[WorkerState] = set()
        self._steers_shuffles = self._steers_tasks = False

    def apply_marks(self, keys: Iterable[Any]) -> None:
        """Turn the marks in a graph that has just arrived into restrictions."""
        tasks = self._scheduler.tasks
        marked = []
        for key in keys:
            task = tasks[key]
            if task.state == "released" and (mark := marks_in(task.run_spec)):
                task.resource_restrictions = at_least(
                    task.resource_restrictions or {}, mark
                )
                marked.append(task)
        if marked:
            self._steer_shuffles()
        while marked:
            task = marked.pop()
            for other in _companions(task):
                if other.state == "released" and not other.resource_restrictions:
                    other.resource_restrictions = task.resource_restrictions
                    marked.append(other)

    def reserve(self, resources: frozenset[str]) -> None:
        scheduler, stimulus = self._scheduler, "gpusetup-reserve"
        self._resources = resources
        self._steer_tasks()
        self._steer_shuffles()
        freed = list(self._reserved)
        for worker in scheduler.workers.values():
            scheduler.check_idle_saturated(worker)
        for worker in freed:
            if worker in scheduler.running and worker not in self._reserved:
                woken = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
                scheduler.transitions(woken, stimulus)
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)

    def forget(self, address: str) -> None:
        self._reserved -= {w for w in self._reserved if w.address == address}

    def _steer_tasks(self) -> None:
        # A resource on every other task would do, but Dask queues no restricted task,
        # and would then load a large graph's inputs all at once.
        if self._steers_tasks:
            return
        self._steers_tasks = True
        scheduler = self._scheduler
        stock_valid = private(scheduler, "valid_workers")
        stock_check = private(scheduler, "check_idle_saturated")
        stock_decide = private(scheduler, "decide_worker_rootish_queuing_disabled")
        stock_choose = private(scheduler, "decide_worker_non_rootish")

        def valid_workers(task: TaskState) -> Any:
            valid = stock_valid(task)
            if self._reserved and (
                valid is None or (task.loose_restrictions and not valid)
            ):
                return scheduler.running - self._reserved
            return valid

        def check_idle_saturated(worker: WorkerState, occ: float = -1.0) -> None:
            stock_check(worker, occ)
            if self._resources.isdisjoint(worker.resources):
                self._reserved.discard(worker)
            else:
                self._reserved.add(worker)
                scheduler.idle_task_count.discard(worker)

        def decide_worker_rootish_queuing_disabled(task: TaskState) -> Any:
            if self._reserved:
                return scheduler.decide_worker_non_rootish(task)
            return stock_decide(task)

        def decide_worker_non_rootish(task: TaskState) -> Any:
            # With no valid worker, Dask gives a loosely restricted task to any.
            if self._reserved and task.loose_restrictions and not valid_workers(task):
                return None
            return stock_choose(task)

        for method in (
            decide_worker_non_rootish,
            valid_workers,
            check_idle_saturated,
            decide_worker_rootish_queuing_disabled,
        ):
            setattr(scheduler, method.__name__, method)

    def _steer_shuffles(self) -> None:
        # A P2P shuffle pins its outputs to any workers, even ones that cannot run them.
        scheduler = self._scheduler
        shuffles: Any = scheduler.plugins.get("shuffle")
        if self._steers_shuffles or shuffles is None:
            return
        self._steers_shuffles = True
        stock_calculate = private(shuffles, "_calculate_worker_for")

        def calculate_worker_for(spec: Any) -> Any:
            barrier = scheduler.tasks[barrier_key(spec.id)]
            before = barrier.worker_restrictions
            if valid := scheduler.valid_workers(barrier):
                barrier.worker_restrictions = {worker.address for worker in valid}
            try:
                return stock_calculate(spec)
            finally:
                barrier.worker_restrictions = before

        shuffles._calculate_worker_for = calculate_worker_for


def _companions(task: TaskState) -> Iterable[TaskState]:
    """Dask's own tasks that belong with this one: its other names, and its shuffle."""
    yield from (t for t in task.dependents if isinstance(t.run_spec, Alias))
    in_shuffle = isinstance(task.run_spec, P2PBarrierTask)
    for other in task.dependencies:
        if in_shuffle or isinstance(other.run_spec, P2PBarrierTask):
            yield other
