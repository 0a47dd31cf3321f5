"""Build an RMM resource stack, and install it. Importing this imports RMM."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any, NamedTuple

import psutil
from dask.utils import format_bytes
from rmm import mr

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.allocators.rmm import driver_pool, layers

_NO_LIMIT = 2**62
_POOLS = (mr.PoolMemoryResource, mr.ArenaMemoryResource, mr.CudaAsyncMemoryResource)


class PoolSpec(NamedTuple):
    """The arguments of an `RMMPool`, with its sizes in bytes."""

    size: int
    maximum: int | None
    release_threshold: int | None
    kind: str
    managed: bool
    upstream: Callable[[], Any] | str | None
    log_directory: str | None
    track_allocations: bool
    statistics: bool
    #: A file in `log_directory`, to whose name RMM adds the GPU's ordinal.
    log_file: str | None = None


class _Counter(mr.LimitingResourceAdaptor):
    """Counts a stack's bytes and identifies it. A subclass, for weak references."""


class Stack:
    """A GPU's RMM resources, each wrapping the next. Libraries allocate from `top`."""

    def __init__(
        self, top: mr.DeviceMemoryResource, pool: PoolSpec, ordinal: int
    ) -> None:
        self.ordinal = ordinal
        self.top: mr.DeviceMemoryResource | None = top
        self.maximum = pool.maximum
        self.managed = pool.managed
        self._size = pool.size
        self._counter = weakref.ref(next(x for x in layers(top) if type(x) is _Counter))
        *_, base = layers(top)
        is_async = isinstance(base, mr.CudaAsyncMemoryResource)
        self._driver_pool = driver_pool(base) if is_async else None

    def allocated(self) -> int:
        counter = self._counter()
        return 0 if counter is None else counter.get_allocated_bytes()

    def reserved(self) -> int:
        if (counter := self._counter()) is None:
            return 0
        if self._driver_pool is not None:
            with driver.current_context(self.ordinal):
                return driver.reserved_by(self._driver_pool)
        for layer in layers(counter):
            if isinstance(layer, mr.PoolMemoryResource):
                return layer.pool_size()
        return max(self._size, self.allocated())

    def displaced_by(self) -> str | None:
        """Name the resource that other code has put in this stack's place, if any.

        One that only wraps the stack, to count or to log, does not displace it.
        """
        current = list(layers(mr.get_per_device_resource(self.ordinal)))
        if self._counter() in current:
            return None
        pools = (layer for layer in current if isinstance(layer, _POOLS))
        return type(next(pools, current[-1])).__name__

    def flush_log(self) -> None:
        for layer in layers(self.top):
            if isinstance(layer, mr.LoggingResourceAdaptor):
                layer.flush()

    def retain(self) -> None:
        """Hold the stack again, if other code has put it back after `release`."""
        self.top = self.top or self._counter()

    def release(self) -> None:
        """Let go of the stack. Its memory is freed once no buffer points into it."""
        self.flush_log()
        # RMM frees with its GPU current, unless that GPU's context is gone.
        with suppress(SetupError), driver.current_context(self.ordinal):
            self.top = None
        self.top = None


def build(
    pool: PoolSpec, device: Device, make_room: Callable[[int], bool], ordinal: int
) -> Stack:
    """Build a stack on ``device``, which is GPU ``ordinal`` of this process."""
    _check_no_other_pool(ordinal)
    # RMM ties each resource, and the name of a log, to the GPU that is current.
    with driver.current_context(ordinal):
        # On unified memory "free" leaves out the page cache, which would give way.
        is_bounded = not (pool.managed or device.unified_memory)
        if is_bounded and driver.free_memory() < pool.size:
            raise _does_not_fit(pool.size, device)
        try:
            if pool.upstream is None:
                _check_runtime_works(pool)
            top = _allocator(pool)
        except MemoryError as error:
            raise _does_not_fit(pool.size, device, f" (RMM: {error})") from None

        # Always there, as the cheapest count of the bytes in use.
        top = _Counter(top, pool.maximum or _NO_LIMIT)
        top = mr.FailureCallbackResourceAdaptor(top, make_room)
        if pool.log_file:
            top = mr.LoggingResourceAdaptor(top, pool.log_file)
        if pool.track_allocations:
            top = mr.TrackingResourceAdaptor(top)
        if pool.statistics:  # rmm.statistics looks only at the top.
            top = mr.StatisticsResourceAdaptor(top)
        return Stack(top, pool, ordinal)


