"""Numba's own memory manager, whose only cache is a queue of frees."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.allocators.allocator import Allocator, Usage


class Numba(Allocator):
    module = "numba.cuda"

    def usage(self, ordinal: int) -> Usage | None:
        if (manager := _manager()) is None:
            return None
        used = sum(memory.size for memory in list(manager.allocations.values()))
        # Numba puts off freeing until several arrays have died, or an allocation fails.
        reserved = used + manager.deallocations._size
        return Usage(used, reserved, is_cache=True) if reserved else None

    def release(self) -> None:
        if (manager := _manager()) is not None:
            manager.deallocations.clear()

    def route(self, undo: ExitStack) -> None:
        from numba import cuda
        from numba.cuda.cudadrv import driver as cudadrv
        from rmm.allocators.numba import RMMNumbaManager

        # A context keeps the manager that it was made with, and UCX makes one early.
        contexts = [
            context
            for device in cudadrv.driver.devices.values()
            if (context := device.primary_context)
            and not isinstance(context.memory_manager, RMMNumbaManager)
        ]
        for context in contexts:
            manager = context.memory_manager
            if not isinstance(manager, cudadrv.NumbaCUDAMemoryManager):
                name = type(manager).__name__
                raise RuntimeError(f"Numba already allocates with {name}")
            if manager.allocations:
                raise RuntimeError("Numba holds memory from its own allocator")
        for context in contexts:
            with driver.current_context():
                context.memory_manager.deallocations.clear()  # Numba frees lazily.
            context.memory_manager = RMMNumbaManager(context=context)
        undo.callback(setattr, cudadrv, "_memory_manager", cudadrv._memory_manager)
        cuda.set_memory_manager(RMMNumbaManager)


def _manager() -> Any:
    """Return Numba's own memory manager, if it has one for the current GPU."""
    cudadrv = sys.modules.get("numba.cuda.cudadrv.driver")
    device = cudadrv and cudadrv.driver.devices.get(driver.current_ordinal())
    context = device and device.primary_context
    manager = context and context.memory_manager
    is_own = cudadrv and isinstance(manager, cudadrv.NumbaCUDAMemoryManager)
    return manager if is_own else None
