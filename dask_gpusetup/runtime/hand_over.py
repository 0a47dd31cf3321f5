"""Move a worker's results to other workers.

A worker sends this module to its nanny as source text.
"""

from __future__ import annotations

import asyncio

from distributed import Worker

STIMULUS = "gpusetup-health"
#: A key in the startup information of a `Caretaker`: the address of its nanny.
CARETAKER_OF = "gpusetup-caretaker-of"
#: How a caretaker's name begins, as a worker and as a plugin of its nanny.
CARETAKER_PREFIX = "gpusetup-caretaker-"
_SLOWEST_BYTES_A_SECOND = 20e6


async def peers(worker: Worker) -> set[str]:
    """Return the addresses of the other workers that take tasks."""
    return set(await worker.scheduler.ncores_running()) - {worker.contact_address}


async def move_to_peers(worker: Worker, nbytes: int, seconds: float = 60) -> bool:
    """Give each of the worker's results a copy on a peer. Return False without one.

    Dask would wait for ever for a result that no peer can take. So this raises
    `TimeoutError` after ``seconds``, and the time for ``nbytes`` on a slow network.
    """
    scheduler, address = worker.scheduler, worker.contact_address
    async with asyncio.timeout(seconds + nbytes / _SLOWEST_BYTES_A_SECOND):
        while await peers(worker) and await scheduler.retire_workers(
            workers=[address], close_workers=False, remove=False, stimulus_id=STIMULUS
        ):
            # Dask is content with any second copy, even on a worker that leaves too.
            keys = (await scheduler.has_what(workers=[address]))[address]
            holders = (await scheduler.who_has(keys=keys)).values()
            if not any(map((await peers(worker)).isdisjoint, filter(None, holders))):
                return True
            await asyncio.sleep(0.05)
    return False
