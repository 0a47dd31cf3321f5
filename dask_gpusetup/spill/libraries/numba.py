"""Numba's device arrays."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from dask_gpusetup.spill.array_interface import Span, is_device_frame
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.serialized_types import InterfaceOnly
from dask_gpusetup.spill.strided_array import StridedArray
from dask_gpusetup.spill.views import numba_over


class NumbaArray(StridedArray):
    module = "numba.cuda"

    def __init__(self, cls: type, frame_type: Callable[[Any], DeviceType]) -> None:
        self._array = cls
        self._frame_type = frame_type

    def allocation(self, frame: Any) -> Span:
        memory = frame.gpu_data
        owner = memory.owner
        if hasattr(owner, "device_pointer"):
            memory = owner
        elif is_device_frame(owner):  # made by as_cuda_array
            return self._frame_type(owner).allocation(owner)
        return int(memory.device_pointer), memory.size

    def bytes_of(self, array: Any, start: int, nbytes: int) -> Any:
        memory = array.gpu_data.view(start, start + nbytes) if start else array.gpu_data
        return self._array((nbytes,), (1,), "u1", gpu_data=memory)

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        layout, frames = super().split(value)
        return (*layout, value.stream), frames

    def join(self, description: Any, frames: list[Any]) -> Any:
        return numba_over(description, frames[0], description[4])

    def allocate(self, nbytes: int) -> Any:
        return self._array((nbytes,), (1,), "u1")

    def view(self, frame: Any, start: int, stop: int) -> Any:
        return self.bytes_of(frame, start, stop - start)


def owners(item: Any) -> list[Any]:
    cudadrv = sys.modules["numba.cuda.cudadrv.driver"]
    if type(item) is cudadrv.OwnedPointer:
        found = item._view
    elif type(item) is cudadrv.MemoryPointer:
        found = item._owner
    else:
        found = getattr(item, "gpu_data", None)
    # Numba's memory manager holds these; `has_other_users` reads their own count.
    return [] if isinstance(found, cudadrv.AutoFreePointer) else [found]


def has_other_users(items: list[Any]) -> bool:
    cudadrv = sys.modules["numba.cuda.cudadrv.driver"]
    pointers = [item for item in items if type(item) is cudadrv.OwnedPointer]
    users = Counter(pointer.owner for pointer in pointers)
    return any(
        type(memory) is cudadrv.AutoFreePointer and memory.refct > count
        for memory, count in users.items()
    )


def device_type_of(cls: type, frame_type: Any) -> DeviceType | None:
    if cls.__name__ in ("ManagedNDArray", "MappedNDArray"):
        # These would return as NumPy arrays. The driver pages them, or they are host
        # memory already.
        kept = InterfaceOnly()
        kept.spills = False
        return kept
    return NumbaArray(cls, frame_type) if cls.__name__ == "DeviceNDArray" else None
