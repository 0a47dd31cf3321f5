"""Copies between a GPU and the host, and the memory at both ends of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class CopyError(RuntimeError):
    """The driver refused a call that moving data needs."""


class Copier:
    """Moves bytes between the host and one GPU, from any thread.

    ``ordinal`` is the GPU's number in this process. Nothing is loaded, and no context
    is made, before the first call.
    """

    def __init__(self, ordinal: int = 0) -> None:
        self.ordinal = ordinal
        self._driver: Any = None
        self._context: Any = None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU's primary context current, and put the caller's back after."""
        if self._context is None:
            from cuda.bindings import driver

            self._driver = driver
            self._call("cuInit", 0)
            (device,) = self._call("cuDeviceGet", self.ordinal)
            (self._context,) = self._call("cuDevicePrimaryCtxRetain", device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def wait(self) -> None:
        """Wait for the work on every stream of the GPU.

        The stream that wrote a value cannot be learnt from the value: CuPy names the
        stream of the thread that asks, and PyTorch and cuDF name none.
        """
        with self.current():
            self._call("cuCtxSynchronize")

    def to_host(self, target: memoryview, address: int) -> None:
        """Fill ``target`` from the device. Call `wait` first."""
        with self.current():
            self._require_local(address)
            self._call("cuMemcpyDtoH", target, address, target.nbytes)

    def to_device(self, address: int, source: memoryview) -> None:
        """Copy to the device; on return the bytes are there for every stream."""
        with self.current():
            # A stream-ordered allocator hands out memory that queued work still uses.
            self._call("cuCtxSynchronize")
            self._call("cuMemcpyHtoD", address, source, source.nbytes)
            # From pageable memory the copy returns once the bytes are staged.
            self._call("cuStreamSynchronize", 0)

    def free_memory(self) -> int:
        """The bytes of the GPU that no process holds."""
        with self.current():
            return int(self._call("cuMemGetInfo")[0])

    def allocate_pinned(self, nbytes: int) -> Memory:
        """Page-locked host memory."""
        with self.current():
            portable = self._driver.CU_MEMHOSTALLOC_PORTABLE
            (address,) = self._call("cuMemHostAlloc", nbytes, portable)
        return Memory(int(address), self._free, "cuMemFreeHost", address)

    def allocate_device(self, nbytes: int) -> Memory:
        """Device memory, straight from the driver."""
        with self.current():
            (address,) = self._call("cuMemAlloc", nbytes)
        return Memory(int(address), self._free, "cuMemFree", address)

    def _free(self, function: str, address: object) -> None:
        with self.current():
            self._call(function, address)

    def _require_local(self, address: int) -> None:
        attribute = self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = self._driver.cuPointerGetAttribute(attribute, address)
        if status == 0 and ordinal != self.ordinal:
            raise CopyError(
                f"the memory is on GPU {ordinal} of this process, and the worker's "
                f"own is GPU {self.ordinal}"
            )

    def _call(self, function: str, *args: object) -> list[Any]:
        status, *results = getattr(self._driver, function)(*args)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"{function} failed: out of memory")
        if status != 0:
            raise CopyError(f"{function} failed with {status.name}")
        return results


class Memory:
    """An address whose memory is freed, by ``free(*args)``, when this object dies."""

    __slots__ = ("__weakref__", "address")

    def __init__(self, address: int, free: Any, *args: object) -> None:
        self.address = address
        # At exit the driver may be gone already, and the process frees all anyway.
        weakref.finalize(self, free, *args).atexit = False  # type: ignore[misc]
