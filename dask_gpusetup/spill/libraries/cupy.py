"""CuPy's arrays."""

from __future__ import annotations

import gc
import sys
from typing import Any

from dask_gpusetup.spill.array_interface import Span, extent
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.strided_array import StridedArray
from dask_gpusetup.spill.views import cupy_over


class CuPyArray(StridedArray):
    module = "cupy"

    def allocation(self, frame: Any) -> Span:
        memory = frame.data.mem
        # Memory that CuPy does not own may be of unknown size.
        return (memory.ptr, memory.size) if memory.size else extent(frame)

    def ordinal(self, value: Any, span: Span) -> int:
        return int(value.data.device_id)

    def bytes_of(self, array: Any, start: int, nbytes: int) -> Any:
        return type(array)((nbytes,), "u1", memptr=array.data + start)

    def join(self, description: Any, frames: list[Any]) -> Any:
        return cupy_over(description, frames[0])

    def allocate(self, nbytes: int) -> Any:
        return sys.modules["cupy"].empty(nbytes, "u1")


def owners(item: Any) -> list[Any]:
    cupy = sys.modules["cupy"]
    if isinstance(item, cupy.ndarray):
        return [item.data, item.base]
    if isinstance(item, cupy.cuda.MemoryPointer):
        return [item.mem]
    found = gc.get_referents(item) if isinstance(item, cupy.cuda.UnownedMemory) else []
    return [owner for owner in found if not isinstance(owner, type)]


def has_other_users(items: list[Any]) -> bool:
    """Whether the memory is borrowed. Other users show in the reference counts."""
    unowned = sys.modules["cupy"].cuda.UnownedMemory
    return any(
        type(item).__name__ == "DLPackMemory"
        or (isinstance(item, unowned) and all(o is None for o in owners(item)))
        for item in items
    )


def device_type_of(cls: type) -> DeviceType | None:
    return CuPyArray() if cls is sys.modules["cupy"].ndarray else None
