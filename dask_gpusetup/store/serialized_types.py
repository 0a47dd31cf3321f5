"""Types that are taken apart by the serializers that Dask has for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed.protocol import deserialize, serialize
from distributed.protocol.cuda import cuda_dumps, cuda_loads
from distributed.utils import nbytes as frame_size

from dask_gpusetup.store.array_interface import Span, data_size, extent, is_device_frame
from dask_gpusetup.store.device_type import DeviceType, HeaderAndFrames, dask_message


class CudaSerialized(DeviceType):
    """A type with a ``cuda`` serializer, which hands out its device frames."""

    #: Whether the type's ``dask`` serializer gives the header of its ``cuda``
    #: serializer, and the same frames copied to the host.
    host_frames = False

    def __init__(self, frame_type: Callable[[Any], DeviceType]) -> None:
        self._frame_type = frame_type

    def allocations(self, value: Any) -> list[Span]:
        frames = filter(is_device_frame, cuda_dumps(value)[1])
        return [self._frame_type(frame).allocation(frame) for frame in frames]

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        header, frames = cuda_dumps(value)
        return (type(value), header), list(frames)

    def join(self, description: Any, frames: list[Any]) -> Any:
        return cuda_loads(_copied(description[1]), frames)

    def for_sending(
        self, description: Any, frames: list[memoryview]
    ) -> HeaderAndFrames | None:
        if not self.host_frames:
            return None
        cls, header = description
        return dask_message(cls, _copied(header["sub-header"]), frames)


class HostSerialized(DeviceType):
    """A type with only the CUDA array interface: it copies itself when pickled."""

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        header, frames = serialize(value, on_error="raise")
        if sum(map(frame_size, frames)) < min(data_size(value), extent(value)[1]):
            raise TypeError(
                f"pickling a {type(value).__qualname__} leaves its device memory "
                "out; give it a cuda serializer"
            )
        return header, list(frames)

    def join(self, description: Any, frames: list[Any]) -> Any:
        return deserialize(_copied(description), frames)

    def for_sending(
        self, description: Any, frames: list[memoryview]
    ) -> HeaderAndFrames:
        return _copied(description), list(frames)


def _copied(header: Any) -> Any:
    """A header of the caller's own: deserializers and comms write to theirs."""
    if type(header) is dict:
        return {name: _copied(item) for name, item in header.items()}
    if type(header) in (list, tuple):
        return type(header)(map(_copied, header))
    return header
