"""Have a nanny hold locks from the end of one worker to the start of the next.

A worker sends this module as source text. It is for Linux only.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dask_gpusetup.compat.on_nanny import set_variables
from dask_gpusetup.hardware.lock_file import LockFile

_POLL_SECONDS = 0.05
_holding: set[asyncio.Future[None]] = set()


def lock_until_restarted(
    paths: list[str], deadline: int, variables: dict[str, str], dask_worker: Any
) -> None:
    """Keep waiting workers off the GPUs whose queue files are ``paths``.

    The locked byte's offset is ``deadline``, a `monotonic_ns` at which the locks end at
    the latest. ``variables`` tell the next worker that the GPUs are kept for it.
    """
    nanny, old = dask_worker, dask_worker.pid
    set_variables(variables, nanny)

    def is_restarting() -> bool:
        if nanny.status.name != "running" or time.monotonic_ns() > deadline:
            return False
        return nanny.pid in (old, None) or nanny.process.status.name != "running"

    async def hold(files: ExitStack) -> None:
        with files:
            while is_restarting():
                await asyncio.sleep(_POLL_SECONDS)

    with ExitStack() as files:
        for path in map(Path, paths):
            file = files.enter_context(closing(LockFile(path.parent, path.name)))
            file.try_lock(range(deadline, deadline + 1))
        task = asyncio.ensure_future(hold(files.pop_all()))
    _holding.add(task)
    task.add_done_callback(_holding.discard)
