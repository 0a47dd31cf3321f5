"""Learn when CuPy's pool grows, and when it has much idle, while a task runs.

PyTorch reports neither, and cannot ask for room. So PyTorch is capped at all that CuPy
does not hold, and that cap has to follow CuPy's pool.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy

#: ``cudaErrorMemoryAllocation``, after which the pool frees what it can and retries.
_NO_MEMORY = 2


class Growth(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """In a ``with`` block, CuPy's pool calls ``may_grow`` before each ``cudaMalloc``.

    By then the pool's ``total_bytes`` includes the new bytes. Like any CuPy memory
    hook, it acts only in the thread that entered it.
    """

    name = "gpusetup-growth"

    def __init__(self, may_grow: Callable[[int], bool]) -> None:
        self._may_grow = may_grow

    def alloc_preprocess(self, *, device_id: int, **_: Any) -> None:
        if not self._may_grow(device_id):
            raise cupy.cuda.runtime.CUDARuntimeError(_NO_MEMORY)


class Frees(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """Within `watching`, calls back each time that the thread has freed ``nbytes``."""

    name = "gpusetup-frees"

    def __init__(self, nbytes: float, callback: Callable[[], None]) -> None:
        self._nbytes = nbytes
        self._callback = callback
        self._freed = 0
        self._thread = threading.get_ident()
        self._is_collecting = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        gc.callbacks.append(self._on_collection)
        try:
            with self:
                yield
        finally:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: object) -> None:
        if threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def free_postprocess(self, *, mem_size: int, **_: Any) -> None:
        self._freed += mem_size
        # The collector may have interrupted code that holds the pool's own lock, and
        # a graph that is being captured still uses the memory.
        if self._freed < self._nbytes or self._is_collecting:
            return
        if not cupy.cuda.get_current_stream().is_capturing():
            self._freed = 0
            self._callback()
