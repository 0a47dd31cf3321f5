"""The worker's own store, as the device tier uses it."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import MutableMapping
from typing import Any

from dask.typing import Key

from dask_gpusetup.spill.host_buffers import HostBuffers


class HostTier:
    """Any mapping. It holds the worker's host values under their own keys, and the
    *parts* of spilled device values under names that no task can have.
    """

    def __init__(self, data: MutableMapping[Key, Any], buffers: HostBuffers) -> None:
        self.data = data
        self.buffers = buffers
        #: The device data in all parts, and in those that are on disk.
        self.part_bytes = 0
        self.disk_bytes = 0
        self._parts: dict[Key, int] = {}
        self._prefix = f"gpusetup-spilled-{uuid.uuid4().hex[:12]}"
        self._numbers = itertools.count()

    def put(self, key: Key, value: object) -> None:
        """Store a value, and leave the writing to disk to `trim`."""
        self.data[key] = value

    def get(self, key: Key) -> Any:
        return self.data[key]

    def peek(self, key: Key) -> Any:
        """Read a value without moving it between memory and disk."""
        return self.data[key]

    def delete(self, key: Key) -> None:
        del self.data[key]

    def in_memory(self, key: Key) -> bool:
        """Whether reading ``key`` is known to cost nothing."""
        return type(self.data) is dict

    def add_part(self, part: object, nbytes: int) -> Key:
        """Store something that holds ``nbytes`` of device data, and return its name."""
        name = f"{self._prefix}-{next(self._numbers)}"
        self.put(name, part)
        self._parts[name] = nbytes
        self.part_bytes += nbytes
        return name

    def delete_part(self, name: Key) -> None:
        self.part_bytes -= self._parts.pop(name)
        self.delete(name)

    def trim(self) -> None:
        """Bring host memory down to its target. Never raises."""

    def evict(self) -> int:
        """Move one value to disk and return its size, or -1."""
        return int(self.data.evict())  # type: ignore[attr-defined]

    def close(self) -> None:
        """Leave the mapping to be used alone."""
        self.buffers.shrink(float("inf"))
