"""cuDF's tables on a worker that is short of memory, also where cuDF spills."""

import gc
from contextlib import asynccontextmanager

import numpy as np
import pyarrow as pa
import pytest
from distributed import wait

from dask_gpusetup import RMMPool, SpillPolicy
from dask_gpusetup.pieces.health_check.leaks import LeakWatch
from dask_gpusetup.pieces.spill_policy.out_of_memory import OnDemand
from dask_gpusetup.runtime import cudf_spilling
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from tests.cudf_tables.simulated import (
    DeviceBuffer,
    import_cudf,
    numbers,
    numbers_in,
    rows_of,
    upload,
)
from tests.harness import MiB
from tests.on_worker import UPSTREAM, driver_backed
from tests.pieces import test_spill_policy
from tests.store.simulated import GPU_MEMORY, gpu_process, on_gpu

__all__ = ["gpu_process"]

pytestmark = [pytest.mark.rapids, pytest.mark.slow]


@asynccontextmanager
async def worker_with(*pieces):
    """A worker that leaves RMM as it was, even if garbage still holds its pool."""
    from rmm import mr

    before = mr.get_per_device_resource(0)
    try:
        async with test_spill_policy.worker_with(*pieces) as found:
            yield found
    finally:
        mr.set_per_device_resource(0, before)


def pool(nbytes):
    return RMMPool(maximum=nbytes, kind="direct", libraries=[], upstream=UPSTREAM)


def split(first, nbytes, count):
    """As dask-cudf splits a partition: into slices of one table."""
    table, rows = numbers(first, nbytes), nbytes // 8 // count
    return {n: rows_of(table, n * rows, (n + 1) * rows) for n in range(count)}


def concatenate(pieces, after):
    values = np.concatenate(list(map(numbers_in, pieces)))
    return import_cudf().DataFrame._from_data({"n": upload(pa.array(values))})


def total(frame):
    return int(numbers_in(frame).sum())


async def pieces_of(client, tables, nbytes, count):
    """For each table, the futures of its pieces."""
    firsts = range(0, tables * nbytes // 8, nbytes // 8)
    groups = client.map(split, firsts, nbytes=nbytes, count=count)
    pieces = [[client.submit(dict.get, g, n) for n in range(count)] for g in groups]
    await wait(pieces)
    return pieces


@on_gpu
async def test_one_failed_allocation_makes_room_among_slices_that_fill_the_pool():
    import_cudf()
    calls, call = [], OnDemand.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OnDemand, "__call__", lambda *a: calls.append(1) or call(*a))
        async with worker_with(pool(16 * MiB), SpillPolicy(None)) as (client, _):
            (pieces,) = await pieces_of(client, 1, 16 * MiB, 32)
            assert await client.submit(lambda: len(numbers(0, 8 * MiB))) == MiB
            assert len(calls) == 1
            totals = await client.gather(client.map(total, pieces))
    assert totals == np.arange(2 * MiB).reshape(32, -1).sum(axis=1).tolist()


@on_gpu
async def test_a_shuffle_just_above_the_limit_spills_few_of_its_tables():
    import_cudf()
    async with worker_with(SpillPolicy(17 * MiB)) as (client, worker):
        pieces = await pieces_of(client, 8, 2 * MiB, 8)
        before = DeviceBuffer.allocated
        graph = {}
        for n, column in enumerate(zip(*pieces, strict=True)):
            graph["joined", n] = concatenate, list(column), n and ("total", n - 1)
            graph["total", n] = total, ("joined", n)
        futures = client.get(graph, [("total", n) for n in range(8)], sync=False)
        del pieces, column, graph
        totals = await client.gather(futures)
        spilled = worker.data.statistics().spill_bytes
    assert totals == np.arange(2 * MiB).reshape(8, 8, -1).sum(axis=(0, 2)).tolist()
    assert 0 < spilled <= 4 * MiB
    assert DeviceBuffer.allocated - before <= 16 * MiB + spilled


def unpack(nbytes):
    """As the last step of a P2P shuffle, which hides the cause of its failure."""
    try:
        return len(numbers(0, nbytes))
    except Exception as error:
        raise RuntimeError("P2P failed during unpack phase") from error


@on_gpu
async def test_without_a_pool_an_allocation_of_cudfs_makes_room():
    import rmm

    import_cudf()
    async with worker_with() as (client, _):
        # In place of RMM's default resource, which needs NVIDIA's runtime.
        await client.submit(lambda: rmm.mr.set_per_device_resource(0, driver_backed()))
        await client.register_plugin(SpillPolicy())
        idle = client.map(numbers, range(10), nbytes=8 * MiB)
        await wait(idle)
        assert await client.submit(unpack, GPU_MEMORY // 2) == GPU_MEMORY // 16
        totals = await client.gather(client.map(total, idle))
    assert totals == [int(np.arange(n, n + MiB).sum()) for n in range(10)]


@asynccontextmanager
async def with_cudfs_switch(*pieces):
    """A worker in a process where cuDF's option is on, and it has made no buffer."""
    cudf = import_cudf()
    module = cudf.core.buffer.spill_manager
    gc.collect()
    with pytest.MonkeyPatch.context() as patch, cudf.option_context("spill", True):
        patch.setattr(module, "_global_manager", None)
        patch.setattr(module, "_global_manager_uninitialized", True)
        async with worker_with(*pieces) as found:
            yield found


@pytest.mark.parametrize("policy", [[], [SpillPolicy()]], ids=["alone", "with policy"])
@on_gpu
async def test_cudfs_own_switch_works_beside_a_pool(policy):
    async with with_cudfs_switch(pool(8 * MiB), *policy) as (client, _):
        frames = client.map(numbers, range(12), nbytes=MiB)
        await wait(frames)
        assert 0 < cudf_spilling.device_bytes() <= 8 * MiB
        totals = await client.gather(client.map(total, frames))
    assert totals == [int(np.arange(n, n + MiB // 8).sum()) for n in range(12)]


@on_gpu
async def test_frames_that_cudf_spills_itself_are_no_leak():
    async def unexplained():
        runtime = WorkerRuntime.of(worker)
        watch = LeakWatch(runtime, runtime.slot.devices, 0.5)
        await watch.measure()
        return watch._growths[0].level

    async with with_cudfs_switch(SpillPolicy()) as (client, worker):
        frames = client.map(numbers, range(4), nbytes=4 * MiB)
        await wait(frames)
        assert cudf_spilling.device_bytes() == 16 * MiB
        assert await unexplained() == 0
        leaked = DeviceBuffer(size=10 * MiB)
        assert await unexplained() == 10 * MiB
        del leaked
