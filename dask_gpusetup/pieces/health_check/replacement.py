"""Have a nanny start a new worker on the same GPUs, but not too often."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from distributed import Worker

from dask_gpusetup.compat.on_nanny import set_variables
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.slot_lease import PREVIOUS_GPU

# When contexts died, by the host's monotonic clock. A nanny hands it to each worker.
_RESTARTS = "GPUSETUP_RESTARTS"
_WINDOW_SECONDS = 3600


class Limits(NamedTuple):
    """`HealthCheck`'s arguments, for one slot."""

    max_restarts: int
    leak_bytes: int | None
    replace_leaking: bool
    max_tasks: int | None


def recent_restarts() -> list[int]:
    """Return when this worker's predecessors lost their contexts, in the last hour."""
    times = map(int, filter(str.isdecimal, os.environ.get(_RESTARTS, "").split(",")))
    return [when for when in times if time.monotonic() - when < _WINDOW_SECONDS]


async def prepare_nanny(
    worker: Worker, devices: Sequence[Device], *, counts: bool
) -> bool:
    """Tell the nanny what the next worker must know. Return False if that fails."""
    times = recent_restarts() + [int(time.monotonic())] * counts
    uuids = ",".join(device.uuid for device in devices)
    variables = {PREVIOUS_GPU: uuids, _RESTARTS: ",".join(map(str, times))}
    try:
        nanny = worker.rpc(str(worker.nanny))
        await run_remotely(nanny.run, set_variables, variables)
    except Exception as error:
        logger.error("The nanny cannot be asked for a new worker: %s", error)
        return False
    return True
