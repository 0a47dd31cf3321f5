"""Stop a server whose preload has failed. Dask would only log that, and go on.

This is also used when the rest of the package cannot be imported, so it needs as
little as it can.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import click
from distributed import Nanny, Worker, WorkerPlugin

from dask_gpusetup.compat import private
from dask_gpusetup.errors import SetupError
from dask_gpusetup.runtime.exit_status import fail_command


def add_starting_plugin(worker: Worker, plugin: WorkerPlugin) -> None:
    """Add a plugin whose failure, unlike a preload's, stops the worker's start."""
    worker._pending_plugins = (plugin, *private(worker, "_pending_plugins"))


def stop_server(server: Any, error: Exception) -> None:
    """From a preload, have a worker or a nanny fail to start, with ``error``."""
    if isinstance(server, Nanny):
        server.Worker = functools.partial(_fail, error)
    elif isinstance(server, Worker):
        try:
            add_starting_plugin(server, _FailedPreload(error))
        except SetupError:
            # Dask does not catch this, so it ends the process.
            raise SystemExit(f"{type(error).__name__}: {error}") from error
    else:
        raise error


def broken_preload(cause: Exception) -> Callable[[Any], None]:
    """Return what stands in for a ``dask_setup`` that could not be imported."""
    error = SetupError(
        f"dask_gpusetup cannot be imported ({type(cause).__name__}: {cause})",
        "Reinstall dask-gpusetup with its dependencies, or upgrade it to match Dask",
    )
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        if click.get_current_context(silent=True):  # Dask's command is being parsed.
            raise SystemExit(f"SetupError: {error}") from cause
    return functools.partial(stop_server, error=error)


def _fail(error: Exception, /, *args: Any, **options: Any) -> None:
    fail_command(error)
    raise error


class _FailedPreload(WorkerPlugin):
    name = "gpusetup-failed-preload"

    def __init__(self, error: Exception) -> None:
        self.error = error

    def setup(self, worker: Worker) -> None:
        _fail(self.error)
