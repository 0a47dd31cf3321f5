"""How a worker runs its plugins, and how one of them can stop its start."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from distributed.core import Status
from distributed.protocol.pickle import dumps

from dask_gpusetup.compat import private
from dask_gpusetup.compat.on_scheduler import move_plugin_to_end
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import logger

if TYPE_CHECKING:
    from distributed import Worker, WorkerPlugin


def _keep_alive(worker: Worker) -> Any:
    """The timer that a worker starts after its plugins, and before it takes tasks."""
    return private(worker.periodic_callbacks, "keep-alive")


def is_adding_plugin(worker: Worker) -> bool:
    """In ``teardown``: whether another plugin may be about to take this one's name."""
    # `_comms` has the request that the worker is serving on each connection.
    return "plugin-add" in private(worker, "_comms").values() or is_starting(worker)


def is_starting(worker: Worker) -> bool:
    """In ``setup``: whether the plugin is part of the worker's start."""
    return not has_joined(worker) or not _keep_alive(worker).is_running()


def has_joined(worker: Worker) -> bool:
    return worker.status not in (Status.init, Status.starting)


async def abandon_start(worker: Worker, error: BaseException, undo: ExitStack) -> None:
    """Fail the start of a worker that has just joined, and may have been sent tasks.

    Dask only logs a plugin's error at that point. Closing the worker would exit with
    status 0, and count against those tasks.
    """

    def fail(start: Callable[[], None]) -> None:
        raise error

    undo.enter_context(patched(_keep_alive(worker), "start", fail))
    # Or the closing worker would call its nanny, which answers only after its start.
    worker.nanny = None
    with suppress(OSError):
        await worker.scheduler.unregister(
            address=worker.contact_address,
            expected=True,
            stimulus_id=f"gpusetup-failed-{worker.id}",
        )


async def withdraw_plugin(
    worker: Worker, name: str, predecessor: WorkerPlugin | None
) -> None:
    """Unregister a plugin from the cluster, or put ``predecessor`` in its place."""
    # Another worker that refused the plugin may have withdrawn it already.
    with suppress(ValueError, OSError):
        if predecessor is None:
            await worker.scheduler.unregister_worker_plugin(name=name)
        else:
            await worker.scheduler.register_worker_plugin(
                plugin=dumps(predecessor), name=name, idempotent=False
            )


async def make_newest_plugin(worker: Worker, name: str) -> None:
    """Have workers that join later get this plugin last."""
    try:
        await run_remotely(worker.scheduler.run_function, move_plugin_to_end, name)
    except Exception as error:  # The plugin is applied, so this must not fail it.
        logger.warning(
            "Workers that join later will get the plugin %r in its old place in the "
            "order (%s). Register it under a new name.",
            name,
            error,
        )
