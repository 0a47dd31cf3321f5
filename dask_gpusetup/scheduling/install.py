"""Install the plugin on a scheduler, which may not have this package."""

from __future__ import annotations

import importlib
from typing import Any

from distributed import Scheduler

from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.scheduling.plugin import CONFIG_KEY, plugin_state
from dask_gpusetup.settings.sources import plugin_is_forbidden
from dask_gpusetup.version import __version__

UPGRADE = "Upgrade dask-gpusetup, or install an earlier distributed"
_NO_PLUGIN = "The scheduler will not warn of missing resources, or apply restrict(). %s"


def _add_plugin() -> Any:
    # Imported late: it needs private modules of Dask, whose loss must fail no worker.
    name = "dask_gpusetup.scheduling.plugin.resource_plugin"
    return importlib.import_module(name).add_plugin


def install_here(scheduler: Scheduler) -> None:
    """Add the plugin to a scheduler in this process, unless it is turned off."""
    try:
        if not plugin_is_forbidden() and (cause := _add_plugin()("", scheduler)):
            raise SetupError(cause, UPGRADE)
    except SetupError as error:
        logger.warning(_NO_PLUGIN, error)


def follow_worker(runtime: WorkerRuntime) -> None:
    """Tell the scheduler whether this worker needs the plugin. A failure is logged."""
    worker = runtime.worker

    async def tell() -> None:
        try:
            await worker
            user = worker.contact_address or worker.address
            if plugin_is_forbidden():
                logger.info("The scheduler plugin is turned off by %s", CONFIG_KEY)
            elif runtime.needs_scheduler_plugin:
                feature = "A warning of missing resources"
                await require_plugin(worker.scheduler, feature, user)
            if not runtime.needs_scheduler_plugin:  # which may have changed meanwhile
                run = worker.scheduler.run_function
                await run_remotely(run, plugin_state, user, False)
        except Exception as error:  # The worker can do its work without.
            logger.info(_NO_PLUGIN, error)

    worker.loop.add_callback(tell)


async def require_plugin(connection: Any, feature: str, user: str = "") -> None:
    """Add the plugin through an RPC connection, or raise why ``feature`` lacks it.

    It stays while the worker at the address ``user`` needs it, or without one for good.
    """
    needs = f"{feature} needs the scheduler plugin"
    try:
        # Ask first, so that only one of many workers sends the plugin's code.
        state = await run_remotely(connection.run_function, plugin_state, user, True)
    except ValueError as error:
        if await connection.gpusetup_ping():
            return
        raise SetupError(
            f"{needs}, which the scheduler refuses: {error}",
            "Allow run_function there, or start it with --preload dask_gpusetup",
        ) from None
    if state == "installed":
        return
    if state not in ("absent", "off"):
        raise SetupError(
            f"{needs} of dask-gpusetup {__version__}, and the scheduler has that of "
            f"{state}, from a worker or a client of that version",
            "Install one version everywhere, and restart the scheduler",
        )
    if state == "off" or plugin_is_forbidden():
        where = "the scheduler's" if state == "off" else "this process's"
        raise SetupError(
            f"{needs}, but {CONFIG_KEY} turns it off in {where} config",
            "Set it to true",
        )
    if cause := await run_remotely(connection.run_function, _add_plugin(), user):
        raise SetupError(f"{needs}, but {cause}", UPGRADE)
