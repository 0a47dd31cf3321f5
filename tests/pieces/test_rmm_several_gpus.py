"""A worker with two GPUs, and an RMM pool on each."""

import asyncio

import pytest

from dask_gpusetup import DeviceAssignment, RMMPool, SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.pieces.rmm_pool import piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from tests.harness import MiB, wait_until
from tests.on_worker import UPSTREAM
from tests.share.work import on_worker, status

PAIR = DeviceAssignment(gpus_per_worker=2)


def used():
    return [1024 - driver.free_memory(ordinal) // MiB for ordinal in (0, 1)]


def resources():
    from rmm import mr

    return [mr.get_per_device_resource(ordinal) for ordinal in (0, 1)]


def test_a_pool_is_on_each_gpu_and_is_undone(simulator):
    """The kinds "arena" and "async" need real GPUs."""

    async def scenario(client, worker):
        memories, before, asked = WorkerRuntime.of(worker).memories, resources(), []
        for ordinal in (0, 1):
            memories[ordinal].on_out_of_memory = lambda *_, n=ordinal: asked.append(n)
        for kind, size, idle, busy in [
            ("pool", 0.25, [256, 256], [256, 256]),
            ("direct", None, [0, 0], [0, 8]),
        ]:
            pool = RMMPool(size, 0.25, kind, upstream=UPSTREAM, statistics=True)
            await client.register_plugin(pool, name="pool")
            assert used() == idle
            pointer = resources()[1].allocate(8 * MiB)
            assert used() == busy
            counts = [top.allocation_counts.current_bytes for top in resources()]
            assert counts == [memories[n].pool.allocated() for n in (0, 1)]
            found = status(worker, "rmm-pool")
            assert [gpu["allocated"] for gpu in found["by-device"]] == [0, 8 * MiB]
            totals = {"rmm-used": 8 * MiB, "rmm-total": sum(busy) * MiB}
            assert worker.metrics["rmm"](worker) == totals
            assert [found["allocated"], found["reserved"]] == list(totals.values())

            with pytest.raises(MemoryError):
                resources()[1].allocate(250 * MiB)
            assert asked.pop() == 1
            with pytest.raises(SetupError, match=r"8\.00 MiB in it is still in use"):
                await client.register_plugin(RMMPool(upstream=UPSTREAM), name="other")
            resources()[1].deallocate(pointer, 8 * MiB)

        await client.unregister_worker_plugin("pool")
        assert (used(), resources(), asked) == ([0, 0], before, [])
        assert [memories[ordinal].pool for ordinal in (0, 1)] == [None, None]

    on_worker(simulator, scenario, PAIR)


def test_a_failure_or_a_displacement_on_the_second_gpu(simulator):
    async def scenario(client, worker):
        from rmm import mr

        piece._PREDECESSOR_WAIT_SECONDS = 0
        await client.register_plugin(RMMPool(0.25, upstream=UPSTREAM), name="pool")
        with driver.current_context(1):
            driver.call("cuMemAlloc", 512 * MiB)
        with pytest.raises(SetupError, match=r"768\.00 MiB, but GPU 1 .* 512\.00 MiB"):
            await client.register_plugin(RMMPool(0.75, upstream=UPSTREAM), name="pool")
        assert used() == [256, 768]

        mr.set_per_device_resource(1, other := mr.CudaMemoryResource())
        await asyncio.to_thread(wait_until, lambda: used() == [256, 512])
        found = status(worker, "rmm-pool")
        assert found["displaced"] == "CudaMemoryResource"
        assert found["by-device"][0]["displaced"] is None
        await client.unregister_worker_plugin("pool")
        assert (used(), resources()[1]) == ([0, 512], other)

    on_worker(simulator, scenario, PAIR)
