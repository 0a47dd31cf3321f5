"""Numba's device arrays."""

from __future__ import annotations

import sys
from typing import Any

from dask_gpusetup.spill.array_interface import Span, is_device_frame
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.spill.strided_array import Layout, StridedArray


class NumbaArray(StridedArray):
    module = "numba.cuda"

    def __init__(self, cls: type) -> None:
        self._array = cls

    def allocation(self, frame: Any) -> Span:
        memory = frame.gpu_data
        owner = memory.owner
        if hasattr(owner, "device_pointer"):
            memory = owner
        elif is_device_frame(owner):  # made by as_cuda_array
            return frame_type(owner).allocation(owner)
        return int(memory.device_pointer), memory.size

    def bytes_of(self, array: Any, start: int, nbytes: int) -> Any:
        memory = array.gpu_data.view(start, start + nbytes) if start else array.gpu_data
        return self._array((nbytes,), (1,), "u1", gpu_data=memory)

    def extra_of(self, array: Any) -> Any:
        return array.stream

    def join(self, description: Layout, frames: list[Any]) -> Any:
        memory = frames[0].gpu_data
        return self._array(
            description.shape,
            description.strides,
            description.dtype,
            stream=description.extra,
            gpu_data=memory.view(description.first) if description.first else memory,
        )

    def allocate(self, nbytes: int) -> Any:
        return self._array((nbytes,), (1,), "u1")

    def view(self, frame: Any, start: int, stop: int) -> Any:
        return self.bytes_of(frame, start, stop - start)

    def release_cache(self) -> None:
        # Numba puts off freeing until several arrays have died.
        context = sys.modules["numba.cuda"].current_context()
        pending = getattr(context.memory_manager, "deallocations", None)
        if pending is not None:
            pending.clear()


def device_type_of(cls: type) -> DeviceType | None:
    return NumbaArray(cls) if cls.__name__ == "DeviceNDArray" else None
