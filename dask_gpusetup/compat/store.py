"""A worker's store: where it is held, what is inside it, and who will read it."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dask.system import CPU_COUNT
from dask.typing import Key
from distributed.metrics import context_meter
from distributed.spill import SpillBuffer
from distributed.worker_memory import WorkerMemoryManager

from dask_gpusetup.compat import private

if TYPE_CHECKING:
    from distributed import Worker

#: A key with more dependents than this is judged by a sample of them.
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
        self._tasks = private(worker.state, "tasks")
        self._executing = private(worker.state, "executing")
        self._seceded = private(worker.state, "long_running")

    def running(self) -> frozenset[Any]:
        return frozenset(self._executing) | frozenset(self._seceded)

    def executing_keys(self) -> set[Key]:
        """The running tasks, but for those that have seceded to wait for others."""
        return {task.key for task in list(self._executing)}

    def inputs(self, key: Key) -> list[Key]:
        return [held.key for held in self._tasks[key].dependencies]

    def in_use(self, key: Key) -> bool:
        held = self._tasks.get(key)
        return any(held in task.dependencies for task in self.running())

    def next_use(self, key: Key) -> tuple[float, ...] | None:
        held = self._tasks.get(key)
        dependents = list(islice(held.dependents, _MOST_DEPENDENTS)) if held else ()
        moments = (task.priority for task in dependents if task.state in _TO_COME)
        return min(filter(None, moments), default=None)


class SpillBufferParts:
    """The layers of Dask's own store."""

    def __init__(self, store: SpillBuffer) -> None:
        #: A ``zict.LRU``, and the plain dict that it keeps its values in.
        self.memory = private(store, "fast")
        self.in_memory: dict[Key, Any] = private(self.memory, "d")
        self._disk = private(store, "_slow_uncached")
        self._weights = private(self._disk, "weight_by_key")
        self._totals = private(store, "cumulative_metrics")

    @property
    def files(self) -> Any:
        """The ``zict.File`` at the bottom."""
        return private(self._disk, "d")

    @files.setter
    def files(self, files: Any) -> None:
        self._disk.d = files

    def weight_from_disk(self, key: Key) -> int:
        """What a value on disk would weigh in memory."""
        return int(self._weights[key].memory)

    def counting(self) -> AbstractContextManager[None]:
        """Add a block's disk traffic to the store's figures, as its own methods do."""

        def add(label: Hashable, value: float, unit: str) -> None:
            self._totals[label, unit] += value

        return context_meter.add_callback(add)
