"""Route CuPy, Numba and PyTorch to RMM's current resource, whichever that is."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.runtime.allocators.cupy import CuPy
from dask_gpusetup.runtime.allocators.numba import Numba
from dask_gpusetup.runtime.allocators.torch import PyTorch
from dask_gpusetup.runtime.import_hook import ImportWatch

_ROUTES = {"cupy": CuPy(), "numba": Numba(), "torch": PyTorch()}
#: Not PyTorch: routed, it has no memory statistics, and cannot be routed again.
_AUTO = "cupy", "numba"


@contextmanager
def routing(libraries: Sequence[str] | str) -> Iterator[set[str]]:
    """Route ``libraries`` for a block. Yields the live set of those routed so far."""
    routed: set[str] = set()
    with ExitStack() as undo:
        if libraries == "auto":
            for library in _AUTO:
                _route_when_imported(library, routed, undo)
        else:
            for library in libraries:
                _route_now(library, undo)
                routed.add(library)
        yield routed


def _route_now(library: str, undo: ExitStack) -> None:
    try:
        _ROUTES[library].route(undo)
    except Exception as error:
        raise SetupError(
            f"{library} cannot be routed to the pool ({error})",
            "Install it with CUDA support and set the pool up before it uses the "
            "GPU, or leave it out of `libraries`",
        ) from error


def _route_when_imported(library: str, routed: set[str], undo: ExitStack) -> None:
    module = _ROUTES[library].module
    # Never block on this lock: its holder may be this thread, or may be waiting for an
    # import that this thread is making.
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

    # Watch RMM's adaptor too. If it is what imports the library, routing must wait
    # until the adaptor's own import has finished.
    undo.enter_context(ImportWatch([module, f"rmm.allocators.{library}"], route))
    route()
