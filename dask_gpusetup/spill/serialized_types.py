"""Types that are taken apart by the serializers that Dask has for them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from distributed.protocol import deserialize, serialize
from distributed.protocol.serialize import check_dask_serializable
from distributed.utils import nbytes as frame_size

from dask_gpusetup.spill.array_interface import Span, data_size, extent, is_device_frame
from dask_gpusetup.spill.device_type import DeviceType


class SerializedType(DeviceType):
    families: tuple[str, ...]

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        header, frames = serialize(value, self.families, on_error="raise")
        return (type(value), header), list(frames)

    def join(self, description: Any, frames: list[Any]) -> Any:
        return deserialize(copy_header(description[1]), frames)


class CudaSerialized(SerializedType):
    """A type with a ``cuda`` serializer, which hands out its device frames."""

    families = ("cuda",)

    def __init__(self, frame_type: Callable[[Any], DeviceType]) -> None:
        self._frame_type = frame_type

    def allocations(self, value: Any) -> list[Span]:
        frames = filter(is_device_frame, self.split(value)[1])
        return [self._frame_type(frame).allocation(frame) for frame in frames]


class HostSerialized(SerializedType):
    """A type that copies itself to the host when Dask serializes it."""

    families = ("dask", "pickle")


class InterfaceOnly(HostSerialized):
    """A type with no known serializer, which may have the CUDA array interface."""

    def of(self, value: Any) -> DeviceType | None:
        try:
            # Not `getattr`: a proxy makes up any attribute, and may block to do so.
            interface = object.__getattribute__(value, "__cuda_array_interface__")
        except Exception:  # a property may raise anything to say that it has none
            return None
        return self if type(interface) is dict else None

    def is_pickled(self, value: Any) -> bool:
        return not check_dask_serializable(value)

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        description, frames = super().split(value)
        address, nbytes = extent(value)
        is_short = sum(map(frame_size, frames)) < min(data_size(value), nbytes)
        # A pickle that has the address would come back pointing at freed memory.
        pickled_address = pickle.dumps(address, protocol=2)[2:-1]
        if is_short or (nbytes and pickled_address in bytes(frames[0])):
            raise TypeError(
                f"pickling a {type(value).__qualname__} keeps the address of its "
                "device memory, or leaves the data out; give it a cuda serializer"
            )
        return description, frames


def copy_header(header: Any) -> Any:
    """Copy a header's containers, since deserializers write to theirs."""
    if type(header) is dict:
        return {name: copy_header(item) for name, item in header.items()}
    if type(header) in (list, tuple):
        return type(header)(map(copy_header, header))
    return header
