"""Give a running stock nanny another kind of worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Nanny, Worker
from distributed.core import Status

from dask_gpusetup.compat import private
from dask_gpusetup.compat.launch import with_own_error
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import SetupError

_A_DAY = 24 * 3600


def set_worker_class(nanny: Nanny, worker_class: Callable[..., Worker]) -> None:
    """Change what builds a nanny's worker, from its next start on."""
    nanny.Worker = worker_class
    if nanny.process is not None:
        # The nanny reads its own attribute only for the first start.
        private(nanny.process, "Worker")
        nanny.process.Worker = worker_class


async def restart_or_raise(nanny: Nanny) -> None:
    """Restart the worker. If the new one fails, raise its error and start no other.

    ``Nanny.restart`` would close the nanny then, and may drop the error.
    """

    async def on_exit(original: Any, exitcode: int) -> None:
        if nanny.status != Status.running:
            await original(exitcode)

    process, death_timeout = nanny.process, nanny.death_timeout
    assert process is not None
    with patched(nanny, "_on_worker_exit", on_exit):
        await nanny.kill(reason="gpusetup-nanny-plugin")
        # A nanny that has a death timeout stays open after a failed start.
        nanny.death_timeout = death_timeout or _A_DAY
        try:
            error = await _start(nanny)
        finally:
            nanny.death_timeout = death_timeout
        if error:
            await process.stopped.wait()
            raise error


async def _start(nanny: Nanny) -> BaseException | None:
    """Start the worker's process, and return its own error if it fails."""
    try:
        status = await with_own_error(nanny, nanny.instantiate())
    except Exception as error:
        # Dask wraps it in a "Worker failed to start".
        return (error.__cause__ or error) if type(error) is RuntimeError else error
    if status != Status.running:
        return SetupError("the new worker ended as it started", "See its log")
    return None
