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
