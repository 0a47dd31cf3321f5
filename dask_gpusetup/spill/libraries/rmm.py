"""RMM's device buffers, and a pool that other code has installed."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.usage import Usage


class RMMBuffer(DeviceType):
    """A buffer is its own frame."""

    module = "rmm"
    has_views = False

    def allocation(self, frame: Any) -> Span:
        return frame.ptr, frame.capacity()

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        return (type(value), None), [value]

    def join(self, description: Any, frames: list[Any]) -> Any:
        return frames[0]

    def allocate(self, nbytes: int) -> Any:
        return sys.modules["rmm"].DeviceBuffer(size=nbytes)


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


def usage(large: int) -> Usage | None:
    mr = sys.modules["rmm"].mr
    used = maximum = None
    # A pool tells neither what it has handed out nor its maximum. Adaptors may.
    for layer in layers(mr.get_per_device_resource(driver.current_ordinal())):
        if isinstance(layer, mr.LimitingResourceAdaptor):
            used, maximum = layer.get_allocated_bytes(), layer.get_allocation_limit()
        elif isinstance(layer, mr.PoolMemoryResource):
            return Usage(used, layer.pool_size(), maximum)
        elif isinstance(layer, mr.CudaAsyncMemoryResource):
            return Usage(used, driver.reserved_by(driver_pool(layer)), maximum)
    return None


def device_type_of(cls: type) -> DeviceType | None:
    return RMMBuffer() if cls is sys.modules["rmm"].DeviceBuffer else None
