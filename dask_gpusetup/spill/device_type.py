"""What the store needs to know of a type that holds device memory."""

from __future__ import annotations

from pickle import PickleBuffer
from typing import Any

from dask.utils import typename
from distributed.protocol import pickle

from dask_gpusetup.spill.array_interface import Span, extent
from dask_gpusetup.spill.device_bytes import DeviceBytes
from dask_gpusetup.transfer.parcel import Parcel

#: Each frame's bytes on the host, after the type that it had on the device, if any.
HostFrames = list[tuple["DeviceType | None", memoryview]]


class DeviceType:
    """How the values of one type are counted, taken apart and put together.

    A *frame* is a contiguous run of bytes, on the device or on the host. The first
    group of methods is about values; the second about frames of this type, and so
    about the allocator through which their bytes return.
    """

    #: False if the type's own library spills it, so that the store only keeps it.
    spills = True
    #: Whether Dask can send it from the device, over a connection that allows that.
    direct = True
    #: Whether its form for a host must be made by the sender, from the whole value.
    has_host_form = False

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

    def to_send(self, value: Any) -> Any:
        """The value without what cannot leave the process."""
        return value

    def host_form(self, value: Any) -> Any:
        """What a process without a GPU gets in its place, if `has_host_form`."""
        return None

    def parcel(self, description: Any, frames: HostFrames, host_form: Any) -> Parcel:
        """What another process rebuilds the value from."""
        cls, header = description
        return Parcel(
            "device_value",
            typename(cls),
            # Pickled apart, since a receiver reads only the one that it can.
            None if header is None else pickle.dumps(header),
            [
                (owner is not None and owner.module, PickleBuffer(f))
                for owner, f in frames
            ],
            None if host_form is None else PickleBuffer(pickle.dumps(host_form)),
        )

    #: The module whose allocator a receiver puts such a frame in; None for any.
    module: str | None = None
    #: Whether `view` can return a part of a frame.
    has_views = True

    def locate(self, frame: Any) -> Span:
        """Where a frame's bytes are."""
        return extent(frame)

    def allocation(self, frame: Any) -> Span:
        """The whole of the allocation that a frame lies in."""
        return frame.allocation if type(frame) is DeviceBytes else extent(frame)

    def allocate(self, nbytes: int) -> Any:
        """A new frame."""
        return DeviceBytes.allocate(nbytes)

    def view(self, frame: Any, start: int, stop: int) -> Any:
        """A frame that shares a part of the memory of one from `allocate`."""
        return frame[start:stop]

    def release_cache(self) -> None:
        """Give back the memory that the allocator holds and does not use."""
