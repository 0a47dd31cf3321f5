"""A value that is kept as it arrived. This module travels: see ``compat/remote.py``."""

import pickle
from typing import Any

from distributed.protocol import decompress
from distributed.protocol.serialize import merge_and_deserialize
from distributed.utils import nbytes

#: In a header: the position of each device array among its worker's GPUs, and its size.
PLACES = "gpusetup-places"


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

    def to_pickle(self, protocol: int) -> tuple[bytes, list[Any]]:
        wrap = pickle.PickleBuffer if protocol >= 5 else bytearray  # 4 to a scheduler
        return self.header, list(map(wrap, self.frames))

    def __sizeof__(self) -> int:
        return sum(map(nbytes, self.frames))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return UndecodedValue, self.to_pickle(protocol)
