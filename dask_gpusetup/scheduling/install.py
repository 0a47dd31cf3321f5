"""Get the plugin onto a scheduler, which may not have this package."""

from __future__ import annotations

import asyncio
import pickle
import sys
from typing import TYPE_CHECKING, Any

import cloudpickle
from distributed.core import Status

from dask_gpusetup.compat import private
from dask_gpusetup.compat.resources import run_on_scheduler
from dask_gpusetup.errors import logger
from dask_gpusetup.scheduling.plugin import NAME

if TYPE_CHECKING:
    from distributed import Scheduler, Worker


def watch(scheduler: Scheduler) -> None:
    """Add the plugin to a scheduler in this process, unless it has it."""
    from dask_gpusetup.scheduling.plugin import resource_watch

    resource_watch.watch(scheduler)


def watch_from(worker: Worker) -> None:
    """Have a worker see to it, once it has joined. No worker fails for want of it."""

    async def once_joined() -> None:
        while worker.status is Status.init:
            await asyncio.sleep(0.1)
        try:
            if worker.status in (Status.running, Status.paused):
                await watch_through(worker.scheduler)
        except Exception as error:
            logger.info("The scheduler will not warn of missing resources: %s", error)

    if NAME not in worker.extensions:
        worker.extensions[NAME] = None
        private(worker, "_ongoing_background_tasks").call_soon(once_joined)


async def watch_through(connection: Any) -> None:
    """Add the plugin to the scheduler at the other end of an RPC connection."""

    # Both are nested, so that they travel by value.
    def by_import(name: str, module: str, dask_scheduler: Any) -> bool:
        import importlib

        if name not in dask_scheduler.plugins:
            try:
                importlib.import_module(module).watch(dask_scheduler)
            except ImportError:
                return False
        return True

    def by_value(pickled: bytes, dask_scheduler: Any) -> None:
        pickle.loads(pickled)(dask_scheduler)

    if not await run_on_scheduler(connection, by_import, NAME, __name__):
        await run_on_scheduler(connection, by_value, _with_its_code())


def _with_its_code() -> bytes:
    from dask_gpusetup.scheduling.plugin import resource_watch

    package = sys.modules[__name__.partition(".")[0]]
    cloudpickle.register_pickle_by_value(package)
    try:
        pickled: bytes = cloudpickle.dumps(resource_watch.watch)
    finally:
        cloudpickle.unregister_pickle_by_value(package)
    return pickled
