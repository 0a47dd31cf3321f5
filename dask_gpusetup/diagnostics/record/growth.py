"""The most device memory that a task allocates at once, temporaries included.

A GPU's work is queued, so on the host a temporary may live for microseconds, and no
sampling would see it. CuPy and Numba tell of each allocation in the thread that makes
it, and are counted exactly here. The other libraries keep one high-water mark for the
process, which other running tasks raise and background spills lower. A task that uses
several libraries gets their sum.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from dask_gpusetup.diagnostics.record.high_water import HighWater, Rise
from dask_gpusetup.runtime.import_hook import on_import

if TYPE_CHECKING:
    from dask_gpusetup.spill.device_store import DeviceStore


class _Thread(threading.local):
    growth: Growth | None = None


_thread = _Thread()
# These belong to the process, which may have several workers.
_high_water = HighWater()
_watchers: list[object] = []
_undo = ExitStack()


class Growth:
    """Measures a ``with`` block, and leaves the bytes by GPU ordinal in `peaks`.

    It raises nothing of its own: a task's outcome does not depend on it.
    """

    def __init__(self, ordinals: Sequence[int], store: DeviceStore | None) -> None:
        self.peaks: dict[int, int] = defaultdict(int)
        self._store = store
        self._rise = Rise(ordinals)
        self._used: dict[int, int] = defaultdict(int)
        #: The GPU and the size of each live allocation that the block has made.
        self._live: dict[object, tuple[int, int]] = {}
        self._cupy_hook: Any = None

    def __enter__(self) -> None:
        _thread.growth = self
        self.hook_cupy()
        self._stored_before = self._stored()
        if self._store is not None:
            self._store.tasks.waits.in_thread.observer = self._making_room
        _high_water.begin(self._rise)

    def __exit__(self, *exc_info: object) -> None:
        _thread.growth = None
        if self._cupy_hook is not None:
            with suppress(Exception):
                self._cupy_hook.__exit__()
        self._cupy_hook = None
        self._live.clear()
        if self._store is not None:
            self._store.tasks.waits.in_thread.observer = nullcontext
        for ordinal, risen in _high_water.end(self._rise).items():
            # What the store has gained meanwhile belongs to other tasks.
            gained = self._stored()[ordinal] - self._stored_before[ordinal]
            self.peaks[ordinal] += max(0, risen - max(0, gained))

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        """Ignore what is spilled to make room, which would offset the task's growth."""
        before = self._stored()
        with _high_water.leaving_out(self._rise):
            yield
        for ordinal, nbytes in self._stored().items():
            if (spilled := before[ordinal] - nbytes) > 0:
                self._stored_before[ordinal] -= spilled

    def _stored(self) -> dict[int, int]:
        gpus = () if self._store is None else self._store.tier.accounts
        return defaultdict(int, {gpu.ordinal: gpu.nbytes for gpu in gpus})

    def allocated(self, name: object, ordinal: int, nbytes: int) -> None:
        self.freed(name)  # If the address is reused, another thread has freed it.
        self._live[name] = ordinal, nbytes
        used = self._used[ordinal] = self._used[ordinal] + nbytes
        if used > self.peaks[ordinal]:
            self.peaks[ordinal] = used

    def freed(self, name: object) -> None:
        if found := self._live.pop(name, None):
            self._used[found[0]] -= found[1]

    def hook_cupy(self) -> None:
        if self._cupy_hook is None and (cupy := sys.modules.get("cupy")):
            with suppress(Exception):  # Another thread may still be importing it.
                self._cupy_hook = _cupy_hook_type(cupy)(self).__enter__()


@contextmanager
def watching_libraries() -> Iterator[None]:
    """Within a block, let `Growth` see libraries, whenever they are imported."""
    if not _watchers:
        _undo.callback(_high_water.close)
        _undo.enter_context(on_import("cupy", _hook_importing_task))
        _undo.enter_context(on_import("numba.cuda", _hook_numba))
    _watchers.append(None)
    try:
        yield
    finally:
        _watchers.pop()
        if not _watchers:
            _undo.close()


def _hook_importing_task() -> None:
    if _thread.growth:
        _thread.growth.hook_cupy()


@functools.cache
def _cupy_hook_type(cupy: Any) -> Any:
    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "dask-gpusetup"

        def __init__(self, growth: Growth) -> None:
            self._growth = growth

        def malloc_postprocess(
            self, device_id: int, mem_size: int, mem_ptr: int, **_: Any
        ) -> None:
            if mem_ptr:  # It is also called after a failure.
                self._growth.allocated(mem_ptr, device_id, mem_size)

        def free_postprocess(self, mem_ptr: int, **_: Any) -> None:
            self._growth.freed(mem_ptr)

    return Hook


def _hook_numba() -> None:
    cudadrv: Any = sys.modules.get("numba.cuda.cudadrv.driver")
    original = getattr(getattr(cudadrv, "Context", None), "memalloc", None)
    if original is None:  # as under Numba's own simulator of CUDA
        return

    def memalloc(context: Any, bytesize: int) -> Any:
        pointer = original(context, bytesize)
        # With RMM's manager, the bytes are in RMM's high-water mark.
        is_own = isinstance(context.memory_manager, cudadrv.NumbaCUDAMemoryManager)
        if is_own and (growth := _thread.growth):
            with suppress(Exception):
                name = weakref.ref(pointer.owner, growth.freed)
                growth.allocated(name, int(context.device.id), int(bytesize))
        return pointer

    cudadrv.Context.memalloc = memalloc
    _undo.callback(setattr, cudadrv.Context, "memalloc", original)
