"""An allocation is tried again, and a task never is."""

import asyncio
import ctypes
import importlib.util
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from distributed import WorkerPlugin, wait, worker_client

from dask_gpusetup import SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime import gate
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.testing._build import find_compiler
from tests.harness import MiB
from tests.on_worker import driver_backed
from tests.pieces.test_spill_overlap import RUNS, go, hungry, neighbour, pause, reached
from tests.pieces.test_spill_policy import (
    assert_intact,
    fill,
    on_demand,
    status,
    until,
    worker_with,
)
from tests.store.arrays import Cached, Pooled, checksum, expected, numba_array
from tests.store.simulated import GPU_MEMORY, gpu_process, logged, on_gpu

__all__ = ["gpu_process"]

MOST = GPU_MEMORY - 28 * MiB


def notes(caught):
    return " ".join(getattr(caught.value, "__notes__", ()))


def is_held_back(worker, future):
    return future.key in WorkerRuntime.of(worker).gate.schedule.waiting


def unhooked(library, name, nbytes):
    """Allocate from an allocator that cannot ask for room."""
    if library == "own":
        return hungry(name, nbytes)
    import torch

    RUNS[name] += 1
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda").nbytes


@pytest.mark.parametrize(
    "library", ["own", pytest.param("torch", marks=pytest.mark.torch)]
)
@on_gpu
async def test_without_a_hook_a_task_fails_once_and_the_next_gets_the_room(library):
    async with worker_with(SpillPolicy()) as (client, _):
        arrays = await fill(client, 4, nbytes=10 * MiB)
        with pytest.raises(Exception, match="out of memory") as caught:
            await client.submit(unhooked, library, f"first {library}", MOST)
        assert RUNS[f"first {library}"] == 1
        for said in ("Other results held 40.00 MiB", "retries=1", "device_limit"):
            assert said in notes(caught)
        assert await client.submit(unhooked, library, "second", MOST) == MOST
        await assert_intact(client, arrays, 10 * MiB)

        name = f"retried {library}"
        task = client.submit(unhooked, library, name, MOST, key="other", retries=1)
        assert (await task, RUNS[name]) == (MOST, 2)


@on_gpu
async def test_a_retry_gets_the_room_from_a_worker_that_has_not_seen_the_failure():
    async with worker_with(SpillPolicy()) as (client, worker):
        arrays = await fill(client, 4, nbytes=10 * MiB)
        hooks = WorkerRuntime.of(worker).gate._hooks.inner_first
        (admission,) = (each.prepare.__self__ for each in hooks if each.prepare)

        class Forgetful(WorkerPlugin):
            def transition(self, key, start, finish, **_):
                if finish == "error":
                    admission._history._kinds.clear()

        await worker.plugin_add(Forgetful(), "forgetful")
        assert await client.submit(hungry, "elsewhere", MOST, retries=1) == MOST
        assert (RUNS["elsewhere"], len(arrays)) == (2, 4)


@on_gpu
async def test_a_retry_waits_for_gpu_tasks_and_holds_back_no_other():
    async with worker_with(SpillPolicy(), nthreads=4) as (client, worker):
        (array,) = await fill(client, 1)
        idle = client.submit(pause, "idle")
        other = client.submit(lambda _: neighbour("busy", 64 * MiB), array)
        await asyncio.gather(reached("idle"), reached("busy"))
        task = client.submit(hungry, "waits", MOST, retries=1)
        await until(lambda: is_held_back(worker, task))
        assert await client.submit(abs, -1) == 1
        reader = client.submit(checksum, array)
        await until(lambda: is_held_back(worker, reader))
        go("busy")
        assert await client.gather([task, reader]) == [MOST, expected(0)]
        assert (RUNS["waits"], await other, idle.done()) == (2, 64 * MiB, False)
        go("idle")


