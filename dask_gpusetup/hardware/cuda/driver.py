"""The CUDA driver API in this process.

The process's *own* GPUs are those of its worker, as opposed to peers that it can also
see. A *bare* UUID is one without the prefix ``GPU-`` or ``MIG-``.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda.fixes import fix_for

# The worker's GPU is first in CUDA_VISIBLE_DEVICES, unless `move_to` is called.
_own_ordinal = 0
_own_count = 1
# Each retained primary context by ordinal, and its first ID. A reset changes the ID.
_contexts: dict[int, tuple[Any, int | None]] = {}
# Errors with these words in their names say nothing of a context's health.
_HARMLESS = ("OUT_OF_MEMORY", "NOT_SUPPORTED", "DEINITIALIZED", "CAPTURE")

#: What `context_fault` returns for a context that has been reset.
RESET = "CUDA_ERROR_CONTEXT_IS_DESTROYED"
_GONE = (RESET, "CUDA_ERROR_INVALID_CONTEXT")


class _Thread(threading.local):
    #: The GPU of the innermost `current_context` block.
    ordinal: int | None = None


_thread = _Thread()


@functools.cache
def api() -> Any:
    """The ``cuda.bindings.driver`` module, which is slow to import and Linux only."""
    from cuda.bindings import driver

    return driver


def call(function: str, *args: Any) -> Any:
    """Call the driver and return its results, raising `SetupError` on failure."""
    status, *results = getattr(api(), function)(*args)
    if status:
        fix = fix_for(status.name, started_on)
        raise SetupError(f"{function} failed with {status.name}", fix)
    return results[0] if len(results) == 1 else tuple(results)


def started_on() -> list[str] | None:
    """The bare UUIDs of the devices that CUDA has here, the process's own first.

    ``None`` if CUDA has not started, so that ``CUDA_VISIBLE_DEVICES`` can still change.
    Asking does not start it.
    """
    if sys.platform != "linux":
        return None
    # Not through the bindings, which raise on the toolkit's stub of the driver.
    try:
        loaded = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    if loaded.cuDeviceGetCount(ctypes.byref(found := ctypes.c_int())):
        return None
    count = found.value
    ordinals = [*range(_own_ordinal, count), *range(_own_ordinal)]
    return [_uuid(call("cuDeviceGet", ordinal)) for ordinal in ordinals]


def version() -> str:
    """The newest CUDA that the driver supports, such as ``"12.8"``."""
    number = call("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def own_ordinal() -> int:
    return _own_ordinal


def own_ordinals() -> range:
    """The ordinals of all of the process's own GPUs, from `own_ordinal` on."""
    return range(_own_ordinal, _own_ordinal + _own_count)


def current_ordinal() -> int:
    """The GPU of this thread's innermost `current_context`, or else `own_ordinal`."""
    ordinal = _thread.ordinal
    return _own_ordinal if ordinal is None else ordinal


def set_own_count(count: int) -> None:
    """Make this many of the visible GPUs the process's own."""
    global _own_count
    _own_count = max(1, count)


def is_unused() -> bool:
    """Whether CUDA, which has started, has no context on any device yet."""
    devices = (call("cuDeviceGet", i) for i in range(call("cuDeviceGetCount")))
    return not any(call("cuDevicePrimaryCtxGetState", d)[1] for d in devices)


def move_to(bare_uuid: str) -> Callable[[], None]:
    """Make another visible device the process's own. `is_unused` must be true.

    It becomes this thread's current device. Returns a function that undoes it all.
    """
    global _own_ordinal
    ordinal = _own_ordinal = (started_on() or []).index(bare_uuid)

    def move_back() -> None:
        global _own_ordinal
        call("cuCtxSetCurrent", api().CUcontext(0))
        _contexts.clear()
        # A library that has used the context has retained it too, and keeps it.
        call("cuDevicePrimaryCtxRelease", call("cuDeviceGet", ordinal))
        _own_ordinal = 0

    try:
        bind_thread()
    except SetupError:
        _own_ordinal = 0
        raise
    return move_back


def bind_thread() -> None:
    """Make the process's own device this thread's current one."""
    call("cuCtxSetCurrent", primary_context())


def _uuid(device: Any) -> str:
    # Only version 2 tells MIG instances apart. CUDA 13 gave it the plain name.
    versioned = hasattr(api(), "cuDeviceGetUuid_v2")
    found = call("cuDeviceGetUuid_v2" if versioned else "cuDeviceGetUuid", device)
    return str(uuid.UUID(bytes=bytes(found.bytes)))


