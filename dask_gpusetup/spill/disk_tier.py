"""Using Dask's `SpillBuffer` in such a way that a disk error fails no task."""

from __future__ import annotations

import itertools
import mmap
import os
import threading
import time
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from dask.typing import Key
from distributed.spill import MaxSpillExceeded, PickleError, SpillBuffer, SpilledSize

from dask_gpusetup.compat.store import SpillBufferParts
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.host_buffers import HostBuffers
from dask_gpusetup.spill.host_tier import HostTier, is_part
from dask_gpusetup.spill.undecoded import UndecodedValue

#: How long a disk that failed is left alone, in seconds.
_RETRY_AFTER = 1.0
#: Limits on the writes that the event loop queues: their number, and their bytes beyond
#: the excess, as a fraction of the memory target.
_MOST_QUEUED = 64
_QUEUED_SHARE = 0.1
#: From this size on, a file is read into memory that need not be zeroed first.
_LARGE_FILE = 2**20
_GONE = object()


class DiskBackedTier(HostTier):
    """A host tier over a `SpillBuffer`, with that buffer's target, files and metrics.

    A `SpillBuffer` evicts when it is read, so reads fail on a full disk, and one value
    that cannot be pickled blocks all others. So this class runs the evictions instead.

    No file is read or written under the lock. The event loop writes host values itself,
    as on stock Dask, and leaves device data to the background.
    """

    def __init__(
        self,
        data: SpillBuffer,
        buffers: HostBuffers,
        lock: threading.RLock,
        background: Background,
        faults: FaultLog,
    ) -> None:
        super().__init__(data, buffers, lock)
        self._buffer = data
        self._layers = layers = SpillBufferParts(data)
        self._background = background
        self._faults = faults
        #: Values that cannot be pickled, with their weights.
        self._kept: dict[Key, tuple[object, float]] = {}
        #: The weights of the values that are being written, or are queued for it.
        self._leaving: dict[Key, float] = {}
        #: Dask's own sum of the files goes wrong when two threads add to it.
        self._on_disk: SpilledSize = data.spilled_total
        self._erasing: set[Key] = set()
        self._failed_at: float | None = None
        self._failure: str | None = None
        self._files = layers.files
        layers.files = _ForgivingFiles(self._files, faults)

    @property
    def failing(self) -> str | None:
        return self._failure if self._failed_at and self._excess() > 0 else None

    @property
    def is_busy(self) -> bool:
        return bool(self._parts or self._leaving or self._erasing)

    def put(self, key: Key, value: object) -> None:
        with self._lock:
            self._layers.memory.set_noevict(key, value)

    def get(self, key: Key) -> Any:
        with self._lock:
            if key in self._layers.in_memory:
                return self._buffer[key]
            if key in self._kept:
                return self._kept[key][0]
            size = self._layers.sizes_on_disk.get(key)
        value = self.peek(key)
        with self._lock:
            is_same = size is self._layers.sizes_on_disk.get(key)
            if (
                size
                and is_same
                and not self._failed_at
                and size.memory <= self._buffer.n
            ):
                self._erase(key)
                self.put(key, value)
        self.trim()
        return value

    def peek(self, key: Key) -> Any:
        with self._lock:
            if key in self._layers.in_memory:
                return self._layers.in_memory[key]
            if key in self._kept:
                return self._kept[key][0]
        with self._layers.counting():
            return self._buffer.slow[key]

    def delete(self, key: Key) -> None:
        with self._lock:
            if key in self._layers.in_memory:
                del self._layers.memory[key]
            elif key in self._kept:
                self._buffer.offset -= self._kept.pop(key)[1]
            else:
                self._erase(key)

    def in_memory(self, key: Key) -> bool:
        return key in self._layers.in_memory or key in self._kept

    def forget_arrived(self, key: Key) -> None:
        if not self.in_memory(key):
            self.disk_bytes -= self._arrived[key]
        super().forget_arrived(key)

    def trim(self) -> None:
        if (over := self._excess() + self.buffers.idle_bytes) <= 0:
            return
        # Idle buffers go first. Those that the evictions free stay until the next trim.
        self.buffers.shrink(over)
        if self._failed_at is None or time.monotonic() > self._failed_at + _RETRY_AFTER:
            while self._excess() > self._leaving_bytes() and self.evict() != -1:
                pass

    def evict(self) -> int:
        memory = self._layers.memory
        while True:
            with self._lock:
                in_turn = itertools.chain(memory.heavy, memory.order)
                key = next((k for k in in_turn if k not in self._leaving), None)
                if key is None:
                    return -1
                value = self._layers.in_memory[key]
                is_device_data = key in self._parts or type(value) is UndecodedValue
                is_queued = is_device_data and not self._background.may_wait()
                if is_queued and self._is_queue_full():
                    return -1
                weight = self._leaving[key] = memory.weights[key]
            if is_queued:
                self._background.submit("disk", self._write_and_trim, key)
                return int(weight)
            if self._write(key):
                return int(weight)
            if self._failed_at:
                return -1

    def close(self) -> None:
        super().close()
        for key, (value, _) in list(self._kept.items()):
            self.delete(key)
            self.put(key, value)
        self._layers.files = self._files

    def _delete_part(self, name: Key, nbytes: int) -> None:
        if self.in_memory(name):
            self.delete(name)
        else:
            self.disk_bytes -= nbytes
            self._erasing.add(name)
            self._background.later("disk", self._erase, name)

    def _excess(self) -> float:
        memory = self._layers.memory
        return float(memory.total_weight + memory.offset - memory.n)

    def _leaving_bytes(self) -> float:
        return sum(self._leaving.copy().values())

    def _is_queue_full(self) -> bool:
        most = max(0.0, self._excess()) + _QUEUED_SHARE * self._buffer.n
        return len(self._leaving) >= _MOST_QUEUED or self._leaving_bytes() > most

    def _write_and_trim(self, key: Key) -> None:
        if self._write(key):
            self.trim()

    def _write(self, key: Key) -> bool:
        """Write a key of `_leaving` to disk. Another thread may delete it meanwhile."""
        in_memory, is_written = self._layers.in_memory, False
        value = in_memory.get(key, _GONE)
        try:
            if value is not _GONE:
                with self._layers.counting():
                    self._buffer.slow[key] = value
                is_written = True
        except PickleError as error:
            self._keep(error)
        except Exception as error:  # the value stays in memory, and is tried again
            self._report_disk(error)
        with self._lock:
            del self._leaving[key]
            if is_written:
                self._failed_at = None
                self._count(self._on_disk + self._layers.sizes_on_disk[key])
                if in_memory.get(key, _GONE) is value:
                    del self._layers.memory[key]
                    self.disk_bytes += self._parts.get(key) or self._arrived.get(key, 0)
                else:
                    self._erase(key)
        return is_written

    def _erase(self, key: Key) -> None:
        size = self._layers.sizes_on_disk[key]
        del self._buffer.slow[key]
        with self._lock:
            self._count(self._on_disk - size)
            self._erasing.discard(key)

    def _count(self, total: SpilledSize) -> None:
        self._on_disk = total
        self._layers.set_total(total)

    def _keep(self, error: PickleError) -> None:
        key, memory = error.key, self._layers.memory
        with self._lock:
            if key in memory:
                self._kept[key] = self._layers.in_memory[key], memory.weights[key]
                memory.offset += memory.weights[key]
                del memory[key]
        self._faults.report(
            "A value cannot be pickled, so it stays in host memory", error, key
        )

    def _report_disk(self, error: Exception) -> None:
        if isinstance(error, MaxSpillExceeded):
            error = OSError("distributed.worker.memory.max-spill has been reached")
        self._failed_at = time.monotonic()
        self._failure = self._faults.report_spill(
            f"Cannot spill to {self._files.directory}, so data stays in host "
            "memory until there is room",
            error,
        )


