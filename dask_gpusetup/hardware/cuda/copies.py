"""Copies between the process's own GPUs and the host, and the memory at both ends."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver

#: Events and streams that are not in use, by device. They are never destroyed.
_idle_events: defaultdict[int, list[Any]] = defaultdict(list)
_idle_streams: defaultdict[int, list[Any]] = defaultdict(list)


class CopyError(RuntimeError):
    """The driver refused a call that moving data needs."""


class CaptureError(CopyError):
    """A stream is capturing a graph, and the call has voided that capture."""


class OutOfMemoryError(MemoryError):
    """The driver has no more memory to give."""


class Memory:
    """An address whose memory is freed, by ``free(*args)``, when this object dies."""

    __slots__ = ("__weakref__", "address")

    def __init__(self, address: int, free: Callable[..., object], *args: Any) -> None:
        self.address = address
        # At exit the driver may be gone already, and the process frees all anyway.
        weakref.finalize(self, free, *args).atexit = False


class _WorkerContext(threading.local):
    """Makes the worker's CUDA context current in the calling thread, for a block.

    It is `driver.current_context`, but raises `CopyError`, and only the outermost of
    nested blocks calls the driver.
    """

    _depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            # Store it only once entered: a finalizer may enter this object meanwhile.
            context = driver.current_context()
            try:
                context.__enter__()
            except SetupError as error:
                raise CopyError(error.cause) from None
            self._context = context
        self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        context = self._context
        self._depth -= 1
        if not self._depth:
            with suppress(SetupError):  # the block's own calls have said what is wrong
                context.__exit__(None, None, None)


worker_context = _WorkerContext()


def on_gpu(ordinal: int) -> AbstractContextManager[None]:
    """As `worker_context`, with one of the process's own GPUs current."""
    return worker_context if len(driver.own_ordinals()) == 1 else _switched(ordinal)


@contextmanager
def _switched(ordinal: int) -> Iterator[None]:
    # Switch even if an outer block chose this GPU: a library may have changed it since.
    with worker_context, ExitStack() as stack:
        try:
            stack.enter_context(driver.current_context(ordinal))
        except SetupError as error:
            raise CopyError(error.cause) from None
        try:
            yield
        finally:
            with suppress(SetupError):
                stack.close()


class ContextEvent:
    """An event after all the work queued so far on the process's own GPUs.

    It covers whole contexts, since a value does not tell which stream wrote it: CuPy
    names the stream of the thread that asks, and PyTorch and cuDF name none. It may
    even be a stream of another GPU, which copies to this one.
    """

    __slots__ = ("_events",)

    def __init__(self) -> None:
        self._events: list[tuple[int, Any]] = []
        for ordinal in driver.own_ordinals():
            with on_gpu(ordinal):
                self._record(ordinal)

    def _record(self, ordinal: int) -> None:
        if driver.can_record_contexts():
            self._events.append((ordinal, event := _take_event(ordinal)))
            _call("cuCtxRecordEvent", driver.primary_context(ordinal), event)
        else:
            _call("cuCtxSynchronize")

    def is_done(self) -> bool:
        with worker_context:
            states = [driver.api().cuEventQuery(event)[0] for _, event in self._events]
        if any(state.name == "CUDA_ERROR_NOT_READY" for state in states):
            return False
        self.wait()  # which raises any other error
        return True

    def wait(self) -> None:
        for _, event in self._events:
            _call("cuEventSynchronize", event)

    def __del__(self) -> None:
        for ordinal, event in self._events:
            _idle_events[ordinal].append(event)


class DefaultStreamEvent(ContextEvent):
    """An event after the work on the default stream, and on all blocking streams."""

    __slots__ = ()

    def _record(self, ordinal: int) -> None:
        self._events.append((ordinal, event := _take_event(ordinal)))
        _call("cuEventRecord", event, driver.api().CU_STREAM_LEGACY)


def _take_event(ordinal: int) -> Any:
    try:
        return _idle_events[ordinal].pop()
    except IndexError:
        flags = driver.api().CUevent_flags
        kind = flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
        return _call("cuEventCreate", kind)[0]


class Stream:
    """A non-blocking stream, borrowed for a block. Leaving it waits for the copies.

    Its copies wait neither for a task's kernels nor for another thread's copies.
    """

    __slots__ = ("_handle", "_idle")

    def __enter__(self) -> Stream:
        self._idle = _idle_streams[driver.current_ordinal()]
        try:
            self._handle = self._idle.pop()
        except IndexError:
            flag = driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING
            (self._handle,) = _call("cuStreamCreate", flag)
        return self

    def to_host(self, target: memoryview, address: int) -> None:
        _call("cuMemcpyDtoHAsync", target, address, target.nbytes, self._handle)

    def to_device(self, address: int, source: memoryview) -> None:
        _call("cuMemcpyHtoDAsync", address, source, source.nbytes, self._handle)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self._handle)

    def __exit__(self, *exc_info: object) -> None:
        self.wait()
        self._idle.append(self._handle)


def pin(address: int, nbytes: int) -> None:
    """Page-lock host memory, for all of the process's GPUs."""
    _call(
        "cuMemHostRegister", address, nbytes, driver.api().CU_MEMHOSTREGISTER_PORTABLE
    )


def unpin(ordinal: int, address: int) -> None:
    free_on(ordinal, _call, "cuMemHostUnregister", address)


def allocate_device(nbytes: int) -> Memory:
    """Memory on the current GPU, straight from the driver."""
    (address,) = _call("cuMemAlloc", nbytes)
    ordinal = driver.current_ordinal()
    return Memory(int(address), free_on, ordinal, _call, "cuMemFree", address)


def free_on(ordinal: int, free: Callable[..., object], *args: Any) -> None:
    """Call ``free`` with the GPU current that the memory is on."""
    # This fails only in a dead context, whose memory goes with the process.
    with suppress(CopyError), on_gpu(ordinal):
        free(*args)


def ordinal_of(address: int) -> int:
    """Return the GPU that an address is on, if that is one of the process's own."""
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    (ordinal,) = _call("cuPointerGetAttribute", attribute, address)
    if ordinal not in driver.own_ordinals():
        own = ", ".join(map(str, driver.own_ordinals()))
        raise CopyError(
            f"the memory is on GPU {ordinal} of this process, and the worker's own "
            f"is GPU {own}"
        )
    return int(ordinal)


def _call(function: str, *args: object) -> list[Any]:
    with worker_context:
        status, *results = getattr(driver.api(), function)(*args)
    if not status:
        return list(results)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemoryError(f"{function} failed: out of memory")
    kind = CaptureError if "STREAM_CAPTURE" in status.name else CopyError
    raise kind(f"{function} failed with {status.name}")
