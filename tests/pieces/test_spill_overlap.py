"""SpillPolicy beside running tasks: admission, prefetching, fences and captures."""

import asyncio
import collections
import threading

import pytest
from distributed import wait

from dask_gpusetup import SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.testing import queue_kernel
from tests.harness import MiB
from tests.pieces.test_spill_policy import (
    fill,
    status,
    until,
    worker_with,
)
from tests.simulator.calls import cu, host_function, ok, side_stream
from tests.store.arrays import Cached, checksum, expected, numba_array, pattern
from tests.store.simulated import GPU_MEMORY, gpu_process, on_gpu, spill

__all__ = ["gpu_process"]

#: By name, since tasks are pickled. The worker is in the test's own process.
EVENTS = collections.defaultdict(threading.Event)
RUNS = collections.Counter()


def pause(name):
    EVENTS[name, "reached"].set()
    assert EVENTS[name, "go"].wait(120)


async def reached(name):
    await until(EVENTS[name, "reached"].is_set)


def go(name):
    EVENTS[name, "go"].set()


def read(array, name=None):
    if name:
        pause(name)
    return checksum(array)


def first_words(*arrays):
    return [int(array[:8].copy_to_host().view("u8")[0]) for array in arrays]


@on_gpu
async def test_tasks_whose_inputs_fit_only_one_at_a_time_all_pass():
    size = GPU_MEMORY * 20 // 64
    async with worker_with(SpillPolicy(), nthreads=4) as (client, _):
        arrays = []
        for i in range(8):
            await wait(made := client.submit(numba_array, i, size))
            arrays.append(made)
        pairs = [(i % 8, (i * 3 + 1) % 8) for i in range(24)]
        tasks = [
            client.submit(first_words, arrays[a], arrays[b], pure=False)
            for a, b in pairs
        ]
        assert await client.gather(tasks) == list(map(list, pairs))


def hungry(name, nbytes, *inputs):
    RUNS[name] += 1
    return Cached.empty(nbytes).nbytes


def neighbour(name, nbytes):
    block = Cached.empty(nbytes)
    pause(name)
    return block.nbytes


async def known(client, function, *args):
    """Run a task, so that the store knows what tasks of its name add."""
    await wait(client.submit(function, *args, pure=False))


@on_gpu
async def test_the_next_inputs_return_while_a_task_runs():
    async with worker_with(SpillPolicy(8 * MiB)) as (client, worker):
        arrays = await fill(client, 16)
        spilled = [a for a in arrays if worker.data.is_spilled(a.key)]
        await known(client, read, spilled[0])
        gate = client.submit(pause, "gate")
        await reached("gate")
        names = ["one", "two", None, None]
        tasks = client.map(read, spilled[1:5], names)
        await until(lambda: len(worker.state.ready) == 4)
        before = status(worker)
        go("gate")

        # The first task makes room for the others' inputs. They return beside the next.
        await reached("one")
        await until(lambda: status(worker)["device-bytes"] == 5 * MiB)
        go("one")
        await reached("two")
        await until(
            lambda: status(worker)["unspill-count"] == before["unspill-count"] + 4
        )
        assert status(worker)["device-bytes"] == 8 * MiB
        go("two")
        found = await client.gather([*tasks, gate])
        assert found[:4] == [expected(arrays.index(a)) for a in spilled[1:5]]
        assert status(worker)["spill-count"] == before["spill-count"] + 4


def make(seed, name=None):
    if name:
        pause(name)
    return numba_array(seed)


@on_gpu
async def test_room_for_a_result_is_made_while_its_task_runs():
    async with worker_with(SpillPolicy(4 * MiB)) as (client, worker):
        arrays = client.map(make, range(4))
        await wait(arrays)
        assert status(worker)["spill-count"] == 0
        last = client.submit(make, 4, "last")
        await until(lambda: status(worker)["device-bytes"] == 3 * MiB)
        go("last")
        await wait(last)
        assert status(worker)["spill-count"] == 1


def write_later(seed, array=None):
    """Return while a non-blocking stream has yet to write the array."""
    target = numba_array(0) if array is None else array
    ok(cu.cuStreamSynchronize(0))
    address = target.__cuda_array_interface__["data"][0]
    queue_kernel(writes={address: pattern(seed)}, stream=side_stream())
    return target if array is None else None


@on_gpu
async def test_a_spill_waits_for_what_a_finished_task_has_queued():
    async with worker_with(SpillPolicy(MiB)) as (client, _):
        made = client.submit(write_later, 1)
        await wait(made)
        await fill(client, 2)
        assert await client.submit(checksum, made) == expected(1)
        await client.submit(write_later, 2, made)
        await fill(client, 2)
        assert await client.submit(checksum, made, pure=False) == expected(2)


def endless_kernel(name, *inputs):
    with driver.current_context():
        kept = host_function(0, lambda *_: pause(name))
        ok(cu.cuStreamSynchronize(0))
    return kept is None


@pytest.mark.parametrize("nthreads", [1, 4])
@on_gpu
async def test_nothing_waits_for_a_later_tasks_kernel(nthreads):
    from distributed.worker import get_data_from_worker

    name = f"kernel-{nthreads}"
    async with worker_with(SpillPolicy(2 * MiB), nthreads=nthreads) as (client, worker):
        arrays = await fill(client, 15)
        # A value that was found held is fenced anew, and so after the later kernel.
        for array in arrays:
            await asyncio.to_thread(spill, worker.data, array.key)
        await wait(on_device := client.submit(numba_array, 15))
        arrays.append(on_device)
        await wait(made := client.submit(write_later, 99))
        task = client.submit(endless_kernel, name, made)
        await reached(name)
        try:
            async with asyncio.timeout(100):
                keys = [made.key, arrays[0].key]
                reply = await get_data_from_worker(
                    worker.rpc, keys, worker.address, who=worker.address
                )
                await client.cancel(arrays)  # Numba frees, and that waits for the GPU
                await until(lambda: len(worker.data) == 1)
        finally:
            go(name)
        await wait(task)
        assert checksum(reply["data"][made.key].decode()) == expected(99)


def capture(name, flags):
    with driver.current_context():
        stream = ok(cu.cuStreamCreate(flags))
    driver.bind_thread()
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0)))
    pause(name)
    return cu.cuStreamEndCapture(stream)[0].name


def empty(_):
    from numba import cuda

    with driver.current_context():  # whose mode leaves the other thread's capture alone
        return cuda.device_array(MiB, "u1")


@pytest.mark.parametrize("flags", [0, 1], ids=["blocking", "non-blocking"])
@on_gpu
async def test_fences_spills_and_sends_void_no_capture(flags):
    from distributed.worker import get_data_from_worker

    name = f"capture-{flags}"
    async with worker_with(SpillPolicy(4 * MiB), nthreads=2) as (client, worker):
        arrays = await fill(client, 6)
        task = client.submit(capture, name, flags)
        await reached(name)
        try:
            await wait(more := client.map(empty, range(2)))
            assert status(worker)["spill-count"] == 4
            keys = [array.key for array in arrays]
            await get_data_from_worker(
                worker.rpc, keys, worker.address, who=worker.address
            )
            await worker.heartbeat()
            await client.cancel([*arrays, *more])
            await until(lambda: not worker.data)
        finally:
            go(name)
        assert await task == "CUDA_SUCCESS"
