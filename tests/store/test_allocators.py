"""A worker's limit, with real allocators between it and the driver."""

import asyncio
import gc
import importlib
import random

import pytest
from distributed import Client, get_worker, wait, worker_client

from dask_gpusetup import RMMPool, SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.allocators.allocator import Usage
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.limits import AutoLimit
from dask_gpusetup.spill.rooms import Room, rooms
from dask_gpusetup.testing import SimulatedGPU
from tests.conftest import Machine
from tests.gpu.ramps import libraries
from tests.harness import MiB
from tests.on_worker import UPSTREAM, driver_backed
from tests.pieces.test_spill_policy import (
    assert_intact,
    emptied,
    fill,
    until,
    worker_with,
)
from tests.simulator.calls import require
from tests.store.arrays import Pooled
from tests.store.simulated import GPU_MEMORY, gpu_process, logged, on_gpu

__all__ = ["gpu_process"]


CACHE = Usage(30, 50, is_cache=True)


@pytest.mark.parametrize(
    ("allocators", "wanted"),
    [
        ([], [Room(30, 10)]),
        ([Usage(30, 75, 75)], [Room(0, 10), Room(30, 45, True)]),  # as JAX's
        ([Usage(30, 40, 90)], [Room(0, 10), Room(30, 20, True)]),
        ([Usage(None, 50)], [Room(0, 10), Room(30, 30, True)]),
        ([Usage(0, 50)], [Room(30, 10), Room(0, 60, True)]),
        ([Usage(28, 50)], [Room(0, 10), Room(28, 32, True)]),  # 2 were just freed
        ([CACHE], [Room(30, 18)]),
        ([CACHE, CACHE], [Room(30, 10)]),
        ([CACHE._replace(maximum=35, reserved=34)], [(30, 14), (30, 5)]),
        # A pool that tasks use holds none of the store, nor does a library's workspace.
        ([Usage(40, 50, module="other")], [Room(30, 10)]),
        ([Usage(40, 50), CACHE], [Room(30, 18), Room(0, 20, True)]),
        ([Usage(40, 50), CACHE._replace(module="other")], [(0, 18), (30, 20, True)]),
    ],
)
def test_rooms(allocators, wanted):
    found = rooms(held=30, free=10, usages=allocators, stored={""}, large=4, usual=4)
    assert found == [Room(*room) for room in wanted]


def test_only_gaps_of_a_values_size_are_reusable():
    caches = [Usage(0, (n + 1) * MiB, gaps=(n * MiB, 2)) for n in (7, 8, 12)]
    assert [cache.reusable(4 * MiB) for cache in caches] == [MiB, 9 * MiB, MiB]


def empty(library, nbytes):
    if library == "pool":
        return Pooled.empty(nbytes)
    if library == "numba":
        return importlib.import_module("numba.cuda").device_array(nbytes, "u1")
    module = importlib.import_module(library)
    options = {"device": "cuda"} if library == "torch" else {}
    return module.empty(nbytes, dtype=module.uint8, **options)


ATTEMPTS = []


def attempt(nbytes, *inputs, library):
    ATTEMPTS.append(nbytes)
    return empty(library, nbytes)


async def make(client, library, sizes, *inputs):
    """Store a value of each size, at the first attempt, and return the futures."""
    ATTEMPTS.clear()
    futures = client.map(attempt, sizes, *inputs, library=library, pure=False)
    await wait(futures)
    assert [f.status for f in futures] == ["finished"] * len(sizes)
    assert sorted(ATTEMPTS) == sorted(sizes)
    return futures


def in_use():
    return GPU_MEMORY - driver.free_memory()


@libraries("cupy", "numba", "torch")
@on_gpu
async def test_a_pools_idle_bytes_are_not_free_for_a_library_outside_it(library):
    pool = RMMPool(0.5, libraries=[], upstream=UPSTREAM)
    async with worker_with(pool, SpillPolicy()) as (client, worker):
        outside = await make(client, library, [10 * MiB] * 10)
        await until(lambda: worker.data.statistics().spill_count >= 4)
        await client.cancel(outside)
        await emptied(worker)

        # Both halves of the GPU fill, and the oldest values are of the wrong half.
        spills = worker.data.statistics().spill_count
        kept = await make(client, "pool", [4 * MiB] * 12)
        kept += await make(client, library, [10 * MiB] * 3)
        assert worker.data.statistics().spill_count == spills
        kept += await make(client, library, [10 * MiB] * 7)


