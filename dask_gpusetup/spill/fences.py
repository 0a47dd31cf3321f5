"""Fences: CUDA events that mark the end of the work queued so far, on all streams.

A copy waits for its value's fence, and so need not wait for later kernels. Recording a
fence invalidates, or *voids*, any CUDA graph capture that is open.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from contextlib import suppress

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.cuda.copies import (
    CaptureError,
    ContextEvent,
    CopyError,
    DefaultStreamEvent,
)
from dask_gpusetup.spill import captures

_numbers = itertools.count()
_creating = threading.Lock()
_upcoming: Fence | None = None
#: Whether a fence has met a capture that `captures` knew nothing of.
_has_hidden_captures = False
#: These capture graphs in compiled code, without being asked to.
_CAPTURING_LIBRARIES = ("jax", "tensorflow")


class Fence:
    """Covers all the work that was queued before `upcoming` returned it.

    Its event is recorded as soon as no capture is in the way, and at the latest when it
    is waited for. The later that is, the more unrelated work it covers too.
    """

    __slots__ = ("_event", "_has_passed", "number")

    def __init__(self) -> None:
        #: Waiting for a fence also satisfies every fence with a lower number.
        self.number = next(_numbers)
        self._event: ContextEvent | None = None
        self._has_passed = False

    def wait(self) -> None:
        """Block until the work is done. Raises `CopyError` if the GPU has failed."""
        if not self._has_passed:
            self._recorded().wait()
            self._has_passed = True

    def wait_for_default_stream(self, patience: float = 0) -> None:
        """As `wait`, but give non-blocking streams no more than ``patience`` seconds.

        Those may be running a collective that cannot end until this thread goes on.
        """
        if self._has_passed or (event := self._recorded()).is_done():
            return
        deadline = time.monotonic() + patience
        with captures.excluded(captures.PATIENCE):
            default_stream = DefaultStreamEvent()
        # Either may end first, and the driver has no call that waits for one of two.
        while not event.is_done():
            if default_stream.is_done() and time.monotonic() >= deadline:
                return
            time.sleep(0.001)

    def _recorded(self) -> ContextEvent:
        deadline = time.monotonic() + captures.PATIENCE
        while self._event is None:
            try:
                with captures.excluded(captures.PATIENCE):
                    self._record()
            except CaptureError:
                if captures.is_open() or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)  # nothing tells when a hidden capture ends
        return self._event

    def _record(self) -> None:
        global _upcoming, _has_hidden_captures
        if self._event is not None:
            return
        if _upcoming is self:
            _upcoming = None
        try:
            self._event = ContextEvent()
        except CaptureError:
            if not (_has_hidden_captures or captures.is_open()):
                _has_hidden_captures = True
                logger.warning(
                    "Spilling has voided a graph capture that was begun in compiled "
                    "code. It now avoids that where it can, and best with one thread "
                    "for each worker (--nthreads 1)."
                )
            raise


#: For memory whose library orders its own copies. No fence ever replaces it.
NEEDLESS = Fence()
NEEDLESS.number, NEEDLESS._has_passed = sys.maxsize, True


def may_void_a_capture() -> bool:
    """Whether compiled code may be capturing a graph, unseen by `captures`."""
    return _has_hidden_captures or any(n in sys.modules for n in _CAPTURING_LIBRARIES)


def upcoming() -> Fence:
    """The fence for all work queued until now. This makes no call to the driver."""
    global _upcoming
    fence = _upcoming
    if fence is None:
        with _creating:  # so that numbers only ever rise
            fence = _upcoming = _upcoming or Fence()
    return fence


def record(*, is_alone: bool) -> None:
    """Record the upcoming fence, if there is one and that voids no capture.

    ``is_alone`` says that no task is running. An error is left for `Fence.wait`.
    """
    fence = _upcoming
    if fence is not None and (is_alone or not may_void_a_capture()):
        with suppress(CopyError, MemoryError), captures.excluded(0) as is_clear:
            if is_clear:
                fence._record()
