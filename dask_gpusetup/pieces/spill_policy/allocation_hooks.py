"""Hook the allocators of CuPy, Numba and RMM, to spill and retry when they run out.

PyTorch, JAX and TensorFlow offer no such hook. The hooks belong to the process, which
may have several workers, so they are set once and ask each worker in turn.

An allocator that other code sets later is hooked before the next task. One from
``cupy.cuda.using_allocator`` is not, nor is an RMM resource under a statistics adaptor.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime import allocators
from dask_gpusetup.runtime.allocators import cupy_hooks
from dask_gpusetup.runtime.allocators.rmm import layers
from dask_gpusetup.runtime.gate import current_ticket
from dask_gpusetup.runtime.import_hook import on_import
from dask_gpusetup.spill.faults import is_out_of_memory

#: Is given a GPU's ordinal and a number of bytes. Returns whether to try again.
Handler = Callable[[int, int], bool]
#: With one of these modules, a task may hold memory that no hook saw it allocate.
_UNSEEN = ("cudf", "jax", "tensorflow", "torch", "rmm.allocators.cupy")

_handlers: list[Handler] = []
_undo = ExitStack()
#: For each imported library, a function that sets its hook again if it was replaced.
_setters: list[Callable[[], None]] = []
_setting = threading.Lock()


@contextmanager
def asking(handler: Handler) -> Iterator[None]:
    """Within a block, call ``handler`` in each thread whose allocation has failed."""
    if not _handlers:
        _undo.callback(_setters.clear)
        _undo.enter_context(on_import("cupy", _hook_cupy))
        _undo.enter_context(on_import("numba.cuda", _hook_numba))
        _undo.enter_context(on_import("rmm", _hook_rmm))
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        if not _handlers:
            with _setting:
                _undo.close()


def renew() -> None:
    """Hook an allocator that other code has put in the place of a hooked one."""
    with _setting:
        for set_hook in _setters:
            set_hook()


def sees_every_allocation() -> bool:
    """Whether all device allocations of a task pass through `_allocate`."""
    is_imported = any(name in sys.modules for name in _UNSEEN)
    return not (is_imported or allocators.registered)


def _make_room(ordinal: int, nbytes: int) -> bool:
    return any(handler(ordinal, nbytes) for handler in _handlers.copy())


def _allocate(allocate: Callable[[int], Any], nbytes: int, gpu: Any) -> Any:
    if ticket := current_ticket.get():
        ticket.holds_memory = True
    while True:
        try:
            return allocate(nbytes)
        except Exception as error:
            if not (is_out_of_memory(error) and _make_room(gpu(), nbytes)):
                raise


def _hook_cupy() -> None:
    gpu = sys.modules["cupy"].cuda.runtime.getDevice
    with _setting:
        _undo.enter_context(cupy_hooks.hooked(0, functools.partial(_allocate, gpu=gpu)))
        _setters.append(cupy_hooks.renew)


def _hook_numba() -> None:
    manager = sys.modules["numba.cuda.cudadrv.driver"].NumbaCUDAMemoryManager
    original = manager.memalloc

    def memalloc(self: Any, size: int) -> Any:
        allocate = functools.partial(original, self)
        return _allocate(allocate, size, lambda: int(self.context.device.id))

    manager.memalloc = memalloc
    _undo.callback(setattr, manager, "memalloc", original)


def _hook_rmm() -> None:
    from dask_gpusetup.runtime.rmm_high_water import HighWaterMark  # It imports RMM.

    mr = sys.modules["rmm"].mr
    adaptor = mr.FailureCallbackResourceAdaptor

    class Retrying(adaptor):  # type: ignore[valid-type,misc]
        def __getattr__(self, name: str) -> Any:
            return getattr(self.upstream_mr, name)  # such as a pool's ``pool_size``

    def set_hook() -> None:
        for ordinal in driver.own_ordinals():
            top = mr.get_per_device_resource(ordinal)
            # `rmm.statistics` looks for its adaptor only at the top.
            if isinstance(top, Retrying | mr.StatisticsResourceAdaptor):
                continue
            if not any(isinstance(x, adaptor) for x in layers(top)):
                callback = functools.partial(_make_room, ordinal)
                hooked = Retrying(HighWaterMark(top), callback)
                mr.set_per_device_resource(ordinal, hooked)

    def unset_hook() -> None:
        for ordinal in driver.own_ordinals():
            if isinstance(top := mr.get_per_device_resource(ordinal), Retrying):
                mr.set_per_device_resource(ordinal, top.upstream_mr.upstream_mr)

    _keep_set(set_hook, unset_hook)


def _keep_set(set_hook: Callable[[], None], unset_hook: Callable[[], None]) -> None:
    with _setting:
        set_hook()
        _setters.append(set_hook)
        _undo.callback(unset_hook)
