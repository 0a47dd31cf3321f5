"""The device memory that allocators have handed out, and the store does not know of."""

from __future__ import annotations

from collections.abc import Mapping

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.spill import registry
from dask_gpusetup.spill.device_store import DeviceStore


class Unstored:
    """Its methods may wait for an allocator's lock, so the event loop calls none."""

    def __init__(
        self, memories: Mapping[int, DeviceMemory], store: DeviceStore
    ) -> None:
        self._memories = memories
        self._store = store

    def nbytes(self) -> int:
        if not registry.is_in_use():
            return 0
        used = sum(
            usage.used or 0
            for ordinal in driver.own_ordinals()
            for usage in registry.usages(self._memories[ordinal].pool, ordinal=ordinal)
        )
        return max(0, used - self._store.tier.ledger.device_bytes)
