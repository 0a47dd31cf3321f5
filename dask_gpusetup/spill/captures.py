"""Knowing whether a thread of this process is capturing a CUDA graph.

Recording an event for a whole CUDA context, as spilling does, invalidates every open
capture. The driver cannot be asked whether there is one, so the functions by which
Python code begins and ends a capture are wrapped.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dask_gpusetup.runtime.import_hook import on_import

#: By module: a class or a module, and its functions that begin and end a capture.
_FUNCTIONS = {
    "cupy": ("cupy.cuda:Stream", "begin_capture", "end_capture"),
    "torch": ("torch.cuda:CUDAGraph", "capture_begin", "capture_end"),
    "cuda.bindings.driver": (
        "cuda.bindings.driver:",
        "cuStreamBeginCapture",
        "cuStreamEndCapture",
    ),
    "cuda.bindings.runtime": (
        "cuda.bindings.runtime:",
        "cudaStreamBeginCapture",
        "cudaStreamEndCapture",
    ),
}
#: How long to wait for a capture to end, in seconds. Its task may be waiting for us.
PATIENCE = 60.0

_changed = threading.Condition()
#: The number of open captures, by thread.
_open: Counter[int] = Counter()
#: For each thread that runs a task, the graphs that it has captured.
_graphs: dict[int, list[Graph]] = {}


class Graph:
    """A captured graph, which keeps the addresses of the arrays that it works on."""

    def __init__(self, module: str, arguments: tuple[Any, ...], result: Any) -> None:
        self._weak = weakref.ref(arguments[0]) if module == "torch" else None
        self._strong = result if module == "cupy" else None  # CuPy's has no weakref

    def is_alive(self) -> bool:
        """Whether other code still has the graph. Always true of a raw CUDA handle."""
        if self._weak is not None:
            return self._weak() is not None
        return self._strong is None or sys.getrefcount(self._strong) > 2


def is_open() -> bool:
    return bool(_open)


@contextmanager
def excluded(patience: float) -> Iterator[bool]:
    """Wait until no capture is open, and let none begin within the block.

    Yield False if a capture is this thread's own, or outlasts ``patience`` seconds.
    """
    with _changed:
        if _open and threading.get_ident() not in _open:
            _changed.wait_for(lambda: not _open, patience)
        yield not _open


def wait() -> None:
    """Wait for open captures to end, before running code that might break them."""
    if _open:
        with excluded(PATIENCE):
            pass


@contextmanager
def in_task() -> Iterator[list[Graph]]:
    """For a task's thread: yield the list of the graphs that a block captures."""
    thread = threading.get_ident()
    graphs = _graphs[thread] = []
    try:
        yield graphs
    finally:
        del _graphs[thread]
        if thread in _open:  # the task has failed in mid-capture
            _count(-_open[thread])


def _count(change: int) -> None:
    thread = threading.get_ident()
    with _changed:
        _open[thread] += change
        if _open[thread] <= 0:
            del _open[thread]
            _changed.notify_all()


@contextmanager
def watching() -> Iterator[None]:
    """Within a block, follow the captures of each library, whenever it is imported."""
    with ExitStack() as undo:
        for module, names in _FUNCTIONS.items():
            undo.enter_context(
                on_import(module, functools.partial(_wrap, undo, module, *names))
            )
        yield


def _wrap(undo: ExitStack, module: str, path: str, begin: str, end: str) -> None:
    # A version of the library that lacks these functions must still be importable.
    with suppress(AttributeError, ImportError, TypeError):
        owner = pkgutil.resolve_name(path)
        ending = functools.partial(_ending, module)
        wrappers: list[tuple[str, Any]] = [(end, ending), (begin, _beginning)]
        for name, wrapper in wrappers:
            original = getattr(owner, name)
            setattr(owner, name, functools.wraps(original)(wrapper(original)))
            undo.callback(setattr, owner, name, original)


def _beginning(function: Callable[..., Any]) -> Callable[..., Any]:
    def begin(*args: Any, **kwargs: Any) -> Any:
        _count(+1)
        has_begun = False
        try:
            result = function(*args, **kwargs)
            # `cuda.bindings` returns a status, where the others raise.
            has_begun = not (type(result) is tuple and result[0])
            return result
        finally:
            if not has_begun:
                _count(-1)

    return begin


def _ending(module: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def end(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
        finally:
            _count(-1)
        if (graphs := _graphs.get(threading.get_ident())) is not None:
            graphs.append(Graph(module, args, result))
        return result

    return end
