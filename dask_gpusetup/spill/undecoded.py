"""A value that is kept serialized. This module is sent to peers as source text."""

import pickle
import sys
from typing import Any, NamedTuple

from distributed.protocol import decompress
from distributed.protocol.serialize import merge_and_deserialize
from distributed.utils import nbytes

#: Header key: each device array's GPU index on its worker, and its size.
PLACES = "gpusetup-places"
#: Header key: the fields of each `DeviceFrame`.
DEVICE_FRAMES = "gpusetup-device-frames"


class DeviceFrame(NamedTuple):
    """A frame that decoding copies to a GPU as it is, into an array of ``module``."""

    number: int
    module: str
    #: The index of its GPU on the sending worker.
    position: int
    nbytes: int


def out_of_band(frame: Any) -> pickle.PickleBuffer:
    """Return what pickles as ``frame`` with no copy. Use it for every memoryview.

    Python 3.11 crashes if it collects a memoryview and a `PickleBuffer` of it in one
    cycle, as a traceback makes. It does not collect what a NumPy array refers to.
    """
    numpy = type(frame) is memoryview and sys.modules.get("numpy")
    return pickle.PickleBuffer(numpy.frombuffer(frame, "u1") if numpy else frame)


def decode(header: dict[str, Any], frames: list[Any]) -> Any:
    """Deserialize as Dask does a message's value, which may change ``header``."""
    if "compression" in header:
        frames = decompress(header, frames)
    return merge_and_deserialize(header, frames)


class UndecodedValue:
    """Dask's header for a value, pickled, and its frames. It can be sent on."""

    def __init__(self, header: bytes, frames: list[Any]) -> None:
        self.header = header
        self.frames = frames

    def decode(self) -> Any:
        return decode(pickle.loads(self.header), list(self.frames))

    def device_frames(self) -> list[DeviceFrame]:
        listed = pickle.loads(self.header).get(DEVICE_FRAMES, ())
        return [DeviceFrame(*fields) for fields in listed]

    def to_pickle(self, protocol: int) -> tuple[bytes, list[Any]]:
        wrap = out_of_band if protocol >= 5 else bytearray  # a scheduler gets 4
        return self.header, list(map(wrap, self.frames))

    def __sizeof__(self) -> int:
        return sum(map(nbytes, self.frames))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return UndecodedValue, self.to_pickle(protocol)
