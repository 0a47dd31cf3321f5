"""SpillPolicy when tasks are cancelled, wait for each other, or outlive the piece."""

import threading
import weakref

import pytest
from distributed import wait, worker_client
from distributed.worker import get_data_from_worker

from dask_gpusetup import SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.pieces.spill_policy import admission
from tests.harness import MiB
from tests.pieces.test_spill_overlap import (
    RUNS,
    go,
    hungry,
    neighbour,
    pause,
    reached,
    write_later,
)
from tests.pieces.test_spill_policy import fill, until, worker_with
from tests.simulator.calls import host_function, side_stream
from tests.store.arrays import Cached, checksum, expected, numba_array
from tests.store.simulated import GPU_MEMORY, gpu_process, logged, on_gpu

__all__ = ["gpu_process"]

MOST = GPU_MEMORY - 28 * MiB
FREED_BY = {}


def blocked_stream(name):
    with driver.current_context():
        host_function(side_stream(), lambda: pause(name))


def counted_array(name, nbytes):
    from numba import cuda

    RUNS[name] += 1
    return cuda.device_array(nbytes, "u1").nbytes


@on_gpu
async def test_a_task_does_not_fail_for_memory_that_is_still_being_freed():
    async with worker_with(SpillPolicy()) as (client, worker):
        (array,) = await fill(client, 1, nbytes=80 * MiB)
        await client.submit(blocked_stream, "free")
        await client.cancel(array)
        await until(lambda: array.key not in worker.data)
        with logged():
            task = client.submit(counted_array, "freeing", 80 * MiB)
            await until(lambda: RUNS["freeing"] or worker.state.executing)
            go("free")
            assert await task == 80 * MiB


def fail_slowly():
    try:
        return Cached.empty(MOST).nbytes
    finally:
        pause("slowly")


@on_gpu
async def test_a_task_runs_again_if_what_filled_the_gpu_has_gone_by_its_end():
    async with worker_with(SpillPolicy()) as (client, worker):
        arrays = await fill(client, 4, nbytes=10 * MiB)
        with logged():
            task = client.submit(fail_slowly)
            await reached("slowly")
            await client.cancel(arrays)
            await until(lambda: not worker.data)
            go("slowly")
            assert await task == MOST


@on_gpu
async def test_a_cancelled_task_neither_runs_again_nor_holds_others_back():
    async with worker_with(SpillPolicy(), nthreads=3) as (client, worker):
        other = client.submit(neighbour, "beside", 64 * MiB)
        await reached("beside")
        with logged() as messages:
            task = client.submit(hungry, "cancelled", MOST)
            await until(lambda: messages)
        await client.cancel(task)
        await until(lambda: task.key not in worker.state.tasks)
        assert await client.submit(abs, -1) == 1
        go("beside")
        await other
        assert RUNS["cancelled"] == 1


def consumer():
    block = Cached.empty(MOST)
    pause("consumer")
    return block.nbytes


@on_gpu
async def test_a_task_that_runs_alone_can_wait_for_a_later_one():
    with pytest.MonkeyPatch.context() as patch, logged():
        patch.setattr(admission, "_PATIENCE", 0.05)
        async with worker_with(SpillPolicy(), nthreads=2) as (client, _):
            arrays = await fill(client, 4, nbytes=10 * MiB)
            task = client.submit(consumer)
            await reached("consumer")
            await client.submit(go, "consumer")
            assert (await task, len(arrays)) == (MOST, 4)


def parent():
    RUNS["parent"] += 1
    with worker_client() as client:
        return client.submit(hungry, "child", 2 * GPU_MEMORY).result()


@on_gpu
async def test_a_task_that_passes_on_its_childs_error_is_not_run_again():
    async with worker_with(SpillPolicy(), nthreads=2) as (client, _):
        with logged(), pytest.raises(MemoryError):
            await client.submit(parent)
        assert RUNS["parent"] == 1


def write_after_a_pause(array):
    pause("write")
    driver.bind_thread()
    write_later(2, array)


@on_gpu
async def test_a_task_that_outlives_its_policy_is_still_waited_for():
    async with worker_with(SpillPolicy(4 * MiB), nthreads=2) as (client, worker):
        array = client.submit(numba_array, 1)
        task = client.submit(write_after_a_pause, array)
        await reached("write")
        await client.register_plugin(SpillPolicy(2 * MiB), name="spill-policy")
        await client.submit(abs, -1)  # which records a fence
        go("write")
        await task
        address = worker.address
        reply = await get_data_from_worker(
            worker.rpc, [array.key], address, who=address
        )
        assert checksum(reply["data"][array.key].decode()) == expected(2)


def watched(name, *inputs):
    block = Cached.empty(MiB)
    weakref.finalize(block, lambda: FREED_BY.update({name: threading.get_ident()}))
    if inputs:
        pause(name)
    return block


@on_gpu
async def test_the_event_loop_frees_nothing_of_a_cancelled_task():
    async with worker_with(SpillPolicy()) as (client, worker):
        await wait(source := client.submit(watched, "input"))
        task = client.submit(watched, "result", source)
        await reached("result")
        await client.cancel([task, source])
        await until(lambda: worker.state.tasks[task.key].state == "cancelled")
        go("result")
        await until(lambda: len(FREED_BY) == 2)
        assert threading.get_ident() not in FREED_BY.values()
