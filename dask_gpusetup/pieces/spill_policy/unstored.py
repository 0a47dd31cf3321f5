"""The device memory that allocators have handed out, and the store does not know of."""

from __future__ import annotations

from collections.abc import Mapping

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.spill import registry
from dask_gpusetup.spill.device_store import DeviceStore


def unstored_bytes(memories: Mapping[int, DeviceMemory], store: DeviceStore) -> int:
    """This may wait for an allocator's lock, so keep it off the event loop."""
    if not registry.is_in_use():
        return 0
    used = sum(
        usage.used or 0
        for ordinal in driver.own_ordinals()
        for usage in registry.usages(memories[ordinal].pool, ordinal=ordinal)
    )
    return max(0, used - store.tier.ledger.device_bytes)
