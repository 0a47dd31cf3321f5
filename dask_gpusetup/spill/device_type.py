"""What the store needs to know of a type that holds device memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.array_interface import Span, extent
from dask_gpusetup.spill.device_bytes import DeviceBytes
from dask_gpusetup.spill.stays import Stay


class DeviceType:
    """How the values of one type are counted, taken apart and put together.

    A *frame* is a contiguous run of bytes, on the device or on the host. The methods up
    to `for_dask` take values of this type. The rest take frames of this type, and use
    its library's allocator to unspill them.
    """

    #: If False, it stays on the GPU, and only the rest of a result that has it spills.
    spills = True
    #: The reason to report when `spills` is False; None for a generic one.
    why_fixed: Stay | None = None
    #: Whether the sender must convert it for a receiver with no GPU (cuDF to pandas).
    has_host_form = False
    #: Whether unspilling it takes the size of its `allocations` on each GPU, and not
    #: the size of the host frames that `split` gives.
    returns_as_allocated = False
    #: Whether a value is only a shape and strides over its frames' memory.
    is_array = False
    #: Whether its library hides the sharing of memory, by copying before a write.
    copies_on_write = False

    def of(self, value: Any) -> DeviceType | None:
        """The `DeviceType` for this very value; None if its data is on the host."""
        return self

    def attributes(self, value: Any) -> Sequence[Any]:
        """The user's own objects that ``value`` carries, which may hold device data."""
        return ()

    def is_interchangeable(self, value: Any) -> bool:
        """Whether another object over the same memory is as good as ``value``."""
        return self.is_array

    def allocations(self, value: Any) -> list[Span]:
        """The whole of each allocation that ``value`` keeps alive."""
        return [self.allocation(value)]

    def ordinal(self, value: Any, span: Span) -> int:
        """The GPU that ``span``, an allocation of a value or a frame, is on."""
        return copies.ordinal_of(span[0])

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        """Take a value apart into a small description and frames."""
        raise NotImplementedError

    def join(self, description: Any, frames: list[Any]) -> Any:
        """The inverse of `split`."""
        raise NotImplementedError

    def is_pickled(self, value: Any) -> bool:
        """Whether it is sent as a pickle around its own arrays, and not split."""
        return False

    def to_send(self, value: Any) -> Any:
        """The value without what cannot be sent, such as its autograd history."""
        return value

    def host_form(self, value: Any) -> Any:
        """What a process without a GPU gets in its place, if `has_host_form`."""
        return None

    def for_dask(self, value: Any, serializers: Any) -> Any:
        """``value`` prepared for Dask's own serializers; None if they cannot do it."""
        return value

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
        """A new frame, on the current GPU."""
        return DeviceBytes.allocate(nbytes)

    def view(self, frame: Any, start: int, stop: int) -> Any:
        """A frame that shares a part of the memory of one from `allocate`."""
        return frame[start:stop]


@dataclass(eq=False)
class HostFrame:
    """A device frame of ``owner``'s type, whose bytes lie in a buffer on the host."""

    owner: DeviceType
    buffer: memoryview
    start: int
    nbytes: int


@dataclass(eq=False)
class HostCopy:
    """Stands for a device value that has been split, in a value that is being sent."""

    type: DeviceType
    description: Any
    #: Each is a `HostFrame`, or a frame as `DeviceType.split` gives it.
    frames: list[Any]
    #: The index of its GPU among the sending worker's GPUs.
    position: int
