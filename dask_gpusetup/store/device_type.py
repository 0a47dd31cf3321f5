"""What the store needs to know of a type that holds device memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dask.utils import typename
from distributed.protocol import pickle

from dask_gpusetup.hardware.copies import Copier
from dask_gpusetup.store.array_interface import Span, extent
from dask_gpusetup.store.device_bytes import DeviceBytes

#: A header and its frames, as Dask's serializers return them.
HeaderAndFrames = tuple[dict[str, Any], list[Any]]


class DeviceType:
    """How the values of one type are counted, taken apart and put together.

    A *frame* is a contiguous run of bytes, on the device or on the host. The first
    group of methods is about values; the second about frames of this type, and so
    about the allocator through which their bytes return.
    """

    #: False if the type's own library spills it, so that the store only keeps it.
    spills = True

    def of(self, value: Any) -> DeviceType | None:
        """What handles this one value; None if it is on the host after all."""
        return self

    def allocations(self, value: Any) -> list[Span]:
        """The whole of each allocation that ``value`` keeps alive."""
        return [self.allocation(value)]

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        """Take a value apart into a small description and frames."""
        raise NotImplementedError

    def join(self, description: Any, frames: list[Any]) -> Any:
        """The inverse of `split`."""
        raise NotImplementedError

    def for_sending(
        self, description: Any, frames: list[memoryview]
    ) -> HeaderAndFrames | None:
        """What Dask would send for the value, made from host copies of its frames.

        None if that cannot be done without the value itself.
        """
        return None

    def locate(self, frame: Any) -> Span:
        """Where a frame's bytes are."""
        return extent(frame)

    def allocation(self, frame: Any) -> Span:
        """The whole of the allocation that a frame lies in."""
        return frame.allocation if type(frame) is DeviceBytes else extent(frame)

    def allocate(self, nbytes: int, copier: Copier) -> Any:
        """A new frame."""
        return DeviceBytes.allocate(nbytes, copier)

    #: Whether `view` can return a part of a frame.
    has_views = True

    def view(self, frame: Any, start: int, stop: int) -> Any:
        """A frame that shares a part of the memory of one from `allocate`."""
        return frame[start:stop]

    def release_cache(self) -> None:
        """Give back the memory that the allocator holds and does not use."""


def dask_message(
    cls: type, header: dict[str, Any], frames: Sequence[Any]
) -> HeaderAndFrames:
    """Wrap a type's own header as the ``dask`` family of serializers does."""
    return {
        "sub-header": header,
        "type": typename(cls),
        "type-serialized": pickle.dumps(cls),
        "serializer": "dask",
    }, list(frames)
