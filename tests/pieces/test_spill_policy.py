"""SpillPolicy on a real worker, which shares a simulated process with its client."""

import asyncio
import inspect
import threading
from contextlib import asynccontextmanager

import dask
import distributed.worker
import pytest
from distributed import Event, wait
from distributed.spill import SpillBuffer

from dask_gpusetup import ConfigError, Device, RMMPool, SetupError, Slot, SpillPolicy
from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import MiB, in_process
from tests.on_worker import UPSTREAM
from tests.simulator.calls import require
from tests.store.arrays import Pooled, checksum, expected, numba_array
from tests.store.simulated import GPU_MEMORY, gpu_process, on_gpu

__all__ = ["gpu_process"]

GiB = 2**30
DEVICE = Device(0, "GPU-a", "NVIDIA A10", 20 * GiB)


def status(worker):
    return WorkerRuntime.of(worker).describe()["pieces"]["spill-policy"]["status"]


def pool(maximum):
    return RMMPool(maximum, maximum, libraries=[], upstream=UPSTREAM)


@asynccontextmanager
async def worker_with(*pieces, **options):
    async with in_process(**{"memory_limit": "8GiB", **options}) as (client, worker):
        for piece in pieces:
            await client.register_plugin(piece, name=piece.section)
        try:
            yield client, worker
        finally:
            worker.data.clear()  # so that the pool can go with the worker
            await emptied(worker)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def emptied(worker):
    """Wait until the worker has no values, and none is still being copied or freed."""
    store = worker.data
    await until(lambda: not store)
    if isinstance(store, DeviceStore):
        await until(lambda: not store.tier.ledger.allocations)
        await store.in_thread(store.tier.background.free_now)


async def fill(client, count, make=numba_array, nbytes=MiB):
    futures = client.map(make, range(count), nbytes=nbytes)
    await wait(futures)
    return futures


async def assert_intact(client, futures, nbytes=MiB):
    sums = await client.gather(client.map(checksum, futures, pure=False))
    assert sums == [expected(i, nbytes) for i in range(len(futures))]


