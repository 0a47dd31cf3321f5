"""RMM's device buffers."""

from __future__ import annotations

import sys
from typing import Any

from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_type import DeviceType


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


def device_type_of(cls: type) -> DeviceType | None:
    return RMMBuffer() if cls is sys.modules["rmm"].DeviceBuffer else None
