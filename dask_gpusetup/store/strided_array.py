"""Arrays that are a shape and strides over one run of bytes."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from dask_gpusetup.store.array_interface import reach
from dask_gpusetup.store.device_type import DeviceType, HeaderAndFrames, dask_message


class Layout(NamedTuple):
    cls: type
    #: The array interface, with its strides spelt out.
    interface: dict[str, Any]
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
        interface = {**value.__cuda_array_interface__, "strides": tuple(value.strides)}
        start, nbytes = reach(value.shape, value.strides, value.dtype.itemsize)
        layout = Layout(
            type(value), interface, value.dtype, -start, self.extra_of(value)
        )
        return layout, [self.bytes_of(value, start, nbytes)]

    def for_sending(
        self, description: Layout, frames: list[memoryview]
    ) -> HeaderAndFrames:
        numpy = sys.modules["numpy"]
        header = dict(description.interface)
        (frame,) = frames
        if frame.nbytes:
            item = numpy.dtype((numpy.void, description.dtype.itemsize))
            array = numpy.ndarray(
                header["shape"], item, frame, description.first, header["strides"]
            )
            if not (array.flags.c_contiguous or array.flags.f_contiguous):
                array = numpy.ascontiguousarray(array)
                header["strides"] = array.strides
                frame = memoryview(array.reshape(-1).view("u1"))
        return dask_message(description.cls, header, [frame])
