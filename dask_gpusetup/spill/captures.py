"""Knowing whether a thread of this process is capturing a CUDA graph.

A fence voids every open capture, and the driver cannot be asked whether there is one.
So the functions by which Python code begins and ends a capture are wrapped.
"""

from __future__ import annotations

import functools
import pkgutil
import threading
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


def is_open() -> bool:
    return bool(_open)


@contextmanager
def excluded(patience: float) -> Iterator[bool]:
    """Wait until no capture is open, and let none begin within the block.

    It gives False if one is still open after ``patience`` seconds, or is this thread's.
    """
    with _changed:
        if _open and threading.get_ident() not in _open:
            _changed.wait_for(lambda: not _open, patience)
        yield not _open


def wait() -> None:
    """Wait for open captures to end, before running code that might void them."""
    if _open:
        with excluded(PATIENCE):
            pass


def forget_own() -> None:
    """Stop waiting for this thread, whose task may have failed in mid-capture."""
    if _open:
        with _changed:
            del _open[threading.get_ident()]
            _changed.notify_all()


@contextmanager
def watching() -> Iterator[None]:
    """Within a block, follow the captures of each library, whenever it is imported."""
    with ExitStack() as undo:
        for module, names in _FUNCTIONS.items():
            undo.enter_context(
                on_import(module, functools.partial(_wrap, undo, *names))
            )
        yield


def _wrap(undo: ExitStack, path: str, begin: str, end: str) -> None:
    # A release that is laid out otherwise must still be importable.
    with suppress(AttributeError, ImportError, TypeError):
        owner = pkgutil.resolve_name(path)
        for name, wrapper in [(end, _ending), (begin, _beginning)]:
            original = getattr(owner, name)
            setattr(owner, name, functools.wraps(original)(wrapper(original)))
            undo.callback(setattr, owner, name, original)


def _beginning(function: Callable[..., Any]) -> Callable[..., Any]:
    def begin(*args: Any, **kwargs: Any) -> Any:
        with _changed:
            _open[threading.get_ident()] += 1
        return function(*args, **kwargs)

    return begin


def _ending(function: Callable[..., Any]) -> Callable[..., Any]:
    def end(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            with _changed:
                _open[threading.get_ident()] -= 1
                if _open[threading.get_ident()] <= 0:
                    forget_own()

    return end
