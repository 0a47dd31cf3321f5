"""Hooks around each of CuPy's allocations.

CuPy has one allocator for the process, so all pieces share one wrapper around it.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dask_gpusetup.runtime.hook_list import HookList

Allocate = Callable[[int], Any]
#: Returns ``allocate(nbytes)``.
Hook = Callable[[Allocate, int], Any]


class _Wrapper:
    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate
        #: The pool, for code that finds it through the allocator.
        self.__self__ = getattr(allocate, "__self__", None)

    def __call__(self, nbytes: int) -> Any:
        allocate = self.allocate
        for hook in _hooks.inner_first:
            allocate = functools.partial(hook, allocate)
        return allocate(nbytes)


@contextmanager
def hooked(position: int, hook: Hook) -> Iterator[None]:
    """Within a block, allocate through ``hook``. A lower position is further outside.

    CuPy must have been imported.
    """
    undo = ExitStack()
    with _lock:
        undo.enter_context(_hooks.adding(position, hook))
    try:
        renew()
        yield
    finally:
        with _lock:
            undo.close()


def renew() -> None:
    """Wrap CuPy's allocator again, if other code has replaced the wrapper."""
    with _lock:
        if _hooks.inner_first:
            cuda = sys.modules["cupy"].cuda
            current = cuda.get_allocator()
            # RMM has hooks and a maximum of its own.
            is_rmm = getattr(current, "__module__", None) == "rmm.allocators.cupy"
            if type(current) is not _Wrapper and not is_rmm:
                cuda.set_allocator(_Wrapper(current))


@contextmanager
def _unwrapping() -> Iterator[None]:
    cuda = sys.modules["cupy"].cuda
    try:
        yield
    finally:
        if type(current := cuda.get_allocator()) is _Wrapper:
            cuda.set_allocator(current.allocate)


_lock = threading.Lock()
_hooks: HookList[Hook] = HookList(_unwrapping)
