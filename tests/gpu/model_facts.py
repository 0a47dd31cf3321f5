"""Facts that the simulator shows only on a GPU that is described to have them."""

import threading
import time

import pynvml as nv

from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.testing import SimulatedGPU
from tests.gpu.driver_facts import NotHere, device_attribute, own_handle
from tests.gpu.stream_facts import event_on, start
from tests.simulator.calls import (
    MiB,
    allocate,
    cu,
    host_function,
    ok,
    pinned,
    side_stream,
    use_gpu,
)

SIZE = 64 * MiB


def a_context_takes_memory_until_it_ends():
    def used():
        return nv.nvmlDeviceGetMemoryInfo(handle).used

    handle = own_handle()
    if (before := nvml.optional(used)) is None:
        raise NotHere("NVML reports no memory here")
    use_gpu()
    free, total = ok(cu.cuMemGetInfo())
    assert min(used() - before, total - free) >= 32 * MiB
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert used() - before < 32 * MiB


def upload(host):
    pointer = allocate(SIZE)
    return lambda stream: ok(cu.cuMemcpyHtoDAsync(pointer, host, SIZE, stream))


def download(host):
    pointer = allocate(SIZE)
    return lambda stream: ok(cu.cuMemcpyDtoHAsync(host, pointer, SIZE, stream))


def milliseconds_for(*copies):
    """By the GPU's clock. All are queued before any starts, so the host has no part."""
    streams, gate = [side_stream() for _ in copies], side_stream()
    host_function(gate, (released := threading.Event()).wait)
    opened, ends = event_on(gate), []
    for copy, stream in zip(copies, streams, strict=True):
        ok(cu.cuStreamWaitEvent(stream, opened, 0))
        copy(stream)
        ends.append(event_on(stream))
    released.set()
    ok(cu.cuCtxSynchronize())
    return max(ok(cu.cuEventElapsedTime(opened, end)) for end in ends)


def start_with_two_engines():
    start()
    if device_attribute("INTEGRATED") or device_attribute("ASYNC_ENGINE_COUNT") < 2:
        raise NotHere("this GPU has no copy engine for each direction")


def copies_overlap_only_in_opposite_directions():
    start_with_two_engines()
    one, other, back = (
        upload(pinned(SIZE)),
        upload(pinned(SIZE)),
        download(pinned(SIZE)),
    )
    milliseconds_for(one, other, back)  # a real link is slow when it wakes
    assert milliseconds_for(one, other) > 1.5 * milliseconds_for(one)
    in_turn = milliseconds_for(one) + milliseconds_for(back)
    assert milliseconds_for(one, back) < 0.95 * in_turn


def pageable_memory_is_slower():
    start_with_two_engines()
    fast, slow = upload(pinned(SIZE)), upload(b"x" * SIZE)
    fast(0)
    before = event_on(0)
    slow(0)
    ok(cu.cuEventSynchronize(after := event_on(0)))
    assert ok(cu.cuEventElapsedTime(before, after)) > 1.05 * milliseconds_for(fast)


def pinning_takes_longer_than_the_copy_that_it_speeds_up():
    start_with_two_engines()
    host, pageable = pinned(SIZE), bytearray(SIZE)
    copy = min(milliseconds_for(upload(host)) for _ in range(3))
    for pin in (
        lambda: pinned(SIZE),
        lambda: ok(cu.cuMemHostRegister(pageable, SIZE, 0)),
    ):
        began = time.perf_counter()
        pin()
        assert (time.perf_counter() - began) * 1000 > copy


def a_mig_card_that_refuses_queries_still_lists_instances_that_answer():
    nv.nvmlInit()
    card = nv.nvmlDeviceGetHandleByIndex(0)
    try:
        nv.nvmlDeviceGetMemoryInfo(card)
    except nv.NVMLError_NoPermission:
        assert nv.nvmlDeviceGetMigMode(card)[0] == nv.NVML_DEVICE_MIG_ENABLE
        assert nv.nvmlDeviceGetName(card)
        assert nv.nvmlDeviceGetMemoryInfo(own_handle()).total > 0
    except nv.NVMLError_NotSupported:
        raise NotHere("NVML reports no memory here") from None
    else:
        raise NotHere("this is not a container that was given only MIG instances")


_TIMED = SimulatedGPU(copy_rate="4GiB")
GPUS = {
    a_context_takes_memory_until_it_ends: SimulatedGPU(context_memory="64MiB"),
    copies_overlap_only_in_opposite_directions: _TIMED,
    pageable_memory_is_slower: _TIMED,
    pinning_takes_longer_than_the_copy_that_it_speeds_up: SimulatedGPU(
        copy_rate="1GiB", pin_rate="256MiB"
    ),
    a_mig_card_that_refuses_queries_still_lists_instances_that_answer: SimulatedGPU(
        mig=["256MiB"], instances_only=True
    ),
}