def _check_runtime_works(pool: PoolSpec) -> None:
    # A pool reports any failure beneath it as a want of memory, and one that starts
    # empty would not fail before its first task.
    base = _base(pool)
    try:
        base.deallocate(base.allocate(1), 1)
    except (MemoryError, RuntimeError) as error:
        if "out_of_memory" in str(error):
            raise
        reason = re.search(r"cudaError\w+.*", str(error))
        raise SetupError(
            f"RMM cannot allocate {'managed' if pool.managed else 'any'} memory here "
            f"({reason[0] if reason else error})",
            f"Install the RMM for this driver's CUDA {driver.version()} "
            "(dask-gpusetup's extra `cu12` or `cu13`). Where the CUDA runtime cannot "
            "work, as on the simulator, give the pool an `upstream`",
        ) from None


def _allocator(pool: PoolSpec) -> mr.DeviceMemoryResource:
    if pool.kind == "async":
        return mr.CudaAsyncMemoryResource(pool.size, pool.release_threshold)
    base = _base(pool)
    if pool.kind == "pool":
        return mr.PoolMemoryResource(base, pool.size, pool.maximum)
    if pool.kind == "arena":
        return mr.ArenaMemoryResource(base, pool.size)
    return base


def _base(pool: PoolSpec) -> mr.DeviceMemoryResource:
    if pool.upstream is None:
        return mr.ManagedMemoryResource() if pool.managed else mr.CudaMemoryResource()
    make = pool.upstream
    base = (resolve_name(make) if isinstance(make, str) else make)()
    if not isinstance(base, mr.DeviceMemoryResource):
        raise SetupError(
            f"upstream returned {base!r}", "Have it return an RMM memory resource"
        )
    return base


def _check_no_other_pool(ordinal: int) -> None:
    # Another pool would stay reserved beside ours, and its buffers may be in use.
    for layer in layers(mr.get_per_device_resource(ordinal)):
        if isinstance(layer, _POOLS):
            raise SetupError(
                f"other code has already given this worker a {type(layer).__name__}",
                "Start the worker without that pool (dask-cuda's rmm_pool_size or "
                "rmm_async, or rmm.reinitialize), or drop this one",
            )
        if isinstance(layer, mr.LimitingResourceAdaptor) and (
            live := layer.get_allocated_bytes()
        ):
            raise SetupError(
                f"{format_bytes(live)} from RMM's present resource is still in use",
                "Release that and try again, or restart the workers first",
            )


def _does_not_fit(size: int, device: Device, detail: str = "") -> SetupError:
    holders = ", ".join(
        _process_name(pid) + (f" with {format_bytes(held)}" if held else "")
        for pid, held in nvml.memory_by_process(device).items()
        if held != 0
    )
    return SetupError(
        f"asked for {format_bytes(size)}, but {device} has "
        f"{format_bytes(driver.free_memory())} free of "
        f"{format_bytes(device.total_memory)}{detail}; the rest is held by "
        f"{holders or 'the driver, or by processes that NVML does not list'}",
        "Lower the size (--rmm-pool-size), free the GPU, or set --workers-per-gpu "
        "if workers share it",
    )


def _process_name(pid: int) -> str:
    if pid == os.getpid():
        return "this worker"
    with suppress(psutil.Error):
        return f"process {pid} ({psutil.Process(pid).name()})"
    return f"process {pid}"


@contextmanager
def installed(stack: Stack) -> Iterator[None]:
    """Within a block, make ``stack`` the resource of its GPU."""
    assert stack.top is not None
    before = mr.get_per_device_resource(stack.ordinal)
    mr.set_per_device_resource(stack.ordinal, stack.top)
    try:
        yield
    finally:
        # PyTorch stays routed, and frees into whichever resource is current by then.
        # A later pool must know of such tensors, so they are counted.
        counted = isinstance(before, mr.LimitingResourceAdaptor)
        if "rmm.allocators.torch" in sys.modules and not counted:
            before = mr.LimitingResourceAdaptor(before, _NO_LIMIT)
        if not stack.displaced_by():
            mr.set_per_device_resource(stack.ordinal, before)
