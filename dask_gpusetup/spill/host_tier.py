"""The worker's own store, as the device tier uses it."""

from __future__ import annotations

import itertools
import threading
import uuid
from collections import Counter
from collections.abc import MutableMapping
from typing import Any

from dask.typing import Key

from dask_gpusetup.spill.host_buffers import HostBuffers

_PART = "gpusetup-spilled-"


def is_part(key: Key) -> bool:
    return isinstance(key, str) and key.startswith(_PART)


class HostTier:
    """Wraps the mapping that was ``worker.data``, which may be of any type.

    It holds host values under their own keys. It also holds *parts*, the host copies of
    spilled device data, under names that no task can have. *Arrived* values are device
    values that are still serialized. All use is under the store's ``lock``.
    """

    def __init__(
        self,
        data: MutableMapping[Key, Any],
        buffers: HostBuffers,
        lock: threading.RLock,
    ) -> None:
        self.data = data
        self.buffers = buffers
        #: Bytes of device data: in parts, in arrived values, and of both on disk.
        self.part_bytes = 0
        self.arrived_bytes = 0
        self.disk_bytes = 0
        self._lock = lock
        self._parts: dict[Key, int] = {}
        self._arrived: dict[Key, int] = {}
        #: For each part with several owners, the number of owners minus one.
        self._shared: Counter[Key] = Counter()
        self._prefix = f"{_PART}{uuid.uuid4().hex[:12]}"
        self._numbers = itertools.count()

    @property
    def failing(self) -> str | None:
        """Why host memory stays above its target, if a fault keeps it there."""
        return None

    @property
    def is_busy(self) -> bool:
        """Whether the mapping still has parts, so that Dask cannot have it back yet."""
        return bool(self._parts)

    def put(self, key: Key, value: object) -> None:
        """Store a value, and leave the writing to disk to `trim`."""
        with self._lock:
            self.data[key] = value

    def get(self, key: Key) -> Any:
        with self._lock:
            return self.data[key]

    def peek(self, key: Key) -> Any:
        """Read a value without moving it between memory and disk."""
        return self.get(key)

    def delete(self, key: Key) -> None:
        with self._lock:
            del self.data[key]

    def in_memory(self, key: Key) -> bool:
        """Whether reading ``key`` is known to cost nothing."""
        return type(self.data) is dict

    def has(self, key: Key, value: object) -> bool:
        """Whether this very object is in memory under ``key``."""
        return self.in_memory(key) and key in self.data and self.peek(key) is value

    def add_arrived(self, key: Key, nbytes: int) -> None:
        """Under the lock, count a value that is device data as a peer sent it."""
        self._arrived[key] = nbytes
        self.arrived_bytes += nbytes

    def arrived_size(self, key: Key) -> int:
        return self._arrived.get(key, 0)

    def forget_arrived(self, key: Key) -> None:
        """Under the lock, stop counting such a value, before it is deleted."""
        self.arrived_bytes -= self._arrived.pop(key)

    def add_part(self, part: object, nbytes: int) -> Key:
        """Store something that holds ``nbytes`` of device data, and return its name.

        The caller owns it, and must `release` it.
        """
        name = f"{self._prefix}-{next(self._numbers)}"
        with self._lock:
            self.put(name, part)
            self._parts[name] = nbytes
            self.part_bytes += nbytes
        return name

    def retain(self, name: Key) -> None:
        """Under the lock, add an owner to a part, so that it can be read unlocked."""
        self._shared[name] += 1

    def release(self, name: Key) -> None:
        """Delete a part, unless it has another owner."""
        with self._lock:
            if name not in self._shared:
                nbytes = self._parts.pop(name)
                self.part_bytes -= nbytes
                self._delete_part(name, nbytes)
            elif self._shared[name] > 1:
                self._shared[name] -= 1
            else:
                del self._shared[name]

    def _delete_part(self, name: Key, nbytes: int) -> None:
        self.delete(name)

    def trim(self) -> None:
        """Bring host memory down to its target. Never raises. Hold no lock."""

    def evict(self) -> int:
        """Move one value to disk and return its size, or -1."""
        with self._lock:
            return int(self.data.evict())  # type: ignore[attr-defined]

    def close(self) -> None:
        """Free idle buffers, and leave the mapping for Dask to use directly."""
        self.buffers.shrink(float("inf"))
