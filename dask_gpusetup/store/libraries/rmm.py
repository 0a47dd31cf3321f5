"""RMM's device buffers."""

from __future__ import annotations

import sys
from typing import Any

from dask_gpusetup.hardware.copies import Copier
from dask_gpusetup.store.array_interface import Span
from dask_gpusetup.store.device_type import DeviceType, HeaderAndFrames, dask_message

rmm = sys.modules["rmm"]


class RMMBuffer(DeviceType):
    """A buffer is its own frame."""

    has_views = False

    def allocation(self, frame: Any) -> Span:
        return frame.ptr, frame.capacity()

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        return {**value.__cuda_array_interface__, "strides": (1,)}, [value]

    def join(self, description: Any, frames: list[Any]) -> Any:
        return frames[0]

    def for_sending(
        self, description: Any, frames: list[memoryview]
    ) -> HeaderAndFrames:
        return dask_message(rmm.DeviceBuffer, dict(description), frames)

    def allocate(self, nbytes: int, copier: Copier) -> Any:
        return rmm.DeviceBuffer(size=nbytes)


def device_type_of(cls: type) -> DeviceType | None:
    return RMMBuffer() if cls is rmm.DeviceBuffer else None
