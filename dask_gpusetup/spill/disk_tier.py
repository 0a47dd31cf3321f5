"""Dask's own store of host memory and disk, driven so that a fault fails no task."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from dask.typing import Key
from distributed.spill import MaxSpillExceeded, PickleError, SpillBuffer

from dask_gpusetup.compat.store import SpillBufferParts
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.host_buffers import HostBuffers
from dask_gpusetup.spill.host_tier import HostTier

#: How long a disk that failed is left alone, in seconds.
_RETRY_AFTER = 1.0


class DiskBackedTier(HostTier):
    """A `SpillBuffer`, which keeps its target, files, compression and figures.

    Left to itself it writes in order to read, so reads fail on a full disk, and one
    value that cannot be pickled blocks all others. So its evictions are run from here.
    """

    def __init__(
        self, data: SpillBuffer, buffers: HostBuffers, faults: FaultLog
    ) -> None:
        super().__init__(data, buffers)
        self._buffer = data
        self._layers = layers = SpillBufferParts(data)
        self._faults = faults
        #: Values that cannot be pickled, with their weights.
        self._kept: dict[Key, tuple[object, float]] = {}
        self._failed_at: float | None = None
        self._files = layers.files
        layers.files = _ForgivingFiles(self._files, faults)

    def put(self, key: Key, value: object) -> None:
        self._buffer.set_noevict(key, value)

    def get(self, key: Key) -> Any:
        if key in self._layers.in_memory:
            return self._buffer[key]
        value = self.peek(key)
        if key not in self._kept and self._failed_at is None:
            weight = self._layers.weight_from_disk(key)
            if weight <= self._buffer.n:
                self.put(key, value)
                self.trim()
        return value

    def peek(self, key: Key) -> Any:
        if key in self._layers.in_memory:
            return self._layers.in_memory[key]
        if key in self._kept:
            return self._kept[key][0]
        with self._layers.counting():
            return self._buffer.slow[key]

    def delete(self, key: Key) -> None:
        if key in self._kept:
            self._buffer.offset -= self._kept.pop(key)[1]
        else:
            del self._buffer[key]

    def in_memory(self, key: Key) -> bool:
        return key in self._layers.in_memory or key in self._kept

    def delete_part(self, name: Key) -> None:
        if not self.in_memory(name):
            self.disk_bytes -= self._parts[name]
        super().delete_part(name)

    def trim(self) -> None:
        if (over := self._excess() + self.buffers.idle_bytes) <= 0:
            return
        # Buffers that this frees are left for the next spill, until the next trim.
        self.buffers.shrink(over)
        if self._failed_at is None or time.monotonic() > self._failed_at + _RETRY_AFTER:
            while self._excess() > 0 and self.evict() != -1:
                pass

    def evict(self) -> int:
        memory = self._layers.memory
        while memory:
            try:
                with self._layers.counting():
                    key, _, weight = memory.evict()
            except PickleError as error:
                self._keep(error)
                continue
            except Exception as error:
                self._failed_at = time.monotonic()
                self._report_disk(error)
                return -1
            self._failed_at = None
            self.disk_bytes += self._parts.get(key, 0)
            return int(weight)
        return -1

    def close(self) -> None:
        super().close()
        for key, (value, _) in list(self._kept.items()):
            self.delete(key)
            self.put(key, value)
        self._layers.files = self._files

    def _excess(self) -> float:
        memory = self._layers.memory
        return float(memory.total_weight + memory.offset - memory.n)

    def _keep(self, error: PickleError) -> None:
        key, memory = error.key, self._layers.memory
        self._kept[key] = self._layers.in_memory[key], memory.weights[key]
        memory.offset += memory.weights[key]
        del memory[key]
        self._faults.report(
            "A value cannot be pickled, so it stays in host memory", error, key
        )

    def _report_disk(self, error: Exception) -> None:
        if isinstance(error, MaxSpillExceeded):
            error = OSError("distributed.worker.memory.max-spill has been reached")
        self._faults.report(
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
        return self.files[key]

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
