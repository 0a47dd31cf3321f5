"""Save what can be saved of a departing worker's results."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.departure import STIMULUS
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.search import sample_for_device_values

# A result that no peer can take would keep the worker for ever. It gives up after a
# time that allows for a slow network.
_LEAST_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 20e6


def on_device(worker: Worker) -> set[Key]:
    """Return the keys of the results that cannot be read without the GPU."""
    store: Any = worker.data
    if isinstance(store, DeviceStore):
        return set(filter(store.needs_context, store))
    # dask-cuda's store names its device tier. Dask's own has host bytes on disk.
    if hasattr(store, "device"):
        return set(store.device)
    in_memory = getattr(store, "fast", store)
    return {key for key in list(in_memory) if _has_device_data(in_memory[key])}


def _has_device_data(value: object) -> bool:
    try:
        return bool(sample_for_device_values(value, scan=2**16, budget=2**9))
    except Exception:
        return True  # It has asked the dead context about itself.


def withholding(worker: Worker, keys: set[Key]) -> AbstractContextManager[None]:
    """Within a block, tell whoever asks for ``keys`` that they are not here."""
    withheld = keys

    async def get_data(
        stock: Any, comm: Any, keys: Collection[Key], **rest: Any
    ) -> Any:
        return await stock(comm, keys=[k for k in keys if k not in withheld], **rest)

    return WorkerRuntime.of(worker).replies.adding(Stage.CONTEXT, get_data)


def give_up(worker: Worker, keys: set[Key]) -> None:
    """Have the scheduler compute ``keys`` again, unless another worker has them."""
    for key in keys:
        worker.batched_send(
            {"op": "release-worker-data", "key": key, "stimulus_id": STIMULUS}
        )


async def move_to_peers(worker: Worker) -> bool:
    """Copy the results that only this worker has. Return True if none is left."""
    patience = _LEAST_SECONDS + worker.state.nbytes / _SLOWEST_BYTES_A_SECOND
    with suppress(OSError):  # which a timeout is
        async with asyncio.timeout(patience):
            retired = await worker.scheduler.retire_workers(
                workers=[worker.contact_address],
                close_workers=False,
                remove=False,
                stimulus_id=STIMULUS,
            )
            return bool(retired)
    return False
