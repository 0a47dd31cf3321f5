"""Have a nanny start a new worker, but not too often."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from distributed import Worker

from dask_gpusetup.compat.on_nanny import set_variables
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import logger

# When contexts died, by the host's monotonic clock. A nanny hands it to each worker.
_RESTARTS = "GPUSETUP_RESTARTS"
_WINDOW_SECONDS = 3600


class Limits(NamedTuple):
    """`HealthCheck`'s arguments."""

    max_restarts: int
    leak_threshold: float | None
    replace_leaking: bool
    max_tasks: int | None


def recent_restarts() -> list[int]:
    """Return when this worker's predecessors lost their contexts, in the last hour."""
    times = map(int, filter(str.isdecimal, os.environ.get(_RESTARTS, "").split(",")))
    return [when for when in times if time.monotonic() - when < _WINDOW_SECONDS]


async def prepare_nanny(worker: Worker, *, counts: bool) -> bool:
    """Pass the times of recent restarts to the nanny. Return False if that fails.

    ``counts`` says whether this restart counts towards ``max_restarts``.
    """
    times = recent_restarts() + [int(time.monotonic())] * counts
    variables = {_RESTARTS: ",".join(map(str, times))}
    try:
        nanny = worker.rpc(str(worker.nanny))
        await run_remotely(nanny.run, set_variables, variables)
    except (OSError, ValueError) as error:  # The second is for a blocked handler.
        logger.error("The nanny cannot be asked for a new worker: %s", error)
        return False
    return True
