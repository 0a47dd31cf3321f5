"""CuPy's arrays."""

from __future__ import annotations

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

    def bytes_of(self, array: Any, start: int, nbytes: int) -> Any:
        return type(array)((nbytes,), "u1", memptr=array.data + start)

    def join(self, description: Any, frames: list[Any]) -> Any:
        return cupy_over(description, frames[0])

    def allocate(self, nbytes: int) -> Any:
        return sys.modules["cupy"].empty(nbytes, "u1")

    def release_cache(self) -> None:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def device_type_of(cls: type) -> DeviceType | None:
    return CuPyArray() if cls is sys.modules["cupy"].ndarray else None