class _ForgivingFiles(MutableMapping[Key, Any]):
    """The spill directory, where deleting cannot fail and half a file is not left."""

    def __init__(self, files: Any, faults: FaultLog) -> None:
        self.files = files
        self._faults = faults

    def __getitem__(self, key: Key) -> Any:
        path = os.path.join(self.files.directory, self.files.filenames[key])
        if (size := os.path.getsize(path)) < _LARGE_FILE or not is_part(key):
            return self.files[key]
        # zict zeroes a bytearray first, and no other thread can run while it does.
        data = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with open(path, "rb") as file:
            if file.readinto(data) != size:
                raise OSError(f"{path} was cut short")
        return memoryview(data)

    def __setitem__(self, key: Key, value: Any) -> None:
        try:
            self.files[key] = value
        except OSError:
            # zict names a file after its key and a number, and lists it once written.
            directory, start = self.files.directory, quote(str(key), safe="") + "#"
            with suppress(OSError):
                for name in set(os.listdir(directory)) - {
                    *self.files.filenames.values()
                }:
                    if name.startswith(start):
                        os.remove(os.path.join(directory, name))
            raise

    def __delitem__(self, key: Key) -> None:
        try:
            del self.files[key]
        except OSError as error:
            self._faults.report(
                f"Cannot delete from {self.files.directory}, so files are left there",
                error,
            )

    def __contains__(self, key: object) -> bool:
        return key in self.files

    def __iter__(self) -> Iterator[Key]:
        yield from self.files

    def __len__(self) -> int:
        return len(self.files)
