"""Detecting device data in a value that Dask has serialized, without loading it.

The scheduler plugin uses this too, so the module is sent as source text.
"""

import re
from collections.abc import Iterator
from typing import Any

#: For each library, how the names of its device types start.
_TYPES = {
    "cudf": ("cudf.",),
    "cupy": ("cupy.ndarray", "cupyx."),
    "numba": ("numba.cuda.",),
    "rmm": ("rmm.",),
}
#: For each library, what a pickle of its device data has: a string that starts with
#: a module's name, or for PyTorch a storage's device as protocol 2 writes it.
_PICKLES = {
    "cudf": re.compile(rb"(?s)\x8c.cudf\.core\."),
    "cupy": re.compile(rb"(?s)\x8c.cupy\._core\.core"),
    "rmm": re.compile(rb"(?s)\x8c.rmm\.pylibrmm\.device_buffer"),
    "torch": re.compile(rb"\0\0\0cuda:"),
}
#: Only this much of a pickle is searched, so that large host values stay cheap.
_SEARCHED_BYTES = 2**16


def libraries_in(header: dict[str, Any], frames: list[Any]) -> set[str]:
    """Return the GPU libraries whose data is seen in a value of a message."""
    found = set()
    starts = header.get("split-offsets")  # of each frame, if large ones have been cut
    for part, frame in parts(header):
        if part.get("serializer") == "pickle":
            data = frames[starts[frame] if starts else frame]
            found |= libraries_in_pickle(bytes(memoryview(data)[:_SEARCHED_BYTES]))
        elif name := part.get("type"):
            found |= {library for library in _TYPES if name.startswith(_TYPES[library])}
    return found


def libraries_in_pickle(data: bytes) -> set[str]:
    return {name for name, sign in _PICKLES.items() if sign.search(data)}


def parts(header: dict[str, Any], first: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield the header and first frame of each item that was serialized by itself."""
    if "sub-headers" not in header:
        yield header, first
        return
    for item, count in zip(header["sub-headers"], header["frame-lengths"], strict=True):
        yield from parts(item, first)
        first += count
