"""Move a worker's results to other workers.

A worker sends this module to its nanny as source text.
"""

from __future__ import annotations

import asyncio

from distributed import Worker

STIMULUS = "gpusetup-health"
# Dask waits for ever for a result that no peer can take. This is for a slow network.
_LEAST_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 20e6


async def has_peers(worker: Worker) -> bool:
    """Return whether any other worker takes tasks."""
    running = await worker.scheduler.ncores_running()
    return bool(set(running) - {worker.contact_address})


async def move_to_peers(worker: Worker, nbytes: int | None = None) -> bool:
    """Copy the results that only this worker has. Return False if no peer takes them.

    Raises `TimeoutError` if that takes too long for ``nbytes``, by default all it has.
    """
    nbytes = worker.state.nbytes if nbytes is None else nbytes
    async with asyncio.timeout(_LEAST_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND):
        retired = await worker.scheduler.retire_workers(
            workers=[worker.contact_address],
            close_workers=False,
            remove=False,
            stimulus_id=STIMULUS,
        )
    return bool(retired)
