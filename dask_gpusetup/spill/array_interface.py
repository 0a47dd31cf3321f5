"""Arithmetic on the CUDA array interface."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

#: A stretch of device memory: its address and its size.
Span = tuple[int, int]
T = TypeVar("T")
#: The widest element that CUDA loads at once.
_ALIGNMENT = 16


def has_address(span: Span) -> bool:
    """False for the made-up spans of JAX's arrays, which start at 2**64 or above."""
    return span[0] < 2**64


def reach(
    shape: Sequence[int], strides: Sequence[int] | None, itemsize: int
) -> tuple[int, int]:
    """The offset of an array's lowest byte from its first element, and its extent."""
    if 0 in shape:
        return 0, 0
    if strides is None:
        return 0, math.prod(shape) * itemsize
    steps = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(map(abs, steps)) + itemsize


def has_gaps_only(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether an array has gaps between its elements, and no two elements overlap."""
    covered = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < covered:
            return False
        covered += stride * (length - 1)
    return covered > math.prod(shape) * itemsize > 0


def extent(array: Any) -> Span:
    """The memory between the lowest and the highest byte of an array."""
    interface = array.__cuda_array_interface__
    start, nbytes = reach(
        interface["shape"], interface.get("strides"), _itemsize(interface)
    )
    return (interface["data"][0] or 0) + start, nbytes


def data_size(array: Any) -> int:
    """The bytes of an array's elements, whatever lies between them."""
    interface = array.__cuda_array_interface__
    return reach(interface["shape"], None, _itemsize(interface))[1]


def overlapping(items: Iterable[T], span: Callable[[T], Span]) -> list[list[T]]:
    """Group the items whose spans share bytes, directly or through others."""
    groups: list[list[T]] = []
    stop = 0
    for item in sorted(items, key=span):
        address, nbytes = span(item)
        if address >= stop:
            groups.append([])
        groups[-1].append(item)
        stop = max(stop, address + nbytes)
    return groups


def hull(spans: list[Span]) -> tuple[int, int]:
    """Return the start and the end of what must be copied to cover ``spans``."""
    start = min(address for address, _ in spans)
    if any(address != start for address, _ in spans):
        # A new allocation is aligned; every view in it must be as aligned as it was.
        start -= start % _ALIGNMENT
    return start, max(address + nbytes for address, nbytes in spans)


def is_device_frame(frame: object) -> bool:
    # The class is asked first: in cuDF, reading the attribute counts as a write.
    name = "__cuda_array_interface__"
    return hasattr(type(frame), name) or hasattr(frame, name)


def _itemsize(interface: Mapping[str, Any]) -> int:
    typestr = interface["typestr"]
    match = re.match(r"[<>|=]?([a-zA-Z])(\d+)", typestr)
    if match is None:
        raise ValueError(f"{typestr!r} is no type string of the CUDA array interface")
    return int(match[2]) * (4 if match[1] == "U" else 1)
