"""A worker with several GPUs spills on each by itself, and returns what left."""

import asyncio
import sys

import pytest
from distributed import protocol, wait

from dask_gpusetup import DeviceAssignment, SpillPolicy, visible_devices
from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.device_bytes import DeviceBytes
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.testing import SimulatedGPU, queue_kernel
from dask_gpusetup.transfer.encoder import Recipient, encode
from tests.harness import MiB
from tests.pieces.test_spill_policy import pool, status, until, worker_with
from tests.simulator.calls import side_stream
from tests.store.arrays import (
    Labelled,
    checksum,
    expected,
    gpu_of,
    numba_array,
    pattern,
    synchronize,
)
from tests.store.simulated import logged, on_the_wire, put, sent

TWO = DeviceAssignment(gpus_per_worker=2)
LIBRARIES = [
    "numba",
    pytest.param("cupy", marks=pytest.mark.cupy),
    pytest.param("torch", marks=pytest.mark.torch),
]


@pytest.fixture
def two_gpus(machine):
    if not machine.simulator and len(visible_devices()) < 2:
        pytest.skip("needs two GPUs")
    return machine


def make(seed, gpu, library="numba", nbytes=MiB):
    if library == "torch":
        import torch

        return torch.from_numpy(pattern(seed, nbytes)).to(f"cuda:{gpu}")
    if library == "cupy":
        import cupy

        with cupy.cuda.Device(gpu):
            return cupy.asarray(pattern(seed, nbytes))
    with driver.current_context(gpu):
        return numba_array(seed, nbytes)


def found(array):
    return gpu_of(array), checksum(array)


def store_on_two(first, second):
    driver.set_own_count(2)
    return DeviceStore({}, [Limit(first), Limit(second)])


def on_each(store):
    return [gpu.device_bytes for gpu in store.statistics().by_device]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_value_returns_to_the_gpu_that_it_left(two_gpus, library):
    def with_a_view(whole):
        return [make(0, 0, library), make(1, 1, library), whole, whole[8:]]

    def main():
        store = store_on_two(0, 0)
        with logged() as messages:
            put(store, "x", with_a_view(make(2, 1, library)))
            put(store, "labelled", Labelled("a", make(3, 1)))
        assert (on_each(store), messages) == ([0, 0], [])
        wanted = [(0, expected(0)), (1, expected(1)), (1, expected(2))]
        # Sent first from its host copy, and then from the GPUs.
        for value in sent(store, "x"), store["x"], sent(store, "x"):
            assert list(map(found, value[:3])) == wanted
            start, view = (a.__cuda_array_interface__["data"][0] for a in value[2:])
            assert view == start + 8
        assert on_each(store) == [MiB, 2 * MiB]
        assert found(store["labelled"].array) == (1, expected(3))

        if library != "numba":  # whose empty arrays are on no GPU
            put(store, "empty", [make(0, 1, library)[:0], make(0, 0, library)])
            device = store["empty"][0].device
            assert (device.id if library == "cupy" else device.index) == 1

        frames = list(map(bytearray, on_the_wire(store, "x")))
        driver.set_own_count(1)  # as on a receiver that has fewer
        assert [found(array)[0] for array in protocol.loads(frames)[0]] == [0] * 4

    two_gpus(main)


@pytest.mark.torch
def test_a_model_keeps_its_layers_where_they_were(two_gpus):
    def layers(model):
        return [(str(p.device), p.tolist()) for p in model.parameters()]

    def main():
        from torch import nn

        models = [nn.Sequential(*(nn.Linear(4, 4).cuda(n % 2) for n in range(4)))]
        store, wanted = store_on_two(0, 0), layers(models[0])
        put(store, "x", models.pop())
        assert on_each(store) == [0, 0]
        assert layers(sent(store, "x")) == layers(store["x"]) == wanted

    two_gpus(main)