def primary_context(ordinal: int | None = None) -> Any:
    """Start CUDA, and return the context that libraries share on a GPU.

    Here and below, an ``ordinal`` of None means `current_ordinal`.
    The context is not released: that would free memory that others may point to.
    """
    ordinal = current_ordinal() if ordinal is None else ordinal
    if ordinal not in _contexts:
        call("cuInit", 0)
        context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        _contexts[ordinal] = context, _id_of(context)
    return _contexts[ordinal][0]


def create_contexts() -> None:
    for ordinal in own_ordinals():
        primary_context(ordinal)


def _id_of(context: Any) -> int | None:
    try:
        status, found = api().cuCtxGetId(context)
    except RuntimeError:  # A driver older than CUDA 12 lacks the function.
        return None
    return None if status else int(found)


def was_reset(ordinal: int | None = None) -> bool:
    """Whether a GPU's context has a new ID, or is gone. ``None`` checks them all."""
    for at, (context, first_id) in list(_contexts.items()):
        if first_id is not None and ordinal in (None, at):
            status, found = api().cuCtxGetId(context)
            if status.name in _GONE if status else int(found) != first_id:
                return True
    return False


def context_fault(
    ordinals: Iterable[int] | None = None, *, wait: bool = False
) -> str | None:
    """Return the error that has made an own GPU's context useless, or ``None``.

    This creates no context, waits for no kernel and disturbs no graph capture, so it
    may miss a fault that no call has met yet. With ``wait`` it misses none, but lasts
    as long as all queued work, and voids a capture in any thread.
    """
    for ordinal in own_ordinals() if ordinals is None else ordinals:
        try:
            if not _has_context(ordinal):
                continue
            if was_reset(ordinal):
                return RESET
            with current_context(ordinal):
                call("cuCtxSynchronize" if wait else "cuMemGetInfo")
        except SetupError as error:
            name = error.cause.rpartition(" ")[2]  # as `call` has written it
            if not any(harmless in name for harmless in _HARMLESS):
                return RESET if name in _GONE else name
    return None


@functools.cache
def can_record_contexts() -> bool:
    """Whether the driver has ``cuCtxRecordEvent``, which came with CUDA 12.5."""
    return int(call("cuDriverGetVersion")) >= 12050


def is_idle() -> bool | None:
    """Whether all work on the own GPUs has ended well. ``None`` before CUDA 12.5.

    This creates no context and waits for no kernel, but voids a graph capture.
    """
    try:
        for ordinal in filter(_has_context, own_ordinals()):
            if not can_record_contexts():
                return None
            with current_context(ordinal):
                flags = api().CUevent_flags.CU_EVENT_DISABLE_TIMING
                event = call("cuEventCreate", flags)
                call("cuCtxRecordEvent", primary_context(ordinal), event)
                # Even an idle GPU takes some microseconds to reach the event.
                is_done = not all(api().cuEventQuery(event)[0] for _ in range(50))
                call("cuEventDestroy", event)
            if not is_done:
                return False
    except SetupError:
        return False
    return True


def _has_context(ordinal: int) -> bool:
    if ordinal in _contexts:
        return True
    if not started_on():
        return False
    return bool(call("cuDevicePrimaryCtxGetState", call("cuDeviceGet", ordinal))[1])


@contextmanager
def current_context(ordinal: int | None = None) -> Iterator[None]:
    """Make a GPU's primary context current in this thread for a block.

    The thread's capture mode is relaxed meanwhile. Otherwise an allocation or a query
    here would void a graph capture in another thread.
    """
    call("cuCtxPushCurrent", primary_context(ordinal))
    # The result is not checked: in a dead context, the block's own calls say so.
    exchange = api().cuThreadExchangeStreamCaptureMode
    failed, mode = exchange(api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    outer = _thread.ordinal
    _thread.ordinal = outer if ordinal is None else ordinal
    try:
        yield
    finally:
        _thread.ordinal = outer
        if not failed:
            exchange(mode)
        call("cuCtxPopCurrent")


def context_uuid(ordinal: int | None = None) -> str:
    """The bare UUID of the device that a primary context is really on."""
    with current_context(ordinal):
        return _uuid(call("cuCtxGetDevice"))


def free_memory(ordinal: int | None = None) -> int:
    """Bytes that can still be allocated on a GPU."""
    with current_context(ordinal):
        free, _total = call("cuMemGetInfo")
    return int(free)


def pool_of(pointer: int) -> Any:
    """The driver's pool that a stream-ordered allocation came from."""
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
    return call("cuPointerGetAttribute", attribute, pointer)


def reserved_by(pool: Any) -> int:
    """Bytes that one of the driver's pools has taken from the device."""
    attribute = api().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    with current_context():
        return int(call("cuMemPoolGetAttribute", pool, attribute))
