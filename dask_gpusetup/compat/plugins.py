"""How a worker runs its plugins, and how one of them can stop its start."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from distributed.core import Status
from distributed.protocol.pickle import dumps

from dask_gpusetup.compat import private
from dask_gpusetup.compat.resources import run_on_scheduler

if TYPE_CHECKING:
    from distributed import Worker, WorkerPlugin


def _called_from(module: str, method: Callable[..., Any]) -> bool:
    wanted = module, method.__name__
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == wanted:
            return True
        frame = frame.f_back
    return False


def is_replacing_plugin(worker: Worker) -> bool:
    """In ``teardown``: whether another plugin is about to take this one's name."""
    return _called_from("distributed.worker", private(worker, "plugin_add"))


def is_starting(worker: Worker) -> bool:
    """In ``setup``: whether the plugin is part of the worker's start.

    One that a client registers in the meantime arrives as a message, and is not.
    """
    starting: bool = private(worker, "_startup_lock").locked()
    return starting and not _called_from(
        "distributed.core", private(worker, "_handle_comm")
    )


def has_joined(worker: Worker) -> bool:
    return worker.status is not Status.init


def add_starting_plugin(worker: Worker, plugin: WorkerPlugin) -> None:
    """Add a plugin whose failure, unlike a preload's, stops the worker's start."""
    worker._pending_plugins = (plugin, *private(worker, "_pending_plugins"))


async def abandon_start(worker: Worker, error: BaseException) -> None:
    """Fail the start of a worker that has just joined, and may have been sent tasks.

    Dask only logs a plugin's error at that point. Closing the worker would exit with
    status 0, and count against those tasks.
    """

    def fail() -> None:
        raise error

    async def ignore_scheduler(comm: Any) -> None:
        comm.abort()

    for name, stand_in in [
        ("handle_scheduler", ignore_scheduler),
        ("start_periodic_callbacks", fail),
    ]:
        private(worker, name)
        setattr(worker, name, stand_in)
    # A nanny that is still starting would not answer the worker's goodbye.
    worker.nanny = None
    with suppress(OSError):
        await worker.scheduler.unregister(
            address=worker.contact_address,
            expected=True,
            close=False,
            stimulus_id=f"gpusetup-failed-{worker.id}",
        )


async def withdraw_plugin(
    worker: Worker, name: str, predecessor: WorkerPlugin | None
) -> None:
    """Take a registration back from the scheduler, and so from every worker."""
    # Another worker that refused it may have been first.
    with suppress(ValueError, OSError):
        if predecessor is None:
            await worker.scheduler.unregister_worker_plugin(name=name)
        else:
            await worker.scheduler.register_worker_plugin(
                plugin=dumps(predecessor), name=name, idempotent=False
            )


async def make_newest_plugin(worker: Worker, name: str) -> None:
    """Have workers that join later get this plugin last.

    A name that is registered again keeps its old place on the scheduler.
    """

    # Nested, so that it travels by value to a scheduler without this package.
    def move_to_end(name: str, dask_scheduler: Any) -> None:
        plugins = dask_scheduler.worker_plugins
        if name in plugins:
            plugins[name] = plugins.pop(name)

    await run_on_scheduler(worker.scheduler, move_to_end, name)