@on_gpu
async def test_a_task_that_is_cancelled_while_it_waits_never_runs():
    async with worker_with(SpillPolicy(), nthreads=3) as (client, worker):
        (array,) = await fill(client, 1)
        other = client.submit(lambda _: neighbour("beside", 64 * MiB), array)
        await reached("beside")
        task = client.submit(hungry, "cancelled", MOST, retries=1)
        await until(lambda: is_held_back(worker, task))
        await client.cancel(task)
        await until(lambda: task.key not in worker.state.tasks)
        assert await client.submit(checksum, array) == expected(0)
        go("beside")
        assert (await other, RUNS["cancelled"]) == (64 * MiB, 1)


def consumer():
    block = Cached.empty(MOST)
    pause("consumer")
    return block.nbytes


@on_gpu
async def test_a_task_that_runs_alone_can_wait_for_a_later_one_and_clients_are_told():
    with pytest.MonkeyPatch.context() as patch, logged():
        patch.setitem(gate._PATIENCE, gate.Alone.ON_DEVICE, 0.5)
        patch.setattr(gate, "_SILENT_SECONDS", 0.05)
        async with worker_with(SpillPolicy(), nthreads=2) as (client, _):
            large, small = await fill(client, 4, nbytes=10 * MiB), await fill(client, 1)
            task = client.submit(consumer, retries=1)
            await reached("consumer")
            await client.submit(lambda _: go("consumer"), small[0])
            assert (await task, len(large)) == (MOST, 4)
            ((_, warning),) = await client.get_events("warn")
            assert f"waits for {task.key!r}" in warning


def parent():
    with worker_client() as client:
        return client.submit(hungry, "child", 2 * GPU_MEMORY).result()


def host_memory_error():
    RUNS["host"] += 1
    raise MemoryError("std::bad_alloc: CUDA out of memory")


@on_gpu
async def test_only_a_tasks_own_want_of_gpu_memory_gets_a_note():
    async with worker_with(SpillPolicy(), nthreads=2) as (client, worker):
        arrays = await fill(client, 2)
        with pytest.raises(MemoryError) as caught:
            await client.submit(host_memory_error, retries=1)
        assert (RUNS["host"], notes(caught)) == (2, "")
        assert (status(worker)["spill-count"], len(arrays)) == (0, 2)
        with pytest.raises(MemoryError) as caught:
            await client.submit(parent)
        assert notes(caught).count("ran out of GPU memory") == RUNS["child"] == 1


@pytest.mark.parametrize("spilled", [True, False])
@on_gpu
async def test_the_policy_is_replaced_while_a_task_waits_for_room(spilled):
    async with worker_with(SpillPolicy(), nthreads=3) as (client, worker):
        (small,) = await fill(client, 1)
        (large,) = await fill(client, 1, nbytes=MOST) if spilled else [None]
        await until(lambda: worker.data.statistics().device_bytes)
        await asyncio.to_thread(worker.data.spill_on_demand, GPU_MEMORY)
        name = f"holder {spilled}"
        other = client.submit(lambda _: neighbour(name, 64 * MiB), small)
        await reached(name)

        def submit():
            if spilled:
                return client.submit(lambda array: array.nbytes, large, pure=False)
            return client.submit(hungry, "replaced", MOST, retries=1, pure=False)

        first = submit()
        await until(lambda: is_held_back(worker, first))
        await client.register_plugin(SpillPolicy(0.9), name="spill-policy")
        second = submit()
        await until(lambda: is_held_back(worker, second))
        go(name)
        assert await client.gather([other, first, second]) == [64 * MiB, MOST, MOST]


@on_gpu
async def test_inputs_that_do_not_fit_beside_what_stays_name_the_task_and_the_cause():
    kept = []
    async with worker_with(SpillPolicy()) as (client, worker):
        (large,) = await fill(client, 1, nbytes=MOST)
        await wait(cached := client.submit(numba_array, 1, 70 * MiB))
        kept.append(worker.data[cached.key])
        with pytest.raises(MemoryError) as caught:
            await client.submit(checksum, large, key="reader")
        for said in ("'reader' need 100.00 MiB", "70.00 MiB cannot be spilled"):
            assert said in str(caught.value)
        assert status(worker)["staying-bytes"] == 70 * MiB
        assert await client.submit(checksum, cached) == expected(1, 70 * MiB)
        kept.clear()
        await assert_intact(client, [large], MOST)


