"""RMM's own resources, which allocate through the CUDA runtime."""

import asyncio
import csv
import ctypes
import os

import pytest

from dask_gpusetup import RMMPool, SetupError, visible_devices
from dask_gpusetup.hardware.cuda import driver
from tests.harness import PRELOAD, MiB, in_process, wait_until
from tests.simulator.calls import device_uuid, ok, pointer_attribute, require

pytestmark = pytest.mark.gpu

# The driver takes memory in large pages, and some for itself.
SLACK = 64 * MiB


@pytest.fixture(autouse=True)
def _rmm():
    require("rmm")


def figures(worker):
    """What Dask's RMM plot draws: the bytes in use, and those reserved."""
    found = worker.metrics["rmm"](worker)
    return found["rmm-used"], found["rmm-total"]


def round_trip(nbytes):
    import rmm

    data = os.urandom(nbytes)
    return rmm.DeviceBuffer.to_device(data).tobytes() == data


@pytest.mark.parametrize(
    ("kind", "size", "reserved"),
    [
        ("pool", "256MiB", 256 * MiB),
        ("async", "256MiB", 256 * MiB),
        ("arena", "256MiB", 512 * MiB),
        ("direct", None, 0),
    ],
)
def test_a_kind_reserves_limits_and_gives_back(on_host, kind, size, reserved):
    async def main():
        import rmm

        at_first = driver.free_memory()
        pool = RMMPool(size, "512MiB", kind)
        async with in_process() as (client, worker):
            await client.register_plugin(pool, name="pool")
            assert at_first - driver.free_memory() == pytest.approx(reserved, abs=SLACK)
            assert figures(worker) == (0, pytest.approx(reserved, abs=SLACK))

            held = rmm.DeviceBuffer(size=128 * MiB)
            assert figures(worker)[0] == 128 * MiB
            with pytest.raises(MemoryError):
                await client.submit(round_trip, 400 * MiB)
            assert await client.submit(round_trip, MiB)

            del held
            await client.unregister_worker_plugin("pool")
            with driver.current_context():
                driver.call("cuCtxSynchronize")
            assert at_first - driver.free_memory() < SLACK

    on_host(lambda: asyncio.run(main()))


@pytest.mark.parametrize(("threshold", "kept"), [(None, 512), ("128MiB", 128)])
def test_async_starts_empty_and_keeps_up_to_its_threshold(on_host, threshold, kept):
    async def main():
        import rmm

        pool = RMMPool(kind="async", release_threshold=threshold)
        async with in_process(plugins=[pool]) as (_, worker):
            assert figures(worker)[1] <= SLACK
            at_first = driver.free_memory()
            buffers = [rmm.DeviceBuffer(size=32 * MiB) for _ in range(16)]
            buffers.clear()
            with driver.current_context():
                driver.call("cuCtxSynchronize")
            expected = pytest.approx(kept * MiB, abs=SLACK)
            assert at_first - driver.free_memory() == expected
            assert figures(worker) == (0, expected)

    on_host(lambda: asyncio.run(main()))


@pytest.mark.parametrize("kind", ["pool", "direct"])
def test_managed_memory_is_shared_with_the_host(on_host, kind):
    """That it can exceed the GPU is not tried: asking for that can hang a card."""

    async def main():
        import rmm

        assert driver.free_memory() > 512 * MiB
        pool = RMMPool(
            "64MiB" if kind == "pool" else None, "128MiB", kind, managed=True
        )
        async with in_process(plugins=[pool]) as (_, worker):
            buffer = rmm.DeviceBuffer.to_device(b"managed")
            with driver.current_context():
                driver.call("cuCtxSynchronize")
                assert ok(pointer_attribute("IS_MANAGED", buffer.ptr))
            assert ctypes.string_at(buffer.ptr, 7) == b"managed"
            ctypes.memmove(buffer.ptr, b"written", 7)
            assert buffer.tobytes() == b"written"

            # The driver would grant this, so it is the pool's maximum that refuses.
            with pytest.raises(MemoryError):
                rmm.DeviceBuffer(size=256 * MiB)
            assert 0 < figures(worker)[0] < MiB

    on_host(lambda: asyncio.run(main()))


def test_the_log_and_the_statistics_see_each_allocation(on_host, tmp_path):
    logs = tmp_path / "logs"

    async def main():
        import rmm.statistics

        pool = RMMPool(
            "64MiB", log_directory=str(logs), track_allocations=True, statistics=True
        )
        async with in_process(plugins=[pool], name="logged") as (client, _):
            assert await client.submit(round_trip, 3 * MiB)
            counts = rmm.statistics.get_statistics()
            assert (counts.current_bytes, counts.peak_bytes) == (0, 3 * MiB)

    on_host(lambda: asyncio.run(main()))
    (log,) = logs.glob("rmm_log_logged_*")
    rows = csv.DictReader(log.read_text().splitlines())
    seen = [(row["Action"], int(row["Size"])) for row in rows]
    assert seen[-2:] == [("allocate", 3 * MiB), ("free", 3 * MiB)]


def test_each_pools_log_is_kept_and_written_while_it_runs(on_host, tmp_path):
    def logged():
        return [f",{3 * MiB}," in log.read_text() for log in tmp_path.glob("rmm_*")]

    async def main():
        async with in_process() as (client, _):
            for size in ("64MiB", "128MiB"):
                await client.register_plugin(RMMPool(size, log_directory=tmp_path))
                assert await client.submit(round_trip, 3 * MiB, pure=False)
            await asyncio.to_thread(wait_until, lambda: logged() == [True, True])

    on_host(lambda: asyncio.run(main()))


def test_the_whole_gpu_does_not_fit_beside_a_context(on_host):
    if visible_devices()[0].unified_memory:
        pytest.skip("this would take all of the host's memory")

    async def main():
        async with in_process() as (client, _):
            with pytest.raises(SetupError, match=r"asked for .* free of .* held by"):
                await client.register_plugin(RMMPool(1.0))
            await client.register_plugin(RMMPool(0.8))
            assert await client.submit(round_trip, MiB)

    on_host(lambda: asyncio.run(main()))


def where_a_buffer_goes():
    import rmm
    from distributed import get_worker

    buffer = rmm.DeviceBuffer(size=MiB)
    ordinal = ok(pointer_attribute("DEVICE_ORDINAL", buffer.ptr))
    return device_uuid(ordinal), figures(get_worker())


@pytest.mark.parametrize("flags", [PRELOAD, ()], ids=["preloaded", "stock"])
def test_each_workers_tasks_use_a_pool_on_its_own_gpu(cluster, flags):
    count = min(len(visible_devices()), 2)
    for _ in range(count):
        cluster.worker(*flags)
    addresses = cluster.wait_for(count)
    cluster.client.register_plugin(RMMPool("256MiB"))
    found = dict(
        cluster.client.submit(where_a_buffer_goes, workers=[a], pure=False).result()
        for a in addresses
    )
    assert list(found.values()) == [(MiB, 256 * MiB)] * count
