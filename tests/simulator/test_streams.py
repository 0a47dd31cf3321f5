"""What the simulator promises beyond CUDA's rules, which `tests/gpu` checks."""

import ctypes
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_gpusetup.testing import SimulatedGPU, queue_kernel
from tests.gpu.stream_facts import event_on, is_busy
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

HOUR = 3600


def zeros(size):
    ok(cu.cuMemsetD8(pointer := allocate(size), 0, size))
    ok(cu.cuCtxSynchronize())
    return pointer


def test_work_that_nothing_waits_for_has_no_effect(simulator):
    def check():
        use_gpu()
        pointer, stream, reader = zeros(MiB), side_stream(), side_stream()
        queue_kernel(writes={pointer: b"k"}, stream=stream)
        ok(cu.cuMemsetD8Async(pointer + 1, ord("f"), 1, stream))
        ok(cu.cuMemcpyHtoDAsync(pointer + 2, b"c", 1, stream))
        assert read(pointer, 3) == bytes(3)
        ok(cu.cuStreamQuery(stream))
        assert read(pointer, 3) == b"kfc"

        ok(cu.cuMemcpyHtoD(pointer, b"x" * MiB, MiB))
        assert read_on(reader, pointer, MiB) == b"x" * (MiB - 4096) + bytes(4096)
        assert read(pointer, MiB) == b"x" * MiB

        # UCX asks for this, so that its own streams need no wait.
        synchronous = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
        ok(cu.cuPointerSetAttribute(1, synchronous, pointer))
        ok(cu.cuMemcpyHtoD(pointer, b"y" * MiB, MiB))
        assert read_on(reader, pointer, MiB) == b"y" * MiB

    simulator.run(check)


def test_times_are_the_models_and_a_held_up_copy_blocks_no_engine(simulate_gpus):
    def check():
        use_gpu()
        pointer, host = allocate(MiB), pinned(MiB)
        stuck, stream = side_stream(), side_stream()
        queue_kernel(HOUR, stream=stuck)
        ok(cu.cuMemcpyHtoDAsync(pointer, host, MiB, stuck))

        host_function(stream, (released := threading.Event()).wait)
        before = event_on(stream)
        ok(cu.cuMemcpyHtoDAsync(pointer, host, MiB, stream))
        queue_kernel(0.02, stream=stream)
        after, began = event_on(stream), time.monotonic()
        released.set()
        ok(cu.cuEventSynchronize(after))
        assert time.monotonic() - began >= 0.03
        return ok(cu.cuEventElapsedTime(before, after))

    sim = simulate_gpus([SimulatedGPU(copy_rate="100MiB")])
    assert sim.run(check) == pytest.approx(10 + 20)


def test_a_process_can_fork_and_exit_with_work_queued(simulator):
    def check():
        queue_kernel(HOUR, {})
        host_function(0, os.abort)
        threading.Thread(target=cu.cuStreamSynchronize, args=[0], daemon=True).start()
        assert in_fork(lambda: error(cu.cuCtxSynchronize())) == "NOT_INITIALIZED"
        allocate(MiB)
        return is_busy(0)

    assert simulator.run(check)
    assert simulator.used_memory(0) == 0


def test_a_fault_happens_unasked_and_outlasts_a_reset(simulator):
    def check():
        use_gpu(1)
        queue_kernel(HOUR, stream=(stream := side_stream()))
        queue_kernel(error=710)
        while (answer := error(cu.cuMemGetInfo())) == "CUDA_SUCCESS":
            pass
        assert answer == error(cu.cuStreamSynchronize(stream)) == "ASSERT"
        with pytest.raises(RuntimeError, match="not be queued: CUDA_ERROR_ASSERT"):
            queue_kernel()
        ok(cu.cuDevicePrimaryCtxReset(1))
        assert error(cu.cuDevicePrimaryCtxRetain(1)) == "ASSERT"
        use_gpu(0)
        allocate(8)

    simulator.run(check)


def test_a_host_function_cannot_call_cuda(simulator):
    def check():
        use_gpu()
        answers = []
        host_function(0, lambda: answers.append(error(cu.cuCtxSynchronize())))
        ok(cu.cuCtxSynchronize())
        return answers

    assert simulator.run(check) == ["NOT_PERMITTED"]


def test_a_context_needs_room(simulate_gpus):
    def check():
        use_gpu()
        assert ok(cu.cuMemGetInfo()) == [40 * MiB, 100 * MiB]
        create = getattr(cu, "cuCtxCreate_v4", cu.cuCtxCreate)
        return error(create(cu.CUctxCreateParams(), 0, 0))

    sim = simulate_gpus([SimulatedGPU("100MiB", context_memory="60MiB")])
    assert sim.run(check) == "OUT_OF_MEMORY"


def test_threads_that_share_streams_and_pools_keep_their_bytes(simulator):
    def churn(seed, streams):
        use_gpu()
        choose, host = random.Random(seed), pinned(8192)
        for _ in range(300):
            one, other = choose.choices(streams, k=2)
            data = choose.randbytes(choose.choice([8, 8192]))
            pointer = ok(cu.cuMemAllocAsync(len(data), one))
            queue_kernel(choose.choice([0, 1e-4]), {pointer: data}, stream=one)
            ok(cu.cuStreamWaitEvent(other, event := event_on(one), 0))
            ok(cu.cuMemcpyDtoHAsync(host, pointer, len(data), other))
            ok(cu.cuMemFreeAsync(pointer, other))
            ok(cu.cuEventDestroy(event))
            whole = choose.random() < 0.5
            ok(cu.cuCtxSynchronize() if whole else cu.cuStreamSynchronize(other))
            assert ctypes.string_at(host, len(data)) == data

    def check():
        use_gpu()
        streams = [0, 2, ok(cu.cuStreamCreate(0)), side_stream(), side_stream()]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, range(4), [streams] * 4))
        ok(cu.cuMemFreeAsync(allocate(MiB), 0))
        ok(cu.cuCtxSynchronize())
        free, total = ok(cu.cuMemGetInfo())
        return total - free

    assert simulator.run(check) == 0


def test_bad_kernels_and_gpus_are_refused(simulator):
    def write_past_the_end():
        use_gpu()
        pointer = zeros(4)
        with pytest.raises(ValueError, match=f"2 bytes for {pointer + 3:#x}"):
            queue_kernel(writes={pointer: b"a", pointer + 3: b"bc"})
        return read(pointer, 4)

    assert simulator.run(write_past_the_end) == bytes(4)
    with pytest.raises(ValueError, match="seconds=-1"):
        queue_kernel(-1)
    with pytest.raises(ValueError, match=r"error=2 .*700"):
        queue_kernel(error=2)
    with pytest.raises(RuntimeError, match="needs the simulated driver"):
        simulator.run(queue_kernel, env={"GPUSETUP_SIMULATED_MACHINE": None})
    fields = {"copy_rate": 0, "context_memory": -1, "instances_only": True}
    for field, value in fields.items():
        with pytest.raises(ValueError, match=f"{field}={value}"):
            SimulatedGPU(**{field: value})
