"""Keep device data in a graph from closing a worker that cannot unpickle it.

If the scheduler cannot unpickle the graph either, the client is told the real cause.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any, NoReturn
from weakref import WeakSet

import distributed.scheduler
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import Scheduler, TaskState

from dask_gpusetup.compat import private
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.scheduling.plugin.device_tasks import (
    loaded_signs,
    names_gpu_library,
    sealed,
    why_unreadable,
)
from dask_gpusetup.transfer.signs import libraries_in_pickle

#: The restriction that is given to a *follower*, a task with device data: it needs a
#: GPU worker, but uses up no GPU. Compare with `is`, since a user may ask for the same.
ON_GPU: dict[str, float] = {"GPU": 0}
#: Whether the graph that this asyncio task is taking in may need a GPU library.
_needs_library = ContextVar("needs_library", default=False)
#: Whether it also holds such a library's data, and not only its functions.
_has_data = ContextVar("has_data", default=False)


def check_names(scheduler: Scheduler) -> None:
    private(scheduler, "_task_to_msg")
    private(distributed.scheduler, "deserialize")


class DeviceGraphs:
    """Has workers unpickle a task only as it runs, if its graph names a GPU library.

    Any other graph costs one search of its pickle, and none unless the scheduler's
    process has imported such a library.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: The tasks of such graphs. Of those that came earlier, any may be one.
        self.tasks = WeakSet(scheduler.tasks.values() if loaded_signs() else ())
        #: Those of graphs with device data. A GPU worker can unpickle any other.
        self._with_data = self.tasks.copy()
        #: The tasks that have been given `ON_GPU`.
        self.followers: WeakSet[TaskState] = WeakSet()
        self._sending: ExitStack | None = None
        self._undo = ExitStack()
        self._undo.enter_context(patched(distributed.scheduler, "deserialize", _read))
        self.update()

    def add(self, keys: Iterable[Any]) -> bool:
        """Call this for a new graph. Return whether it may hold device data."""
        if needs_library := _needs_library.get():
            tasks = [self._scheduler.tasks[key] for key in keys]
            self.tasks.update(tasks)
            self._with_data.update(tasks if _has_data.get() else ())
            self.update()
        return needs_library

    def update(self) -> None:
        """Patch the sending of tasks for just as long as there are such tasks."""
        is_needed = bool(self.tasks or self.followers)
        if is_needed and self._sending is None:
            self._sending = ExitStack()
            patch = patched(self._scheduler, "_task_to_msg", self._send, expects="ts")
            self._sending.enter_context(patch)
        elif not is_needed and self._sending is not None:
            self._sending.close()
            self._sending = None

    def close(self) -> None:
        self.tasks.clear()
        self.followers.clear()
        self.update()
        self._undo.close()

    def _send(self, original: Any, ts: TaskState) -> Any:
        message = original(ts)
        if ts.resource_restrictions is ON_GPU:
            # A worker starts tasks with resources in order, so this one would wait
            # behind any that waits for a whole GPU.
            message["resource_restrictions"] = None
        if ts in self.tasks and ts.run_spec is not None and ts.processing_on:
            has_gpu = "GPU" in ts.processing_on.resources
            if has_gpu and ts not in self._with_data:
                return message
            # What cannot be pickled is left to Dask: raising would break a transition.
            with suppress(Exception):
                message["run_spec"] = ToPickle(sealed(ts.run_spec, has_gpu))
        return message


def _read(original: Any, header: Any, frames: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        graph = original(header, frames, *args, **kwargs)
    except Exception as error:
        if reason := why_unreadable(error):
            return _UnreadableGraph(reason)
        raise
    _needs_library.set(needs_library := names_gpu_library(frames[0]))
    _has_data.set(needs_library and bool(libraries_in_pickle(bytes(frames[0]))))
    return graph


class _UnreadableGraph:
    """Raises at its first use, which Dask reports to the client as it is.

    Dask would put any error of the unpickling itself down to "different environments".
    """

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(self._reason)
