"""The stock RMM wheel in real workers, over a base resource on the driver API."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from dask_gpusetup import RMMPool, SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB, in_process, wait_until
from tests.on_worker import UPSTREAM, allocate, driver_backed, free


def test_a_fraction_is_of_each_workers_own_gpu(simulate_gpus, cluster):
    sim = simulate_gpus([SimulatedGPU(size * MiB) for size in (256, 2048, 1024)])
    cluster.worker(*PRELOAD)
    cluster.worker(*PRELOAD)
    first = cluster.wait_for(2)
    cluster.client.register_plugin(RMMPool(0.5, upstream=driver_backed))
    assert [sim.used_memory(i) // MiB for i in range(3)] == [128, 1024, 0]

    cluster.worker(*PRELOAD)
    (address,) = set(cluster.wait_for_plugins(3)) - set(first)
    assert [sim.used_memory(i) // MiB for i in range(3)] == [128, 1024, 512]

    # This is what Dask's RMM plot draws.
    cluster.client.run(allocate, 8 * MiB, workers=[address])
    late = cluster.scheduler.workers[address]
    expected = {"rmm-used": 8 * MiB, "rmm-total": 512 * MiB}
    wait_until(lambda: late.metrics.get("rmm") == expected, "the pool's figures")


def test_the_maximum_holds_and_adaptors_count(simulator):
    async def main():
        from rmm import mr

        pool = RMMPool(
            "16MiB", "64MiB", upstream=UPSTREAM, statistics=True, track_allocations=True
        )
        async with in_process(plugins=[pool]):
            pointer = allocate(32 * MiB)
            with pytest.raises(MemoryError):
                allocate(48 * MiB)
            top = mr.get_per_device_resource(0)
            assert top.allocation_counts.current_bytes == 32 * MiB
            assert top.upstream_mr.get_allocated_bytes() == 32 * MiB
            assert isinstance(top.upstream_mr, mr.TrackingResourceAdaptor)
            free(pointer, 32 * MiB)

    simulator.run(lambda: asyncio.run(main()))


def test_direct_keeps_nothing_in_reserve(simulator):
    async def main():
        async with in_process(plugins=[RMMPool(kind="direct", upstream=UPSTREAM)]):
            before = driver.free_memory()
            pointer = allocate(32 * MiB)
            during = driver.free_memory()
            free(pointer, 32 * MiB)
            return before - during, before - driver.free_memory()

    assert simulator.run(lambda: asyncio.run(main())) == (32 * MiB, 0)


def test_a_pool_is_replaced_only_when_empty(simulate_gpus):
    async def main():
        async with in_process() as (client, _):
            await client.register_plugin(RMMPool(0.75, upstream=UPSTREAM))
            pointer = allocate(MiB)
            with pytest.raises(SetupError, match=r"1\.00 MiB in it is still in use"):
                await client.register_plugin(RMMPool(0.5, upstream=UPSTREAM))
            assert driver.free_memory() == 256 * MiB
            free(pointer, MiB)
            await client.register_plugin(RMMPool(0.5, upstream=UPSTREAM))
            assert driver.free_memory() == 512 * MiB

            with pytest.raises(SetupError, match="upstream returned 3"):
                await client.register_plugin(RMMPool(0.25, upstream=lambda: 3))
            assert driver.free_memory() == 512 * MiB

    simulate_gpus(1).run(lambda: asyncio.run(main()))


def test_a_runtime_that_cannot_work_is_not_taken_for_a_full_gpu(simulator):
    async def main():
        async with in_process() as (client, _):
            for pool in [RMMPool(0.5), RMMPool(), RMMPool(kind="direct", managed=True)]:
                with pytest.raises(SetupError, match=r"\(cudaError.*driver's CUDA 1"):
                    await client.register_plugin(pool)

    simulator.run(lambda: asyncio.run(main()))


def test_a_pool_that_fails_half_built_leaves_room_for_the_old_one(simulator, tmp_path):
    (tmp_path / "a file").touch()

    async def main():
        async with in_process() as (client, _):
            await client.register_plugin(RMMPool(0.75, upstream=UPSTREAM))
            logs = tmp_path / "a file/logs"
            with pytest.raises(SetupError, match="a file/logs"):
                await client.register_plugin(
                    RMMPool(0.5, upstream=UPSTREAM, log_directory=logs)
                )
            free(allocate(MiB), MiB)
            return driver.free_memory()

    assert simulator.run(lambda: asyncio.run(main())) == 256 * MiB


def test_a_later_pool_does_not_overwrite_an_earlier_ones_log(simulator, tmp_path):
    def names():
        from dask_gpusetup.pieces.rmm_pool.pools import _log_file

        first = Path(_log_file(str(tmp_path), "tcp://127.0.0.1:5"))
        first.with_suffix(".dev0.txt").touch()  # as RMM, which needs a GPU for it, does
        return first.stem, Path(_log_file(str(tmp_path), "tcp://127.0.0.1:5")).stem

    first, second = simulator.run(names)
    assert first.startswith("rmm_log_127-0-0-1-5_")
    assert second == f"{first}_2"


NEIGHBOUR = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
print(cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(768 << 20)), flush=True)
sys.stdin.read()
"""


def test_a_pool_waits_for_a_dying_neighbour_and_names_a_living_one(simulate_gpus):
    async def main():
        pool = RMMPool(0.5, upstream=UPSTREAM)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
            assert neighbour.stdout.readline() == b"0\n"
            async with in_process() as (client, _):
                with pytest.raises(SetupError) as caught:
                    await client.register_plugin(pool)
                threading.Timer(0.5, neighbour.kill).start()
                await client.register_plugin(pool)
                return str(caught.value), neighbour.pid, driver.free_memory()

    message, pid, left = simulate_gpus(1).run(lambda: asyncio.run(main()))
    assert "asked for 512.00 MiB" in message
    assert "256.00 MiB free" in message
    assert f"process {pid} (python" in message
    assert left == 512 * MiB
