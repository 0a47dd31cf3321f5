"""SpillPolicy when tasks are cancelled, wait for each other, or outlive the piece."""

import threading
import weakref

from distributed import wait

from dask_gpusetup import SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from tests.harness import MiB
from tests.pieces.test_spill_overlap import (
    RUNS,
    go,
    pause,
    reached,
    write_later,
)
from tests.pieces.test_spill_policy import fill, until, worker_with
from tests.simulator.calls import host_function, side_stream
from tests.store.arrays import Cached, checksum, expected, numba_array
from tests.store.simulated import gpu_process, logged, on_gpu

__all__ = ["gpu_process"]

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


def write_after_a_pause(array):
    pause("write")
    driver.bind_thread()
    write_later(2, array)


@on_gpu
async def test_a_task_that_outlives_its_policy_is_still_waited_for():
    async with worker_with(SpillPolicy(4 * MiB), nthreads=2) as (client, _):
        array = client.submit(numba_array, 1)
        task = client.submit(write_after_a_pause, array)
        await reached("write")
        await client.register_plugin(SpillPolicy(2 * MiB), name="spill-policy")
        await client.submit(abs, -1)  # which records a fence
        go("write")
        await task
        assert checksum(await array) == expected(2)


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