def test_room_is_made_only_on_the_gpu_that_lacks_it(two_gpus):
    def main():
        store = store_on_two(4 * MiB, 2 * MiB)
        put(store, "oldest", make(0, 0))
        put(store, "both", [make(1, 0), make(2, 1)])
        for seed in (3, 4):
            put(store, seed, make(seed, 1))
        now = store.statistics()
        assert (on_each(store), now.spill_count) == ([2 * MiB, 2 * MiB], 1)
        assert (now.limit, now.device_bytes) == (6 * MiB, 4 * MiB)
        assert not store.is_spilled("oldest")

        assert list(map(found, store["both"])) == [(0, expected(1)), (1, expected(2))]
        assert (store.statistics().unspill_count, store.is_spilled(3)) == (1, True)
        assert store.spill_on_demand(MiB, 1)
        assert on_each(store) == [2 * MiB, MiB]
        store.clear()
        assert on_each(store) == [0, 0]

    two_gpus(main)


def test_a_value_that_arrives_makes_room_where_it_goes(two_gpus):
    def main():
        sender, store = store_on_two(0, 0), store_on_two(2 * MiB, 2 * MiB)
        for seed in range(4):
            put(store, seed, make(seed, seed % 2))
        to = Recipient(serializers=("dask", "pickle"))
        arrived = encode(make(4, 1), {}, to, sender, True)
        assert found(store.loader.decode(arrived)) == (1, expected(4))
        assert on_each(store) == [2 * MiB, MiB]

    two_gpus(main)


def test_memory_may_be_freed_at_any_moment_of_entering_a_context(simulator):
    """The garbage collector runs finalizers wherever a thread happens to be."""

    def main():
        garbage = [copies.allocate_device(256) for _ in range(500)]
        sys.setprofile(lambda *_: garbage.pop())
        with copies.worker_context:
            sys.setprofile(None)
            inside = int(driver.call("cuCtxGetCurrent"))
        assert inside == int(driver.primary_context())
        assert not int(driver.call("cuCtxGetCurrent"))

    simulator.run(main)


def test_a_spill_waits_for_the_kernels_of_its_gpu(simulator):
    def main():
        store = store_on_two(0, 0)
        arrays = [make(0, 1)]
        address = arrays[0].__cuda_array_interface__["data"][0]
        with driver.current_context(1):
            synchronize()
            queue_kernel(0.2, {address: pattern(1)}, stream=side_stream())
        put(store, "x", arrays.pop())
        return found(store["x"])

    assert simulator.run(main) == (1, expected(1))


@pytest.mark.parametrize("library", LIBRARIES)
def test_tasks_make_and_read_several_times_the_memory(simulate_gpus, library):
    """The second GPU gets three values for each of the first's, and has a neighbour."""
    size, places = 4 * MiB, [int(seed % 4 > 0) for seed in range(48)]

    async def main():
        async with worker_with(TWO, SpillPolicy()) as (client, worker):
            with driver.current_context(1):
                neighbour = copies.allocate_device(24 * MiB)
            arrays = client.map(make, range(48), places, library=library, nbytes=size)
            await wait(arrays)
            # The limit follows free memory, and a spill may follow the last task.
            await until(lambda: not worker.data.tier.is_over_limit())
            first, second = status(worker)["by-device"]
            assert first == {"device-bytes": 12 * size, "limit": int(0.8 * 128 * MiB)}
            assert 0 < second["device-bytes"] <= 104 * MiB
            assert second["limit"] < first["limit"]
            seen = await client.gather(client.map(found, arrays))
            del neighbour
            return seen

    seen = simulate_gpus([SimulatedGPU(128 * MiB)] * 3).run(lambda: asyncio.run(main()))
    assert seen == [(gpu, expected(seed, size)) for seed, gpu in enumerate(places)]


def test_a_full_pool_spills_its_own_gpu(simulate_gpus):
    def pooled(seed, gpu):
        with driver.current_context(gpu):
            return Labelled(str(seed), DeviceBytes.allocate(4 * MiB))

    async def main():
        pieces = TWO, pool(16 * MiB), SpillPolicy(None)
        async with worker_with(*pieces) as (client, worker):
            await wait(kept := client.map(pooled, range(2), gpu=0))
            await wait(arrays := client.map(pooled, range(12), gpu=1))
            first, second = (gpu["device-bytes"] for gpu in status(worker)["by-device"])
            assert (first, second) == (8 * MiB, 16 * MiB)
            places = client.map(lambda value: found(value.array)[0], kept + arrays)
            return await client.gather(places)

    places = simulate_gpus(2).run(lambda: asyncio.run(main()))
    assert places == [0] * 2 + [1] * 12
