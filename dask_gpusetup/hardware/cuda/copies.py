"""Copies between the process's own GPU and the host, and the memory at both ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver


class CopyError(RuntimeError):
    """The driver refused a call that moving data needs."""


class Memory:
    """An address whose memory is freed, by ``free(*args)``, when this object dies."""

    __slots__ = ("__weakref__", "address")

    def __init__(self, address: int, free: Callable[..., object], *args: Any) -> None:
        self.address = address
        # At exit the driver may be gone already, and the process frees all anyway.
        weakref.finalize(self, free, *args).atexit = False


def wait() -> None:
    """Wait for the work on every stream of the GPU.

    The stream that wrote a value cannot be learnt from the value: CuPy names the
    stream of the thread that asks, and PyTorch and cuDF name none.
    """
    _call("cuCtxSynchronize")


def to_host(target: memoryview, address: int) -> None:
    """Fill ``target`` from the device. Call `wait` first."""
    _require_own(address)
    _call("cuMemcpyDtoH", target, address, target.nbytes)


def to_device(address: int, source: memoryview) -> None:
    """Copy to the device. On return the bytes are there for every stream."""
    # A stream-ordered allocator hands out memory that queued work may still use.
    wait()
    _call("cuMemcpyHtoD", address, source, source.nbytes)
    # From pageable memory the copy returns as soon as the bytes are staged.
    _call("cuStreamSynchronize", 0)


def allocate_pinned(nbytes: int) -> Memory:
    """Page-locked host memory."""
    (address,) = _call("cuMemHostAlloc", nbytes, driver.api().CU_MEMHOSTALLOC_PORTABLE)
    return Memory(int(address), _call, "cuMemFreeHost", address)


def allocate_device(nbytes: int) -> Memory:
    """Device memory, straight from the driver."""
    (address,) = _call("cuMemAlloc", nbytes)
    return Memory(int(address), _call, "cuMemFree", address)


def _require_own(address: int) -> None:
    # It would come back on another GPU than the one that its user put it on.
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    (ordinal,) = _call("cuPointerGetAttribute", attribute, address)
    if ordinal != driver.own_ordinal():
        raise CopyError(
            f"the memory is on GPU {ordinal} of this process, and the worker's own "
            f"is GPU {driver.own_ordinal()}"
        )


def _call(function: str, *args: object) -> list[Any]:
    try:
        with driver.current_context():
            status, *results = getattr(driver.api(), function)(*args)
    except SetupError as error:
        raise CopyError(error.cause) from None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError(f"{function} failed: out of memory")
    if status:
        raise CopyError(f"{function} failed with {status.name}")
    return list(results)
