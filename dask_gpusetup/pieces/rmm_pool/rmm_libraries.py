"""Route CuPy, Numba and PyTorch to RMM's current resource, whichever that is."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.import_hook import ImportWatch


def release_cupy_cache(libraries: Sequence[str] | str) -> None:
    """Give back the blocks that a CuPy about to be routed would never use again."""
    cupy = sys.modules.get("cupy")
    if cupy and (libraries == "auto" or "cupy" in libraries):
        for ordinal in driver.own_ordinals():
            # A CuPy that cannot reach the GPU has none.
            with suppress(RuntimeError), driver.current_context(ordinal):
                cupy.get_default_memory_pool().free_all_blocks()


def _route_cupy(undo: ExitStack) -> None:
    import cupy
    from rmm.allocators.cupy import rmm_cupy_allocator

    undo.callback(cupy.cuda.set_allocator, cupy.cuda.get_allocator())
    cupy.cuda.set_allocator(rmm_cupy_allocator)


def _route_numba(undo: ExitStack) -> None:
    from numba import cuda
    from numba.cuda.cudadrv import driver as cudadrv
    from rmm.allocators.numba import RMMNumbaManager

    # A context keeps the manager that it was made with, and UCX makes one early.
    contexts = [
        context
        for device in cudadrv.driver.devices.values()
        if (context := device.primary_context)
        and not isinstance(context.memory_manager, RMMNumbaManager)
    ]
    for context in contexts:
        manager = context.memory_manager
        if not isinstance(manager, cudadrv.NumbaCUDAMemoryManager):
            raise RuntimeError(f"Numba already allocates with {type(manager).__name__}")
        if manager.allocations:
            raise RuntimeError("Numba holds memory from its own allocator")
    for context in contexts:
        with driver.current_context():
            context.memory_manager.deallocations.clear()  # Numba frees lazily.
        context.memory_manager = RMMNumbaManager(context=context)
    undo.callback(setattr, cudadrv, "_memory_manager", cudadrv._memory_manager)
    cuda.set_memory_manager(RMMNumbaManager)


def _route_torch(undo: ExitStack) -> None:
    _change_torch_allocator()


@functools.cache
def _change_torch_allocator() -> None:
    """PyTorch takes one change, before it first uses the GPU, and keeps it for good."""
    import torch
    from rmm.allocators.torch import rmm_torch_allocator

    if rmm_torch_allocator is None:
        raise RuntimeError("this build of PyTorch cannot use the GPU")
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)


# Each library's module whose import means that it may allocate, and its router.
_ROUTES: dict[str, tuple[str, Callable[[ExitStack], None]]] = {
    "cupy": ("cupy", _route_cupy),
    "numba": ("numba.cuda", _route_numba),
    "torch": ("torch", _route_torch),
}


@contextmanager
def routing(libraries: Sequence[str] | str) -> Iterator[set[str]]:
    """Route ``libraries`` for a block. Yields the live set of those routed so far."""
    routed: set[str] = set()
    with ExitStack() as undo:
        if libraries == "auto":
            for library in _ROUTES:
                _route_when_imported(library, routed, undo)
        else:
            for library in libraries:
                _route_now(library, undo)
                routed.add(library)
        yield routed


def _route_now(library: str, undo: ExitStack) -> None:
    try:
        _ROUTES[library][1](undo)
    except Exception as error:
        raise SetupError(
            f"{library} cannot be routed to the pool ({error})",
            "Install it with CUDA support and set the pool up before it uses the "
            "GPU, or leave it out of `libraries`",
        ) from error


def _route_when_imported(library: str, routed: set[str], undo: ExitStack) -> None:
    module = _ROUTES[library][0]
    # Not waited for: the holder is this thread, or needs an import that it is making.
    attempt = threading.Lock()

    def route() -> None:
        if library in routed or module not in sys.modules:
            return
        if not attempt.acquire(blocking=False):
            return
        try:
            _route_now(library, undo)
        except SetupError as error:
            # The import that led here is the user's, and must not fail.
            logger.warning("%s", error)
        else:
            routed.add(library)
        finally:
            attempt.release()

    # RMM's adaptor imports the library, and is only half there at that moment.
    undo.enter_context(ImportWatch([module, f"rmm.allocators.{library}"], route))
    route()
