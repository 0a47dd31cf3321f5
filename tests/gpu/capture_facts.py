"""What a graph capture records, and which calls in which threads invalidate it."""

from tests.gpu.driver_facts import fact
from tests.gpu.kernels import queue_kernel
from tests.gpu.stream_facts import NEW, OLD, blocking_stream, event_on, in_thread, start
from tests.simulator.calls import cu, error, ok, read, read_on, side_stream

GLOBAL, THREAD_LOCAL, RELAXED = map(cu.CUstreamCaptureMode, range(3))
REFUSED = ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")
HARMLESS = ("CUDA_SUCCESS", "CUDA_SUCCESS")


def during_capture(call, mode=GLOBAL, stream=None):
    """Return what ``call()`` answers during a capture, and how that then ends."""
    stream = stream or side_stream()
    ok(cu.cuStreamBeginCapture(stream, mode))
    return error(call()), error(cu.cuStreamEndCapture(stream))


def elsewhere(call, thread_mode=GLOBAL):
    def with_mode():
        ok(cu.cuThreadExchangeStreamCaptureMode(thread_mode))
        return call()

    return lambda: in_thread(with_mode)


@fact
def captured_work_runs_at_each_launch_and_not_before():
    pointer, stream = start(), side_stream()
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    queue_kernel(writes={pointer: NEW}, stream=stream)
    ok(cu.cuMemsetD8Async(pointer, ord("f"), 1, stream))
    assert ok(cu.cuStreamIsCapturing(stream)).name.endswith("ACTIVE")
    graph = ok(cu.cuStreamEndCapture(stream))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    for _ in range(2):
        assert read_on(stream, pointer, 4) == OLD
        ok(cu.cuGraphLaunch(executable, stream))
        assert read_on(stream, pointer, 4) == b"few!"
        queue_kernel(writes={pointer: OLD}, stream=stream)
    ok(cu.cuGraphExecDestroy(executable))


@fact
def the_modes_decide_whose_unsafe_calls_invalidate_a_capture():
    def unsafe():
        return cu.cuMemAlloc(8)

    start()
    assert during_capture(unsafe, GLOBAL) == REFUSED
    assert during_capture(unsafe, THREAD_LOCAL) == REFUSED
    assert during_capture(unsafe, RELAXED) == HARMLESS
    assert during_capture(elsewhere(unsafe), GLOBAL) == REFUSED
    assert during_capture(elsewhere(unsafe), THREAD_LOCAL) == HARMLESS
    assert during_capture(elsewhere(unsafe, THREAD_LOCAL), GLOBAL) == HARMLESS
    assert during_capture(elsewhere(unsafe, RELAXED), GLOBAL) == HARMLESS


@fact
def these_calls_are_unsafe_unless_the_thread_is_relaxed():
    pointer, other = start(), side_stream()
    event, pool = event_on(other), ok(cu.cuDeviceGetDefaultMemPool(0))
    reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    ok(cu.cuCtxSynchronize())
    calls = {
        "pin": lambda: cu.cuMemHostAlloc(8, 0),
        "free": lambda: cu.cuMemFree(pointer),
        "query an event": lambda: cu.cuEventQuery(event),
        "wait for an event": lambda: cu.cuEventSynchronize(event),
        "query a stream": lambda: cu.cuStreamQuery(other),
        "wait for a stream": lambda: cu.cuStreamSynchronize(other),
        "allocate on a stream": lambda: cu.cuMemAllocAsync(8, other),
        "ask a pool": lambda: cu.cuMemPoolGetAttribute(pool, reserved),
    }
    found = {
        name: (
            during_capture(elsewhere(call)),
            during_capture(elsewhere(call, RELAXED)),
        )
        for name, call in calls.items()
    }
    assert found == dict.fromkeys(calls, (REFUSED, HARMLESS)), found


@fact
def these_calls_are_safe_beside_a_capture():
    pointer, other = start(), side_stream()
    for call in (
        cu.cuMemGetInfo,
        lambda: cu.cuMemsetD8Async(pointer, 0, 4, other),
        lambda: cu.cuEventRecord(ok(cu.cuEventCreate(0)), other),
    ):
        assert during_capture(elsewhere(call)) == HARMLESS


@fact
def a_call_about_the_whole_context_invalidates_a_capture_in_any_mode():
    start()
    context, event = ok(cu.cuCtxGetCurrent()), event_on(0)
    for call in (
        cu.cuCtxSynchronize,
        lambda: cu.cuCtxWaitEvent(context, event),
        lambda: cu.cuCtxRecordEvent(context, event),
    ):
        assert during_capture(elsewhere(call, RELAXED), RELAXED) == REFUSED


@fact
def the_legacy_stream_cannot_be_used_while_a_blocking_stream_captures():
    def fill():
        return cu.cuMemsetD8Async(pointer, 0, 4, 0)

    pointer, stream, implicit = start(), blocking_stream(), "STREAM_CAPTURE_IMPLICIT"
    assert error(cu.cuStreamBeginCapture(0, GLOBAL)) == "STREAM_CAPTURE_UNSUPPORTED"
    assert during_capture(fill, RELAXED, stream) == (implicit, REFUSED[1])
    asked = during_capture(lambda: cu.cuStreamIsCapturing(0), RELAXED, stream)
    assert asked == (implicit, "CUDA_SUCCESS")
    assert during_capture(fill, RELAXED, side_stream()) == HARMLESS


@fact
def captured_work_cannot_be_waited_for():
    def carry_on():
        assert error(cu.cuStreamSynchronize(stream)) == REFUSED[0]
        assert ok(cu.cuStreamIsCapturing(stream)).name.endswith("INVALIDATED")
        return cu.cuMemsetD8Async(pointer, 0, 4, stream)

    pointer, stream = start(), side_stream()
    assert during_capture(carry_on, RELAXED, stream) == (REFUSED[1], REFUSED[1])
    asked = during_capture(lambda: cu.cuEventQuery(event_on(stream)), RELAXED, stream)
    assert asked == ("CAPTURED_EVENT", REFUSED[1])
    assert read_on(stream, pointer, 4) == OLD


@fact
def a_stream_that_joins_a_capture_must_be_waited_for():
    def fork():
        ok(cu.cuStreamWaitEvent(other, event_on(stream), 0))
        return cu.cuMemsetD8Async(pointer, 0, 4, other)

    def fork_and_join():
        ok(fork())
        return cu.cuStreamWaitEvent(stream, event_on(other), 0)

    pointer, stream, other = start(), side_stream(), side_stream()
    assert during_capture(fork_and_join, GLOBAL, stream) == HARMLESS
    assert during_capture(fork, GLOBAL, stream)[1] == "STREAM_CAPTURE_UNJOINED"
    ok(cu.cuCtxSynchronize())
    assert read(pointer, 4) == OLD


@fact
def a_capture_cannot_wait_for_work_outside_it():
    start()
    stream, other = side_stream(), side_stream()
    queue_kernel(0.03, stream=other)
    event = event_on(other)
    asked = during_capture(
        lambda: cu.cuStreamWaitEvent(stream, event, 0), GLOBAL, stream
    )
    assert asked == ("STREAM_CAPTURE_ISOLATION", REFUSED[1])


@fact
def only_a_relaxed_capture_can_be_ended_by_another_thread():
    start()
    ok(cu.cuStreamBeginCapture(stream := side_stream(), RELAXED))
    ok(in_thread(cu.cuStreamEndCapture, stream))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ended = in_thread(cu.cuStreamEndCapture, stream)
    assert error(ended) == "STREAM_CAPTURE_WRONG_THREAD"
