"""Arrays that are a shape and strides over one run of bytes."""

from __future__ import annotations

from typing import Any

from dask_gpusetup.spill.array_interface import reach
from dask_gpusetup.spill.device_type import DeviceType


class StridedArray(DeviceType):
    """An array type with a NumPy dtype, split into its layout and one run of bytes.

    Dask's ``cuda`` serializers copy an array that is not contiguous, which needs device
    memory just when there is none, and expands a broadcast array. They also drop the
    fields of a record type. So the bytes are taken as they lie in memory.
    """

    is_array = True

    def bytes_of(self, array: Any, start: int, nbytes: int) -> Any:
        """Return a frame of the bytes from ``start``, relative to the first element."""
        raise NotImplementedError

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        shape, strides = tuple(value.shape), tuple(value.strides)
        start, nbytes = reach(shape, strides, value.dtype.itemsize)
        layout = shape, strides, value.dtype, -start
        return layout, [self.bytes_of(value, start, nbytes)]

    def for_dask(self, value: Any, serializers: Any) -> Any:
        is_dense = value.flags["C_CONTIGUOUS"] or value.flags["F_CONTIGUOUS"]
        return value if is_dense and value.size and value.dtype.kind != "V" else None
