"""Install the plugin on a scheduler, which may not have this package."""

from __future__ import annotations

import asyncio
import importlib
from typing import Any

from distributed import Scheduler
from distributed.core import Status

from dask_gpusetup.compat.plugins import has_joined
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
        if not plugin_is_forbidden() and (cause := _add_plugin()(scheduler)):
            raise SetupError(cause, UPGRADE)
    except SetupError as error:
        logger.warning(_NO_PLUGIN, error)


def install_from_worker(runtime: WorkerRuntime) -> None:
    """Add the plugin once this worker has joined. A failure is only logged."""
    worker = runtime.worker

    async def install() -> None:
        while not has_joined(worker):
            await asyncio.sleep(0.1)
        try:
            if plugin_is_forbidden():
                logger.info("The scheduler plugin is turned off by %s", CONFIG_KEY)
            elif worker.status not in (Status.closing, Status.closed, Status.failed):
                await require_plugin(worker.scheduler, "A warning of missing resources")
        except Exception as error:
            logger.info(_NO_PLUGIN, error)

    worker.loop.add_callback(install)


async def require_plugin(connection: Any, feature: str) -> None:
    """Add the plugin through an RPC connection, or raise why ``feature`` lacks it."""
    needs = f"{feature} needs the scheduler plugin"
    try:
        # Ask first, so that only one of many workers sends the plugin's code.
        state = await run_remotely(connection.run_function, plugin_state)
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
    if cause := await run_remotely(connection.run_function, _add_plugin()):
        raise SetupError(f"{needs}, but {cause}", UPGRADE)
