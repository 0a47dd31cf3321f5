"""Access to ``Worker.data``, and to the tasks that will read from it."""

from __future__ import annotations

import inspect
from collections.abc import Container, Hashable, Mapping, MutableMapping
from concurrent import futures
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dask.system import CPU_COUNT
from dask.typing import Key
from distributed import threadpoolexecutor
from distributed.metrics import context_meter, time
from distributed.spill import SpillBuffer, SpilledSize
from distributed.worker_memory import WorkerMemoryManager
from distributed.worker_state_machine import RescheduleEvent

from dask_gpusetup.compat import private

if TYPE_CHECKING:
    from distributed import Worker

#: `next_use` looks at no more than this many of a key's dependents.
_MOST_DEPENDENTS = 256
_TO_COME = frozenset({"waiting", "ready", "constrained"})


def replace_store(worker: Worker, store: MutableMapping[Key, Any]) -> None:
    holders = worker.memory_manager, worker.state
    for holder in holders:
        private(holder, "data")
    for holder in holders:
        holder.data = store


def stock_store(options: Mapping[str, Any], directory: str) -> MutableMapping[Key, Any]:
    """Return the store that ``Worker(**options)`` makes in its local directory.

    Dask has no function for that, so a memory manager that never runs is asked.
    """
    worker: Any = SimpleNamespace(local_directory=directory, periodic_callbacks={})
    # Which of a worker's keywords the manager takes depends on Dask's release.
    names = inspect.signature(WorkerMemoryManager).parameters
    given = {name: options[name] for name in names if name in options}
    given["nthreads"] = options.get("nthreads") or CPU_COUNT
    return WorkerMemoryManager(worker, **given).data


class WorkerSchedule:
    """What a worker's state machine knows of the work to come.

    Any thread may ask while the event loop changes the state, so each set is copied
    in one step before it is looked at.
    """

    def __init__(self, worker: Worker) -> None:
        state = worker.state
        self._tasks = private(state, "tasks")
        self._executing = private(state, "executing")
        self._seceded = private(state, "long_running")
        self._queues = private(state, "ready"), private(state, "constrained")
        #: Tasks that are `executing` for Dask, but that this package still holds back.
        self.waiting: set[Key] = set()

    def running(self) -> frozenset[Any]:
        tasks = frozenset(self._executing) | frozenset(self._seceded)
        if not self.waiting:
            return tasks
        return frozenset(task for task in tasks if task.key not in self.waiting)

    def executing_keys(self) -> set[Key]:
        """The running tasks, but for those that have seceded to wait for others."""
        return {task.key for task in list(self._executing)} - self.waiting

    def seceded_keys(self) -> set[Key]:
        return {task.key for task in list(self._seceded)}

    def in_use(self, key: Key) -> bool:
        held = self._tasks.get(key)
        return any(held in task.dependencies for task in self.running())

    def next_use(self, key: Key) -> tuple[float, ...] | None:
        """The priority of the first task still to read ``key``, if there is one."""
        held = self._tasks.get(key)
        dependents = list(islice(held.dependents, _MOST_DEPENDENTS)) if held else ()
        to_come = (
            t for t in dependents if t.state in _TO_COME or t.key in self.waiting
        )
        return min(filter(None, (task.priority for task in to_come)), default=None)

    # Only the event loop may call the methods below.

    def name(self, key: Key) -> str:
        return str(self._tasks[key].prefix)

    def annotation(self, key: Key, name: str) -> Any:
        return (self._tasks[key].annotations or {}).get(name)

    def is_coroutine(self, key: Key) -> bool:
        return bool(self._tasks[key].run_spec.is_coro)

    def inputs(self, key: Key) -> list[Key]:
        return [held.key for held in self._tasks[key].dependencies]

    def is_cancelled(self, key: Key) -> bool:
        return self._tasks[key].state in ("cancelled", "resumed")

    def has_inputs(self, key: Key) -> bool:
        return all(held.state == "memory" for held in self._tasks[key].dependencies)

    def upcoming_inputs(self, tasks: int, inputs: int) -> list[Key]:
        """The inputs of the next tasks to start, in order, up to these numbers."""
        found = [self._tasks[key] for key in self.waiting]
        for queue in self._queues:
            # `peekn` would sort the whole heap.
            first = [queue.pop() for _ in range(min(tasks, len(queue)))]
            for task in first:
                queue.add(task)
            found += first
        found.sort(key=lambda task: task.priority)
        keys = (held.key for task in found[:tasks] for held in task.dependencies)
        return list(dict.fromkeys(islice(keys, inputs)))


def reschedule(key: Key) -> RescheduleEvent:
    """What `Worker.execute` returns for a task that is to be scheduled anew."""
    return RescheduleEvent(key=key, stimulus_id=f"gpusetup-reschedule-{time()}")


def thread_pools(worker: Worker, but: Container[str] = ()) -> set[Executor]:
    """The worker's thread pools, except those whose names are in ``but``."""
    kinds = futures.ThreadPoolExecutor, threadpoolexecutor.ThreadPoolExecutor
    pools = (pool for name, pool in worker.executors.items() if name not in but)
    return {pool for pool in pools if isinstance(pool, kinds)}


class SpillBufferParts:
    """The private layers of ``SpillBuffer``, which is Dask's own ``Worker.data``."""

    def __init__(self, store: SpillBuffer) -> None:
        #: A ``zict.LRU``, and the plain dict that it keeps its values in.
        self.memory = private(store, "fast")
        self.in_memory: dict[Key, Any] = private(self.memory, "d")
        self._disk = private(store, "_slow_uncached")
        #: What each value on disk would weigh in memory, and what its file does.
        self.sizes_on_disk: dict[Key, SpilledSize] = private(
            self._disk, "weight_by_key"
        )
        private(self._disk, "total_weight")
        for name in ("heavy", "order", "weights"):
            private(self.memory, name)
        self._totals = private(store, "cumulative_metrics")

    @property
    def files(self) -> Any:
        """The ``zict.File`` at the bottom."""
        return private(self._disk, "d")

    @files.setter
    def files(self, files: Any) -> None:
        self._disk.d = files

    def set_total(self, total: SpilledSize) -> None:
        self._disk.total_weight = total

    def counting(self) -> AbstractContextManager[None]:
        """Add a block's disk traffic to the store's figures, as its own methods do."""

        def add(label: Hashable, value: float, unit: str) -> None:
            self._totals[label, unit] += value

        return context_meter.add_callback(add)
