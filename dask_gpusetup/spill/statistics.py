"""What a store holds, and what it has moved."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.utils import format_bytes


class OnDevice(NamedTuple):
    device_bytes: int
    limit: int | None


class Staying(NamedTuple):
    """The device bytes that cannot be spilled for one cause."""

    nbytes: int
    cause: str
    fix: str

    def describe(self) -> str:
        return f"{format_bytes(self.nbytes)} cannot be spilled, since {self.cause}"


@dataclass(frozen=True)
class SpillStatistics:
    """A snapshot. Sizes are of device data, in bytes, before any compression."""

    #: The current limit, or None if values spill only on demand.
    limit: int | None = None
    device_bytes: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0
    #: Page-locked host memory, in use or waiting to be used again.
    pinned_bytes: int = 0
    #: Copies from device to host, since the store was made.
    spill_count: int = 0
    spill_bytes: int = 0
    spill_seconds: float = 0.0
    #: Copies from host or disk to device.
    unspill_count: int = 0
    unspill_bytes: int = 0
    unspill_seconds: float = 0.0
    #: How long tasks have waited for those copies. The rest ran beside tasks.
    wait_seconds: float = 0.0
    #: Spills to the host or to disk that have failed.
    failures: int = 0
    #: The cause, while such failures keep a tier above its limit.
    failing: str | None = None
    #: `device_bytes` and `limit` are the sums of these, one for each of the GPUs.
    by_device: tuple[OnDevice, ...] = ()


class _InThread(threading.local):
    """One thread's part of some `Traffic`."""

    def __init__(self) -> None:
        self.seconds = 0.0
        #: Entered around each copy or wait that the thread makes.
        self.observer: Callable[[], AbstractContextManager[object]] = nullcontext


class Traffic:
    """Running totals of copies one way, or of waits. Each is an NVTX range too."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.nbytes = 0
        self.seconds = 0.0
        #: The bytes by the GPU's place in the worker's slot.
        self.by_gpu: Counter[int] = Counter()
        self.in_thread = _InThread()
        self._lock = threading.Lock()

    @contextmanager
    def record(self, nbytes: int, position: int = 0) -> Iterator[None]:
        nvtx = _nvtx()
        start = time.perf_counter()
        with (
            nvtx.annotate(self.name, domain="dask_gpusetup") if nvtx else nullcontext(),
            self.in_thread.observer(),
        ):
            yield
        seconds = time.perf_counter() - start
        self.in_thread.seconds += seconds
        with self._lock:
            self.seconds += seconds
            self.by_gpu[position] += nbytes
            self.count += 1
            self.nbytes += nbytes


@functools.cache
def _nvtx() -> Any:
    try:
        import nvtx
    except ImportError:
        return None
    return nvtx