@on_gpu
async def test_a_reader_that_stalls_holds_no_task_back():
    async with worker_with(SpillPolicy()) as (client, worker):
        arrays = []
        for _ in range(2):
            await wait(made := client.submit(numba_array, 0, MOST, pure=False))
            arrays.append(made)
        comm = await worker.rpc.connect(worker.address)
        await comm.write({"op": "get_data", "keys": [made.key], "who": None})
        await comm.read()  # and never confirmed
        await assert_intact(client, arrays[:1], MOST)
        assert worker.transfer_outgoing_count == 1
        comm.abort()


@contextmanager
def rmm_resource(resource):
    from rmm import mr

    before = mr.get_per_device_resource(0)
    mr.set_per_device_resource(0, resource)
    try:
        yield
    finally:
        mr.set_per_device_resource(0, before)


@on_gpu
async def test_rmm_asks_for_room_without_a_pool_and_gets_its_resource_back():
    from rmm import mr

    driver.bind_thread()
    with rmm_resource(own := driver_backed()):
        async with worker_with(SpillPolicy()) as (client, _):
            arrays = await fill(client, 4, nbytes=10 * MiB)
            assert await client.submit(lambda: Pooled.empty(MOST).nbytes) == MOST
            await assert_intact(client, arrays, 10 * MiB)
        assert mr.get_per_device_resource(0) is own


@pytest.mark.cupy
@on_gpu
async def test_cupy_asks_for_room_with_an_allocator_that_the_user_sets_later():
    import cupy

    before, pool = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool()
    async with worker_with(SpillPolicy()) as (client, _):
        arrays = await fill(client, 4, nbytes=10 * MiB)
        cupy.cuda.set_allocator(pool.malloc)
        assert await client.submit(lambda: cupy.empty(MOST, "u1").nbytes) == MOST
        assert cupy.cuda.get_allocator().__self__ is pool
        await assert_intact(client, arrays, 10 * MiB)
    assert cupy.cuda.get_allocator() == pool.malloc
    cupy.cuda.set_allocator(before)


IN_A_THREAD = """
#include <cstddef>
#include <thread>
extern "C" bool fails(void *(*allocate)(std::size_t, int, void *), std::size_t size) {
    bool failed = false;
    std::thread([&] {
        try { allocate(size, 0, nullptr); } catch (...) { failed = true; }
    }).join();
    return failed;
}
"""


def fails_in_a_cxx_thread(nbytes):
    """Allocate from RMM in a thread that Python did not start, as libcudf does."""
    folder = Path(importlib.util.find_spec("rmm").origin).parent
    (path,) = folder.rglob("_torch_allocator*.so")
    with tempfile.TemporaryDirectory() as directory:
        command = [
            *find_compiler("C++"),
            "-shared",
            "-fPIC",
            "-xc++",
            "-",
            "-o",
            f"{directory}/a.so",
        ]
        subprocess.run(command, input=IN_A_THREAD, text=True, check=True)
        fails = ctypes.CDLL(f"{directory}/a.so").fails
    fails.restype = ctypes.c_bool
    return fails(ctypes.CDLL(str(path)).allocate, ctypes.c_size_t(nbytes))


@on_gpu
async def test_an_allocation_in_a_thread_of_compiled_code_is_not_retried_for_ever():
    async with on_demand(32 * MiB) as (client, worker):
        held, arrays = Pooled.empty(16 * MiB), await fill(client, 4, Pooled.filled)
        assert await client.submit(fails_in_a_cxx_thread, 20 * MiB)
        assert status(worker)["device-bytes"] == 0
        del held
        await assert_intact(client, arrays)