@pytest.mark.parametrize(
    ("limit", "nbytes"),
    [("auto", 8 * GiB), (0.5, 5 * GiB), ("1GiB", GiB), (None, None), ("0", None)],
)
def test_the_limit_is_of_the_slot(limit, nbytes):
    plan = SpillPolicy(limit).plan(Slot(DEVICE, workers_per_gpu=2))
    assert (plan.figures, plan.env) == ({"device-limit": nbytes}, {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_limit": ""}, "device_limit='' is not a size"),
        ({"device_limit": 1.5}, "ambiguous"),
        ({"device_limit": "1"}, "ambiguous"),
        ({"pinned_limit": "lots"}, "pinned_limit='lots' is not a size"),
        ({"immutable": "perhaps"}, "not a yes or a no"),
        ({"cudf": True, "cudf_statistics": 3}, "from 0 to 2"),
        ({"cudf_statistics": 1}, "needs cudf=True"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        SpillPolicy(**arguments)


def test_plans():
    with pytest.raises(SetupError, match=r"above the 20\.00 GiB"):
        SpillPolicy("21GiB").plan(Slot(DEVICE))
    cudf = SpillPolicy(cudf=True, cudf_statistics=2)
    env = cudf.plan(Slot(DEVICE)).env
    assert (env["CUDF_SPILL"], env["CUDF_SPILL_STATS"]) == ("on", "2")
    assert cudf.plan(Slot()).figures == {"stands-down": "the worker has no GPU"}


@pytest.mark.parametrize(("immutable", "most"), [(False, 60), (True, 30)])
@on_gpu
async def test_copies_to_store_read_and_release(immutable, most):
    def copies_made():
        return status(worker)["spill-count"] + status(worker)["unspill-count"]

    policy = SpillPolicy(8 * MiB, immutable=immutable)
    async with worker_with(policy) as (client, worker):
        futures = await fill(client, 32)
        assert copies_made() == 24
        for _ in range(2):
            before = copies_made()
            # The worker learns of the whole pass before it starts, whatever the load.
            gate = Event("gate")
            await gate.clear()
            waiting = client.submit(lambda gate: gate.wait(), gate, pure=False)
            await until(lambda: worker.state.executing)
            reading = asyncio.create_task(assert_intact(client, futures))
            await until(lambda: len(worker.state.ready) == 32)
            await gate.set()
            await asyncio.gather(reading, waiting.result())
        assert copies_made() - before <= most

        before = copies_made()
        await client.cancel(futures)
        del waiting
        await emptied(worker)
        assert copies_made() == before
        assert status(worker)["device-bytes"] == status(worker)["host-bytes"] == 0


@on_gpu
async def test_a_pass_whose_tasks_come_one_at_a_time_moves_each_value_once_each_way():
    # With nothing known of later tasks, no order of eviction is sure to do better.
    async with worker_with(SpillPolicy(8 * MiB)) as (client, worker):
        futures = await fill(client, 32)
        for i, future in enumerate(futures):
            assert await client.submit(checksum, future) == expected(i)
        now = status(worker)
        assert now["unspill-count"] <= 32
        assert now["spill-count"] <= 24 + now["unspill-count"]


@on_gpu
async def test_a_fraction_to_pin_is_of_the_workers_host_memory():
    policy = SpillPolicy(MiB, pinned_limit=1 / 2048)  # of 8 GiB, not of the GPU
    async with worker_with(policy) as (client, worker):
        futures = await fill(client, 8)
        assert status(worker)["pinned-bytes"] == 4 * MiB
        await assert_intact(client, futures)


class OwnStore(dict):
    def __init__(self, worker_local_directory, label):
        self.made_with = worker_local_directory, label


@on_gpu
async def test_a_worker_that_we_build_is_given_its_store():
    async def stores(**options):
        options = SpillPolicy()._worker_options(options, Slot())
        async with in_process(**options) as (client, worker):
            given = worker.data
            await client.register_plugin(SpillPolicy(MiB))
            assert worker.data is worker.state.data is given
            await assert_intact(client, await fill(client, 3))
            assert status(worker)["spill-count"] >= 2
            return given.host, worker.local_directory

    settings = {"target": 0.25, "max-spill": "1GiB"}
    with dask.config.set(
        {f"distributed.worker.memory.{k}": v for k, v in settings.items()}
    ):
        host, _ = await stores(memory_limit="8GiB")
    assert (type(host), host.n, host.slow.data.max_weight) == (
        SpillBuffer,
        2 * GiB,
        GiB,
    )
    host, _ = await stores(memory_limit=0)
    assert type(host) is dict
    host, directory = await stores(data=(OwnStore, {"label": "mine"}))
    assert host.made_with == (directory, "mine")
    if "memory_target_fraction" in inspect.signature(distributed.Worker).parameters:
        with pytest.warns(FutureWarning):  # newer releases have no such keyword
            host, _ = await stores(memory_limit="8GiB", memory_target_fraction=0.125)
        assert host.n == GiB


@pytest.mark.parametrize("options", [{}, {"data": dict}, {"memory_limit": 0}], ids=str)
@on_gpu
async def test_joining_replacing_and_undoing_while_the_worker_holds_data(options):
    async with worker_with(**options) as (client, worker):
        own_store, own_handler = worker.data, worker.handlers["get_data"]
        own_fetch = distributed.worker.get_data_from_worker
        futures = await fill(client, 12)

        await client.register_plugin(SpillPolicy(4 * MiB), name="spill")
        await until(lambda: status(worker)["host-bytes"] == 8 * MiB)
        await client.register_plugin(SpillPolicy(2 * MiB), name="spill")
        await until(lambda: status(worker)["host-bytes"] == 10 * MiB)
        await assert_intact(client, futures)
        await until(lambda: set(worker.keys()) == {f.key for f in futures})

        store = worker.data
        unspills = store.statistics().unspill_count
        await client.unregister_worker_plugin("spill")
        assert store.statistics().unspill_count == unspills
        await assert_intact(client, futures)

        await client.cancel(futures)
        await until(lambda: worker.data is own_store)
        assert worker.state.data is own_store
        assert worker.handlers["get_data"] == own_handler
        assert distributed.worker.get_data_from_worker is own_fetch
        assert not own_store


def bytes_on_disk(dask_scheduler):
    return dask_scheduler.memory.spilled


@on_gpu
async def test_dasks_disk_tier_and_figures_and_a_close_that_moves_nothing():
    # No pause: the process is far larger than this limit.
    fractions = {"target": 0.5, "spill": False, "pause": False}
    with dask.config.set(
        {f"distributed.worker.memory.{k}": v for k, v in fractions.items()}
    ):
        async with in_process(memory_limit=9 * MiB) as (client, worker):
            await client.register_plugin(SpillPolicy(2 * MiB))
            futures = await fill(client, 16)
            tiers = ["device-bytes", "host-bytes", "disk-bytes"]
            await until(lambda: [status(worker)[t] // MiB for t in tiers] == [2, 4, 10])
            async with asyncio.timeout(120):  # for the next heartbeat
                while await client.run_on_scheduler(bytes_on_disk) <= 10 * MiB:
                    await asyncio.sleep(0.05)

            store = worker.data
            assert isinstance(store.host, SpillBuffer)
            assert store.fast
            # As Dask's memory monitor does. Buffers are unpinned in another thread.
            async with asyncio.timeout(120):
                while store.fast or status(worker)["pinned-bytes"]:
                    store.evict()
                    await asyncio.sleep(0)
            assert status(worker)["host-bytes"] == 0

            arrays = await client.gather(futures)
            assert list(map(checksum, arrays)) == list(map(expected, range(16)))
            await worker.close()
            assert store.statistics().unspill_count == 0


@on_gpu
async def test_auto_gives_way_to_a_neighbour_and_recovers():
    neighbour = copies.allocate_device(int(GPU_MEMORY * 0.8))
    async with worker_with(SpillPolicy()) as (client, worker):
        futures = await fill(client, 32, nbytes=2 * MiB)
        await assert_intact(client, futures, 2 * MiB)
        assert status(worker)["limit"] < GPU_MEMORY * 0.2
        del neighbour
        await until(lambda: status(worker)["limit"] == int(GPU_MEMORY * 0.8))


@on_gpu
async def test_auto_follows_a_pool_that_is_capped_at_half():
    async with worker_with(SpillPolicy(), pool(0.5)) as (client, worker):
        assert status(worker)["limit"] == int(GPU_MEMORY * 0.4)
        futures = await fill(client, 64, Pooled.filled, 2 * MiB)
        await assert_intact(client, futures, 2 * MiB)


def on_demand(maximum, **options):
    direct = RMMPool(maximum=maximum, kind="direct", libraries=[], upstream=UPSTREAM)
    return worker_with(direct, SpillPolicy(None), **options)


def scratch(array, nbytes):
    room = Pooled.empty(nbytes)
    return checksum(array), room.nbytes


def too_much(array):
    return [Pooled.empty(12 * MiB) for _ in range(3)]


@on_gpu
async def test_on_demand_a_task_fails_only_if_it_cannot_fit():
    async with on_demand(32 * MiB) as (client, worker):
        futures = await fill(client, 24, Pooled.filled)
        with pytest.raises(MemoryError):
            await client.submit(scratch, futures[0], 33 * MiB)
        assert status(worker)["spill-count"] == 0

        found = await client.submit(scratch, futures[0], 31 * MiB)
        assert found == (expected(0), 31 * MiB)
        assert status(worker)["device-bytes"] == MiB  # the task's own input

        failed = client.submit(too_much, futures[1])
        with pytest.raises(MemoryError):
            await failed
        found = await client.submit(scratch, futures[2], 31 * MiB)
        assert found == (expected(2), 31 * MiB)
        await assert_intact(client, futures)


def churn(seed, *inputs):
    """Allocate from the task's thread and from another, beside other such tasks."""
    made = []
    thread = threading.Thread(target=lambda: made.append(Pooled.filled(seed)))
    thread.start()
    room = Pooled.empty(2 * MiB)
    thread.join()
    return made[0], [checksum(array) for array in inputs], room.nbytes


@on_gpu
async def test_on_demand_from_many_threads():
    async with on_demand(24 * MiB, nthreads=4) as (client, worker):
        inputs = await fill(client, 32, Pooled.filled)
        pairs = [(i * 7 % 32, i * 11 % 32) for i in range(96)]
        results = [
            client.submit(churn, i, inputs[a], inputs[b])
            for i, (a, b) in enumerate(pairs)
        ]
        found = await client.gather(
            client.map(lambda r: (checksum(r[0]), *r[1]), results)
        )
        assert found == [
            tuple(map(expected, (i, *pair))) for i, pair in enumerate(pairs)
        ]
        assert status(worker)["unspill-count"] > 32


BOTH_RUN = threading.Barrier(2)


def two_steps(first, second):
    held = Pooled.empty(first)
    BOTH_RUN.wait(120)
    return held.nbytes + Pooled.empty(second).nbytes


@on_gpu
async def test_tasks_that_fit_only_one_at_a_time_take_turns():
    async with on_demand(32 * MiB, nthreads=2) as (client, _):
        turns = client.map(two_steps, [MiB, 20 * MiB], [20 * MiB, MiB])
        assert await client.gather(turns) == [21 * MiB] * 2

        # Each holds what the other waits for: one fails, and so lets the other go on.
        stuck = client.map(two_steps, [12 * MiB] * 2, [12 * MiB] * 2, pure=False)
        assert await client.gather(stuck, errors="skip") == [24 * MiB]


@on_gpu
async def test_memory_that_is_freed_just_after_the_failure_is_tried():
    async with on_demand(32 * MiB) as (client, worker):
        memory, others = WorkerRuntime.of(worker).memory, [Pooled.empty(20 * MiB)]
        handler = memory.on_out_of_memory
        memory.on_out_of_memory = lambda *args: others.clear() or handler(*args)
        assert await client.submit(lambda: Pooled.empty(20 * MiB).nbytes) == 20 * MiB


HOLDING, MAY_END = threading.Event(), threading.Event()


def hold(nbytes):
    held = Pooled.empty(nbytes)
    HOLDING.set()
    return MAY_END.wait(120) and held.nbytes


@on_gpu
async def test_a_task_whose_input_does_not_fit_yet_waits_for_another():
    async with on_demand(32 * MiB, nthreads=2) as (client, worker):
        (array,) = await fill(client, 1, Pooled.filled, 16 * MiB)
        holder = client.submit(hold, 24 * MiB)
        await until(HOLDING.is_set)
        reader = client.submit(checksum, array)
        try:
            await until(lambda: reader.done() or len(worker.state.executing) == 2)
            await client.run(int)  # the loop has tried to read the input by now
        finally:
            MAY_END.set()
        assert (await holder, await reader) == (24 * MiB, expected(0, 16 * MiB))


async def _on_unified_memory():
    async with worker_with(SpillPolicy(MiB)) as (client, worker):
        await assert_intact(client, await fill(client, 4))
        return status(worker)


def test_the_device_tier_is_inactive_on_unified_memory(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(unified_memory=True)])
    now = sim.run(lambda: asyncio.run(_on_unified_memory()))
    assert "host's own" in now["stands-down"]
    assert (now["limit"], now["device-bytes"], now["spill-count"]) == (None, 0, 0)


@pytest.fixture
def dask_cuda():
    require("dask_cuda")


@pytest.mark.usefixtures("dask_cuda")
@on_gpu
async def test_dask_cudas_store_is_left_in_charge():
    from dask_cuda.device_host_file import DeviceHostFile

    async with worker_with(SpillPolicy(), data=DeviceHostFile) as (client, worker):
        assert type(worker.data) is DeviceHostFile
        assert "dask-cuda's store" in status(worker)["stands-down"]
        with pytest.raises(SetupError, match="would ignore these settings"):
            await client.register_plugin(SpillPolicy(0.5))
