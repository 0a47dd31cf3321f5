"""Give a running stock nanny another kind of worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from distributed import Nanny, Worker
from distributed.core import Status
from distributed.nanny import WorkerProcess

from dask_gpusetup.compat import private
from dask_gpusetup.compat.launch import with_own_error
from dask_gpusetup.errors import SetupError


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
    process = nanny.process
    assert process is not None
    # A nanny that is still starting does not replace a worker that has ended.
    nanny.status = Status.init
    try:
        await nanny.kill(reason="gpusetup-nanny-plugin")
        if error := await _start(nanny, process):
            await process.stopped.wait()
            await asyncio.sleep(0)  # for the nanny to see that end, in this state
            raise error
    finally:
        if nanny.status == Status.init:
            nanny.status = Status.running


async def _start(nanny: Nanny, process: WorkerProcess) -> BaseException | None:
    """Start the worker's process, and return its own error if it fails."""
    try:
        status = await with_own_error(nanny, process.start())
    except Exception as error:
        # Dask wraps it in a "Worker failed to start".
        return (error.__cause__ or error) if type(error) is RuntimeError else error
    if status != Status.running:
        return SetupError("the new worker ended as it started", "See its log")
    return None