@pytest.mark.cupy
@on_gpu
async def test_a_library_that_is_capped_spills_below_its_cap():
    import cupy

    cupy.get_default_memory_pool().set_limit(40 * MiB)
    try:
        async with worker_with(SpillPolicy()) as (client, _):
            await make(client, "cupy", [4 * MiB] * 20)
    finally:
        cupy.get_default_memory_pool().set_limit(0)


@pytest.mark.torch
@on_gpu
async def test_pytorch_spills_below_its_memory_fraction():
    import torch

    torch.cuda.set_per_process_memory_fraction(0.5)
    try:
        async with worker_with(SpillPolicy()) as (client, _):
            await make(client, "torch", [10 * MiB] * 12)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@libraries("cupy", "torch")
def test_values_that_split_a_caches_blocks_fail_no_task(simulate_gpus, library):
    # PyTorch asks the driver for 20 MiB at least, so its GPU must be larger.
    memory, seeds = (400 * MiB, [6, 6]) if library == "torch" else (40 * MiB, [1, 4])

    async def main():
        async with worker_with(SpillPolicy()) as (client, worker):
            for seed in seeds:
                sizes = random.Random(seed).sample(range(1, memory // 10), 80)
                await client.cancel(await make(client, library, sizes))
                await emptied(worker)

    simulate_gpus([SimulatedGPU(memory)]).run(lambda: asyncio.run(main()))


def scatter_each(client, store, library):
    """Return the most that the store held when a ``scatter`` had returned."""
    futures, most = [], 0
    for _ in range(16):
        futures.append(client.scatter(empty(library, 10 * MiB), hash=False))
        most = max(most, store.statistics().device_bytes)
    return most


def scatter_in_task(library):
    with worker_client() as client:
        return scatter_each(client, get_worker().data, library)


@pytest.mark.parametrize(
    ("sender", "limit", "most"),
    # A value above the limit stays while its call holds it, and may meet the next.
    [("task", "auto", 80), ("client", "auto", 80), ("task", "5MiB", 20)],
)
@libraries("cupy", "numba", "torch")
def test_scatter_is_no_faster_than_spilling(
    simulate_gpus, library, sender, limit, most
):
    def main():
        # In one process nothing is serialized, so the values stay on the GPU.
        with Client(
            processes=False,
            n_workers=1,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as client:
            client.register_plugin(SpillPolicy(limit))
            if sender == "task":
                return client.submit(scatter_in_task, library).result()
            return scatter_each(client, client.cluster.workers[0].data, library)

    gpu = SimulatedGPU(100 * MiB, copy_rate="200MiB")
    assert 0 < simulate_gpus([gpu]).run(main) <= most * MiB


@libraries("cupy", "torch")
@on_gpu
def test_a_cache_that_serves_the_next_value_is_not_emptied(library):
    limit, releases = AutoLimit(0.8, GPU_MEMORY, DeviceMemory()), []
    limit.memory.release_caches = lambda: releases.append(1)
    values, size = [], 12 * MiB
    for _ in range(20):
        values.append(empty(library, size))
        limit.note_arrival(size)
        limit.update(len(values) * size, size)
        del values[: max(0, len(values) - limit.nbytes // size)]
        assert limit.shortfall(len(values) * size) == 0
    assert (len(values), releases, in_use()) == (8, [], 9 * size)


@on_gpu
async def test_the_idle_bytes_of_a_users_own_pool_are_free():
    from rmm import mr

    before = mr.get_per_device_resource(0)
    with driver.current_context():
        # The name keeps the base resource's callbacks alive while RMM lets go of it.
        pool = mr.PoolMemoryResource(driver_backed(), 116 * MiB)
    mr.set_per_device_resource(0, pool)
    try:
        async with worker_with(SpillPolicy()) as (client, worker):
            futures = await fill(client, 24, Pooled.filled, 2 * MiB)
            now = worker.data.statistics()
            assert (now.spill_count, now.limit) == (0, int(0.8 * GPU_MEMORY))
            futures = await fill(client, 80, Pooled.filled, 2 * MiB)
            await assert_intact(client, futures, 2 * MiB)
    finally:
        mr.set_per_device_resource(0, before)


@pytest.mark.gpu
def test_the_idle_bytes_of_a_users_own_async_pool_are_seen():
    require("rmm")

    def main():
        import rmm

        pool = rmm.mr.CudaAsyncMemoryResource(256 * MiB)
        rmm.mr.set_current_device_resource(pool)
        return [usage.idle for usage in DeviceMemory().usages()]

    (idle,) = Machine()(main)
    assert idle >= 256 * MiB


def fail_holding_arrays(library, runs_out):
    arrays = [empty(library, 56 * MiB) for _ in range(2)]
    if runs_out:
        empty(library, 56 * MiB)
    raise ValueError(len(arrays))


@pytest.mark.parametrize("runs_out", [True, False])
@libraries("numba", "torch")  # CuPy collects garbage itself
@on_gpu
async def test_a_failed_tasks_arrays_are_freed_for_the_next(library, runs_out):
    gc.disable()
    try:
        async with worker_with(SpillPolicy()) as (client, _):
            failed = client.submit(fail_holding_arrays, library, runs_out)
            with pytest.raises(Exception, match=r"(?i)out.of.memory|^2$"):
                await failed
            await make(client, "numba", [24 * MiB])
    finally:
        gc.enable()


def test_a_task_that_fails_on_the_host_starts_no_context(simulate_gpus):
    async def main():
        importlib.import_module("numba.cuda")
        async with worker_with(SpillPolicy()) as (client, _):
            await wait(client.submit(int, "one"))
            assert await client.submit(int, "2") == 2
            return driver.started_on() is None or driver.is_unused()

    assert simulate_gpus(1).run(lambda: asyncio.run(main()))


@libraries("cupy", "numba", "torch")
@on_gpu
async def test_what_is_spilled_leaves_the_gpu(library):
    async with worker_with(SpillPolicy(24 * MiB)) as (client, worker):
        futures = await make(client, library, [12 * MiB] * 4)
        await until(lambda: in_use() <= 24 * MiB)
        assert len(worker.data) == len(futures)


def test_a_spill_on_demand_that_succeeds_is_silent(simulate_gpus, capfd):
    async def main():
        import rmm

        level = rmm.get_logging_level()
        pool = RMMPool("8MiB", "8MiB", libraries=[], upstream=UPSTREAM)
        async with worker_with(pool, SpillPolicy(None)) as (client, worker):
            futures = await make(client, "pool", [MiB] * 8)
            del futures[::2]  # 4 MiB are free, in holes of 1 MiB
            await until(lambda: len(worker.data) == 4)
            await make(client, "pool", [3 * MiB])
            assert worker.data.statistics().spill_count
        assert rmm.get_logging_level() == level

    simulate_gpus(1).run(lambda: asyncio.run(main()))
    assert "exceeded" not in "".join(capfd.readouterr())


@on_gpu
async def test_a_displaced_pool_says_so_and_gives_its_memory_back():
    from rmm import mr

    def status():
        return WorkerRuntime.of(worker).describe()["pieces"]["rmm-pool"]["status"]

    def install(resource):
        mr.set_per_device_resource(0, resource)

    before = mr.get_per_device_resource(0)
    pool = RMMPool(0.5, libraries=[], upstream=UPSTREAM)
    async with worker_with(pool, SpillPolicy()) as (client, worker):
        memory = WorkerRuntime.of(worker).memory
        install(wrapper := mr.StatisticsResourceAdaptor(mr.get_per_device_resource(0)))
        assert status()["displaced"] is None

        with driver.current_context():
            theirs = mr.PoolMemoryResource(driver_backed(), 8 * MiB)
        install(theirs)
        await until(lambda: memory.pool is None)
        install(wrapper)
        await until(lambda: memory.pool is not None)
        assert status()["displaced"] is None

        address = wrapper.allocate(MiB)  # as PyTorch does, with no reference to it
        with logged() as messages:
            install(theirs)
            await until(lambda: messages)
        assert "put a PoolMemoryResource in the place of RMMPool" in messages[0]
        assert status()["displaced"] == "PoolMemoryResource"
        assert (status()["allocated"], in_use()) == (MiB, 72 * MiB)

        wrapper.deallocate(address, MiB)
        del wrapper
        await until(lambda: in_use() == 8 * MiB)
        assert status()["reserved"] == 0
        await client.unregister_worker_plugin("rmm-pool")
    assert mr.get_per_device_resource(0) is theirs
    install(before)
