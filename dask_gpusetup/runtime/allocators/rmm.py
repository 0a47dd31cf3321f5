"""An RMM pool that other code, and not `RMMPool`, has installed."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.allocators.allocator import Allocator, Usage


class RMM(Allocator):
    module = "rmm"

    def usage(self, ordinal: int) -> Usage | None:
        mr = self.api.mr
        used = maximum = None
        # A pool tells neither what it has handed out nor its maximum. Adaptors may.
        for layer in layers(mr.get_per_device_resource(ordinal)):
            if isinstance(layer, mr.LimitingResourceAdaptor):
                used = layer.get_allocated_bytes()
                maximum = layer.get_allocation_limit()
            elif isinstance(layer, mr.PoolMemoryResource):
                return Usage(used, layer.pool_size(), maximum)
            elif isinstance(layer, mr.CudaAsyncMemoryResource):
                return Usage(used, driver.reserved_by(driver_pool(layer)), maximum)
        return None


def layers(top: Any) -> Iterator[Any]:
    """Yield a memory resource, and each that lies beneath it."""
    while top is not None:
        yield top
        top = getattr(top, "upstream_mr", None)


def driver_pool(resource: Any) -> Any:
    """Return the driver's pool behind an async resource, which RMM does not tell."""
    streams = importlib.import_module("rmm.pylibrmm.stream")
    # Work on the default stream would void a task's graph capture.
    flags = getattr(streams, "CudaStreamFlags", None)  # which older releases lack
    with driver.current_context():
        on = [streams.Stream(flags=flags.NON_BLOCKING)] if flags else []
        pointer = resource.allocate(1, *on)
        try:
            return driver.pool_of(pointer)
        finally:
            resource.deallocate(pointer, 1, *on)
