"""How a task learns its worker's slot."""

from __future__ import annotations

from contextlib import suppress

from distributed import get_worker

from dask_gpusetup.errors import SetupError
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


def current_slot() -> Slot:
    """In a task, return its worker's slot: the GPUs, and the share of each.

    Returns
    -------
    Slot
        On a CPU worker, its ``devices`` is empty.

    Raises
    ------
    SetupError
        Outside a task, and on a worker that has no set-up.

    Examples
    --------
    >>> from distributed import Client
    >>> from dask_gpusetup import current_slot, local_cluster
    >>> with local_cluster(n_workers=1, dashboard_address=None) as cluster:
    ...     with Client(cluster) as client:
    ...         slot = client.submit(current_slot).result()
    >>> slot.memory == slot.device.total_memory
    True
    """
    worker = None
    # Not chained to Dask's error, which cannot be pickled for the client.
    with suppress(ValueError):
        worker = get_worker()
    if worker is None:
        raise SetupError(
            "current_slot() was called outside a task",
            "Call it in a task, as in client.submit(current_slot)",
        )
    runtime = WorkerRuntime.find(worker)
    if runtime is None or runtime.slot is None:
        raise SetupError(
            f"worker {worker.name} has no slot, since it has no GPU set-up",
            "Start it with --preload dask_gpusetup, or register GPUSetup()",
        )
    return runtime.slot
