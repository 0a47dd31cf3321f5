"""Which of a worker's results cannot be read without its GPU, whatever its store."""

from __future__ import annotations

from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.search import sample_for_device_values


def keys_on_device(worker: Worker) -> set[Key]:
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
        return True  # the search probably failed on a dead CUDA context
