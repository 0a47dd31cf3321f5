"""Find and place scattered device data, for which plugins see no transition."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from distributed.protocol import Serialized
from distributed.scheduler import Scheduler, TaskState

from dask_gpusetup.compat.on_scheduler import ON_DEVICE
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.transfer.signs import libraries_in


def scattered_inputs(scheduler: Scheduler, keys: Iterable[Any]) -> Iterator[TaskState]:
    """Yield the inputs of these tasks that were scattered, and hold device data."""
    for key in keys if scheduler.task_metadata else ():
        for task in scheduler.tasks[key].dependencies:
            marks = scheduler.task_metadata.get(task.key)
            if type(marks) is dict and ON_DEVICE in marks and task.who_has:
                yield task


def scattering_to_gpus(scheduler: Scheduler) -> AbstractContextManager[None]:
    """Within a block, device data that may go to any worker goes to one with a GPU."""

    async def scatter(stock: Any, **message: Any) -> Any:
        is_free = message.get("workers") is None and not message.get("broadcast")
        values = (v for v in message["data"].values() if type(v) is Serialized)
        if is_free and any(libraries_in(v.header, v.frames) for v in values):
            with_gpu = [w.address for w in scheduler.running if "GPU" in w.resources]
            message["workers"] = with_gpu or None
        return await stock(**message)

    return patched(scheduler.handlers, "scatter", scatter, expects="data workers")
