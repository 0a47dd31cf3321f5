"""Run a task that has device data on a GPU worker, where the cluster has both kinds.

A worker without a GPU gets device data in its host form. Left to Dask, a step would
therefore see CuPy's arrays in some blocks and NumPy's in others.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import Scheduler, TaskState

from dask_gpusetup.compat import private_imports
from dask_gpusetup.compat.on_scheduler import ON_DEVICE
from dask_gpusetup.scheduling.plugin import NAME
from dask_gpusetup.scheduling.plugin.demand import Demand, takes_any_task
from dask_gpusetup.scheduling.plugin.device_graphs import ON_GPU, DeviceGraphs
from dask_gpusetup.scheduling.plugin.device_tasks import holds_device_data
from dask_gpusetup.scheduling.plugin.messages import KEEPER
from dask_gpusetup.scheduling.plugin.replicas import Replicas
from dask_gpusetup.scheduling.plugin.scattered import (
    scattered_inputs,
    scattering_to_gpus,
)

with private_imports():
    from dask._task_spec import Alias
    from distributed.shuffle._core import P2PBarrierTask

#: The names of results that are device data even if their worker does not say so.
_DEVICE_TYPES = ("cupy.ndarray", "cudf.core.")
_STIMULUS = "gpusetup-following"


class Following(SchedulerPlugin):
    """Restricts a task with device data to GPU workers, unless it has restrictions.

    It is among the scheduler's plugins only while the cluster is mixed, that is, has
    workers with a GPU and workers without one. It then keeps device data on the former.
    It restricts tasks only if a reservation leaves both kinds open to them.
    """

    name = f"{NAME}-following"

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._scheduler = demand.scheduler
        #: While the cluster is mixed: the results in memory that hold device data.
        self._results: set[TaskState] = set()
        self._graphs = DeviceGraphs(demand.scheduler)
        self._replicas: Replicas | None = None
        self._is_on = self._restricts = False
        self._while_on = ExitStack()

    def refresh(self) -> None:
        """Call this often, and whenever workers, groups or the reservation change."""
        is_mixed = self._has_both_kinds(frozenset())
        self._switch(is_mixed, is_mixed and self._has_both_kinds(self._demand.reserved))
        self._graphs.update()

    def add_graph(self, keys: Collection[Any]) -> None:
        """Call this for a new graph, once its tasks have all other restrictions."""
        may_hold_data = self._graphs.add(keys)
        self.refresh()  # a worker's tags change without notice
        if self._is_on:
            self._results.update(scattered_inputs(self._scheduler, keys))
        if self._restricts and (may_hold_data or self._results):
            self._restrict_all(map(self._scheduler.tasks.__getitem__, keys))

    def remove(self) -> None:
        self._switch(is_on=False, restricts=False)
        self._graphs.close()

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        # Dask calls this before it sends the task, or places those that wait for it.
        task = self._scheduler.tasks[key]
        if finish == "memory" and _is_device_data(task):
            self._results.add(task)
            for dependent in task.dependents:
                self._restrict(dependent)
        elif finish == "processing" and "GPU" in (task.resource_restrictions or ()):
            # A GPU task may make device data and feed it to a shuffle directly, so that
            # no result shows it.
            for barrier in _barriers_after(task):
                self._restrict(barrier)
        elif start == "memory":
            self._results.discard(task)

    def restart(self, scheduler: Scheduler) -> None:
        self._results.clear()

    def _has_both_kinds(self, reserved: frozenset[str]) -> bool:
        """Whether there are unreserved GPU and CPU workers, present or startable."""
        scheduler = self._scheduler
        with_gpu = scheduler.resources.get("GPU", {}).keys()
        names = (KEEPER, *reserved)
        closed = {w for name in names for w in scheduler.resources.get(name, ())}
        gpus = len(with_gpu) - len(closed & with_gpu)
        cpus = len(scheduler.workers) - len(closed) - gpus
        offered = {
            "GPU" in kind
            for supply in self._demand.supplies
            for kind in supply.kinds
            if not supply.offer.obstacle and takes_any_task(kind, reserved)
        }
        return bool((gpus or True in offered) and (cpus or False in offered))

    def _switch(self, is_on: bool, restricts: bool) -> None:
        if self._restricts and not restricts:
            self._lift_restrictions()
        if is_on and not self._is_on:
            self._start()
        elif self._is_on and not is_on:
            self._stop()
        if self._replicas:
            self._replicas.refresh()
        if restricts and not self._restricts:
            self._start_restricting()

    def _start(self) -> None:
        scheduler, self._is_on = self._scheduler, True
        scheduler.add_plugin(self)
        tasks = scheduler.tasks.values()
        self._results.update(t for t in tasks if t.who_has and _is_device_data(t))
        self._results.update(scattered_inputs(scheduler, scheduler.tasks))
        self._while_on.enter_context(scattering_to_gpus(scheduler))
        self._replicas = Replicas(scheduler, self._results)
        self._while_on.callback(self._replicas.close)

    def _stop(self) -> None:
        self._is_on, self._replicas = False, None
        self._while_on.close()
        self._scheduler.plugins.pop(self.name, None)
        self._results.clear()

    def _start_restricting(self) -> None:
        scheduler, self._restricts = self._scheduler, True
        if self._results or self._graphs.tasks:
            self._restrict_all(scheduler.tasks.values())
        # Dask gives a queued task to any worker, whatever it asks for.
        queued = (t for t in self._graphs.followers if t.state == "queued")
        again: dict[Any, Any] = {t.key: "released" for t in queued}
        scheduler.transitions(again, _STIMULUS)

    def _lift_restrictions(self) -> None:
        self._restricts = False
        ready: dict[Any, Any] = {}
        for task in self._graphs.followers:
            if task.resource_restrictions is ON_GPU:
                task.resource_restrictions = None
                if task.state == "no-worker":
                    ready[task.key] = "processing"
        self._graphs.followers.clear()
        self._scheduler.transitions(ready, _STIMULUS)

    def _restrict_all(self, tasks: Iterable[TaskState]) -> None:
        for task in filter(self._is_free, tasks):
            if not self._results.isdisjoint(task.dependencies) or (
                task in self._graphs.tasks and holds_device_data(task.run_spec)
            ):
                self._restrict(task)

    def _restrict(self, task: TaskState) -> None:
        if not self._restricts or not self._is_free(task):
            return
        # A P2P shuffle pins each output to a worker that may run its barrier. A
        # restriction on the output itself could rule that worker out.
        pending = list(filter(_is_barrier, task.dependencies)) or [task]
        for each in filter(self._is_free, pending):
            if _is_barrier(each):
                if each.state == "queued":  # to release it would end its shuffle
                    continue
                # An output may be fused with its transfer into the next shuffle.
                pending += (b for out in each.dependents for b in _barriers_after(out))
            each.resource_restrictions = ON_GPU
            self._graphs.followers.add(each)
        self._graphs.update()

    def _is_free(self, task: TaskState) -> bool:
        """Whether a task has no restriction, and can still be given one."""
        if task.resource_restrictions or task.run_spec is None:
            return False
        if task.worker_restrictions or task.host_restrictions:
            return False
        if (worker := task.processing_on) is None:
            return True
        # Dask gives a task's resources back to the worker on which it ends, so that
        # worker must have the resource GPU.
        stealing = self._scheduler.extensions.get("stealing")
        is_moving = stealing and task in stealing.in_flight
        return "GPU" in worker.resources and not is_moving


def _is_device_data(task: TaskState) -> bool:
    is_marked = task.metadata and ON_DEVICE in task.metadata
    return bool(is_marked or (task.type and task.type.startswith(_DEVICE_TYPES)))


def _is_barrier(task: TaskState) -> bool:
    return isinstance(task.run_spec, P2PBarrierTask)


def _barriers_after(task: TaskState) -> Iterator[TaskState]:
    """Yield the barriers of the shuffles into which a task transfers its input."""
    for other in task.dependents:
        if _is_barrier(other):
            yield other
        elif isinstance(other.run_spec, Alias):  # which fusion leaves in between
            yield from _barriers_after(other)
