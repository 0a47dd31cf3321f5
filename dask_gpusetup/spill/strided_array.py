"""Arrays that are a shape and strides over one run of bytes."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from dask_gpusetup.spill.array_interface import reach
from dask_gpusetup.spill.device_type import DeviceType, HostFrames
from dask_gpusetup.transfer.parcel import Parcel


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    #: Where in the frame the first element is.
    first: int
    #: Whatever else the library needs to rebuild the array.
    extra: Any


class StridedArray(DeviceType):
    """An array type with a NumPy dtype.

    Dask's ``cuda`` serializers copy an array that is not contiguous, which needs
    device memory just when there is none and blows a broadcast array up, and they
    drop the fields of a record type. So the bytes are taken as they lie.
    """

    def bytes_of(self, array: Any, start: int, nbytes: int) -> Any:
        """A frame of the memory from ``start``, relative to the first element."""
        raise NotImplementedError

    def extra_of(self, array: Any) -> Any:
        return None

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        shape, strides = tuple(value.shape), tuple(value.strides)
        start, nbytes = reach(shape, strides, value.dtype.itemsize)
        layout = Layout(shape, strides, value.dtype, -start, self.extra_of(value))
        return layout, [self.bytes_of(value, start, nbytes)]

    def parcel(self, description: Layout, frames: HostFrames, host_form: Any) -> Parcel:
        numpy = sys.modules["numpy"]
        shape, strides, dtype, first, _ = description
        ((_, frame),) = frames
        if not frame.nbytes:
            return Parcel("array", self.module, numpy.empty(shape, dtype))
        # Pickling takes the bytes as they are, or a contiguous copy if it must.
        array = numpy.ndarray(shape, dtype, frame, first, strides)
        return Parcel("array", self.module, array)
