"""cuDF's own spilling, without importing cuDF."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, suppress

from dask_gpusetup.errors import SetupError
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.import_hook import on_import

_MANAGER = "cudf.core.buffer.spill_manager"


def spilling(level: int, memory: DeviceMemory) -> AbstractContextManager[None]:
    """Turn cuDF's spilling on, now or when cuDF is imported.

    It cannot be turned off again: the buffers that it manages would be stranded.
    """

    def start() -> None:
        cudf, module = sys.modules["cudf"], sys.modules[_MANAGER]
        cudf.set_option("spill", True)
        cudf.set_option("spill_stats", level)
        # cuDF refuses to add its callback to a stack that has one, as the pool's has.
        cudf.set_option("spill_on_demand", False)
        manager = module.get_global_manager()
        if manager is None:
            raise SetupError(
                "cuDF has already made buffers on this worker, with its spilling off",
                "Restart the workers, or set the piece up as they start",
            )
        manager.statistics.level = level
        if memory.pool is None:
            with suppress(ValueError):  # it is on already
                module.set_spill_on_demand_globally()

    return on_import("cudf", start)


def spill(nbytes: int) -> bool:
    """Have cuDF free ``nbytes``; say whether it freed any."""
    module = sys.modules.get(_MANAGER)
    manager = module.get_global_manager() if module else None
    return manager is not None and bool(manager.spill_device_memory(nbytes))
