"""When queued work happens, which calls wait for it, and what a fault leaves behind.

No fact depends on how fast the host is. One that a call waits looks at the bytes of a
`SHORT` kernel. One that it does not wait leaves a `LONG` kernel running, which ends
with the fact's process.
"""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.gpu.driver_facts import NotHere, fact
from tests.gpu.kernels import ILLEGAL_ADDRESS, queue_kernel
from tests.simulator.calls import (
    MiB,
    allocate,
    cu,
    error,
    host_function,
    in_fork,
    ok,
    pinned,
    read,
    read_on,
    side_stream,
    use_gpu,
)

SHORT, LONG = 0.03, 10
OLD, NEW = b"old!", b"new!"


def start():
    """Start CUDA and load the kernel. Returns the address of `OLD` on the device."""
    use_gpu()
    queue_kernel(writes={(pointer := allocate(len(OLD))): OLD})
    ok(cu.cuCtxSynchronize())
    return pointer


def blocking_stream():
    return ok(cu.cuStreamCreate(0))


def event_on(stream):
    ok(cu.cuEventRecord(event := ok(cu.cuEventCreate(0)), stream))
    return event


def is_busy(stream):
    return error(cu.cuStreamQuery(stream)) == "NOT_READY"


def in_thread(function, *args):
    context = ok(cu.cuCtxGetCurrent())
    with ThreadPoolExecutor(1, "", cu.cuCtxSetCurrent, [context]) as other:
        return other.submit(function, *args).result()


@fact
def a_running_kernel_is_not_ready_and_has_not_written():
    pointer, stream, reader = start(), side_stream(), side_stream()
    before = event_on(stream)
    queue_kernel(LONG, {pointer: NEW}, stream=stream)
    after = event_on(stream)
    ok(cu.cuEventSynchronize(before))
    assert read(pointer, 4) == read_on(reader, pointer, 4) == OLD
    assert error(cu.cuEventQuery(after)) == "NOT_READY"
    assert error(cu.cuEventElapsedTime(before, after)) == "NOT_READY"
    assert is_busy(stream)


@fact
def each_kind_of_wait_brings_a_kernels_bytes():
    def poll():
        while is_busy(stream):
            pass

    def record_context():
        ok(cu.cuCtxRecordEvent(context, event := ok(cu.cuEventCreate(0))))
        ok(cu.cuEventSynchronize(event))

    def destroy():
        ok(cu.cuStreamDestroy(stream))
        ok(cu.cuCtxSynchronize())

    pointer, stream, reader = start(), side_stream(), side_stream()
    context = ok(cu.cuCtxGetCurrent())
    waits = [
        poll,
        record_context,
        lambda: ok(cu.cuStreamSynchronize(stream)),
        lambda: ok(cu.cuEventSynchronize(event_on(stream))),
        lambda: ok(cu.cuStreamWaitEvent(reader, event_on(stream), 0)),
        lambda: ok(cu.cuCtxWaitEvent(context, event_on(stream))),
        lambda: in_thread(lambda: ok(cu.cuCtxSynchronize())),
        destroy,
    ]
    for number, wait in enumerate(waits):
        queue_kernel(SHORT, {pointer: bytes([number])}, stream=stream)
        wait()
        assert read_on(reader, pointer, 1)[0] == number, number


@fact
def a_wait_is_for_the_record_that_came_before_it():
    pointer, stream, reader = start(), side_stream(), side_stream()
    queue_kernel(SHORT, {pointer: NEW}, stream=stream)
    ok(cu.cuStreamWaitEvent(reader, event := event_on(stream), 0))
    queue_kernel(LONG, stream=stream)
    ok(cu.cuEventRecord(event, stream))
    assert read_on(reader, pointer, 4) == NEW
    assert is_busy(stream)


@fact
def events_time_a_kernel():
    start()
    before = event_on(0)
    queue_kernel(SHORT)
    ok(cu.cuEventSynchronize(after := event_on(0)))
    assert ok(cu.cuEventElapsedTime(before, after)) >= 0.9 * SHORT * 1000


@fact
def the_legacy_stream_is_ordered_with_blocking_streams():
    pointer = start()
    for stream in (blocking_stream(), cu.CU_STREAM_PER_THREAD):
        queue_kernel(SHORT, {pointer: NEW}, stream=stream)
        assert read(pointer, 4) == NEW
        queue_kernel(SHORT, {pointer: OLD})
        assert read_on(stream, pointer, 4) == OLD


@fact
def blocking_streams_are_not_ordered_with_each_other():
    pointer, other, own = start(), blocking_stream(), cu.CU_STREAM_PER_THREAD
    queue_kernel(LONG, {pointer: NEW}, stream=own)
    assert read_on(other, pointer, 4) == OLD
    assert in_thread(read_on, own, pointer, 4) == OLD
    assert is_busy(own)


@fact
def stream_0_is_the_threads_own_for_the_per_thread_variants():
    start()
    flags = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
    address, _ = ok(cu.cuGetProcAddress(b"cuStreamQuery", 12000, flags))
    query = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)
    queue_kernel(LONG, stream=cu.CU_STREAM_PER_THREAD)
    assert (query(0), in_thread(query, 0)) == (cu.CUresult.CUDA_ERROR_NOT_READY, 0)


@fact
def a_host_function_runs_unasked_and_holds_up_its_stream():
    def hold():
        seen.append(ctypes.string_at(host, 4))
        entered.set()
        released.wait()

    pointer, stream, host = start(), side_stream(), pinned(4)
    seen, entered, released = [], threading.Event(), threading.Event()
    queue_kernel(SHORT, {pointer: NEW}, stream=stream)
    ok(cu.cuMemcpyDtoHAsync(host, pointer, 4, stream))
    host_function(stream, hold)
    queue_kernel(writes={pointer: OLD}, stream=stream)
    assert entered.wait(60)
    assert seen == [read(pointer, 4)] == [NEW]
    assert is_busy(stream)
    released.set()
    assert read_on(stream, pointer, 4) == OLD


@fact
def these_copies_and_fills_return_before_the_kernel_ahead_of_them_ends():
    pointer, other, host = start(), allocate(4), pinned(4)
    queue_kernel(LONG)
    ok(cu.cuMemcpyHtoDAsync(pointer, host, 4, 0))
    ok(cu.cuMemcpyDtoHAsync(host, pointer, 4, 0))
    ok(cu.cuMemcpyHtoDAsync(pointer, NEW, 4, 0))
    ok(cu.cuMemcpyDtoD(other, pointer, 4))
    ok(cu.cuMemsetD8(pointer, 0, 4))
    assert is_busy(0)


@fact
def these_copies_and_fills_wait_for_the_kernel_ahead_of_them():
    pointer, reader = start(), side_stream()
    other, host, pageable = allocate(MiB), pinned(4), bytearray(MiB)
    calls = [
        lambda: cu.cuMemcpyHtoD(other, host, 4),
        lambda: cu.cuMemcpyDtoH(host, other, 4),
        lambda: cu.cuMemcpyHtoD(other, pageable, MiB),
        lambda: cu.cuMemcpyDtoHAsync(pageable, other, MiB, 0),
        lambda: cu.cuMemsetD8(host, 0, 4),
    ]
    for number, call in enumerate(calls):
        queue_kernel(SHORT, {pointer: bytes([number])})
        ok(call())
        assert read_on(reader, pointer, 1)[0] == number, number


@fact
def a_pageable_source_is_read_by_the_call_and_a_pinned_one_later():
    start()
    pointer, stream, host = allocate(MiB), side_stream(), pinned(4)
    for size in (4, MiB):
        source = bytearray(data := os.urandom(size))
        queue_kernel(SHORT, stream=stream)
        ok(cu.cuMemcpyHtoDAsync(pointer, source, size, stream))
        source[:] = bytes(size)
        assert read_on(stream, pointer, size) == data
    host_function(stream, (released := threading.Event()).wait)
    ok(cu.cuMemcpyHtoDAsync(pointer, host, 4, stream))
    ctypes.memmove(host, NEW, 4)
    released.set()
    assert read_on(stream, pointer, 4) == NEW


@fact
def freeing_waits_for_every_stream():
    pointer, stream, reader = start(), side_stream(), side_stream()
    frees = [(cu.cuMemFree, allocate(4 * MiB)), (cu.cuMemFreeHost, pinned(4 * MiB))]
    for number, (free, address) in enumerate(frees):
        queue_kernel(SHORT, {pointer: bytes([number])}, stream=stream)
        ok(free(address))
        assert read_on(reader, pointer, 1)[0] == number, number


@fact
def a_fault_kills_the_context_of_its_own_process_only():
    def fault():
        pointer, stream, called = start(), side_stream(), []
        os.write(ready, b".")
        os.read(go, 1)
        host_function(0, (released := threading.Event()).wait)
        queue_kernel(error=ILLEGAL_ADDRESS)
        host_function(0, lambda: called.append(True))
        released.set()
        answers = [
            cu.cuCtxSynchronize(),
            cu.cuCtxSynchronize(),
            cu.cuStreamSynchronize(stream),
            cu.cuMemAlloc(8),
            cu.cuMemFree(pointer),
            cu.cuMemGetInfo(),
            in_thread(cu.cuMemcpyDtoH, bytearray(4), pointer, 4),
        ]
        return set(map(error, answers)), called

    has_mps = os.path.exists(
        os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    )
    if has_mps and MACHINE_VARIABLE not in os.environ:
        raise NotHere("under MPS a fault ends other processes' work too")
    (started, ready), (go, allow) = os.pipe(), os.pipe()
    with ThreadPoolExecutor(1) as thread:
        # CUDA must start here only after the fork.
        outcome = thread.submit(in_fork, fault)
        outcome.add_done_callback(lambda _: os.write(ready, b"."))
        os.read(started, 1)
        try:
            ok(cu.cuInit(0))
            if error(cu.cuDevicePrimaryCtxRetain(0)) == "DEVICE_UNAVAILABLE":
                raise NotHere("this GPU takes one process at a time")
            pointer = start()
        finally:
            os.write(allow, b".")
    assert outcome.result() == ({"ILLEGAL_ADDRESS"}, [])
    assert read(pointer, 4) == OLD
