"""Each task of a worker with several GPUs computes on one that is free."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from distributed import Event, Nanny, get_worker, wait, worker_client

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    ResourceTags,
    SpillPolicy,
    current_device,
    current_slot,
)
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime import task_gpus
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.settings import travel
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK, PRELOAD, MiB, in_process, wait_until
from tests.health.test_several_gpus import poison
from tests.pieces.test_spill_policy import until
from tests.pieces.test_spill_several_gpus import LIBRARIES, found, make
from tests.store.arrays import expected, gpu_of, numba_array, pattern

ONE = {"GPU": 1}


def gpu():
    return current_slot().devices.index(current_device())


def upload(seed, library="numba"):
    """As a user would, naming no device."""
    if library == "torch":
        import torch

        return torch.from_numpy(pattern(seed)).cuda()
    if library == "cupy":
        import cupy

        with cupy.cuda.Device(0):  # which must lead back to the task's own
            pass
        return cupy.asarray(pattern(seed))
    return numba_array(seed)


def seen(*arrays):
    return gpu(), *map(found, arrays)


def hold(name, function=gpu, *args):
    """Note the task's GPU, and keep it until the test lets go."""
    worker = get_worker()
    worker.started[name] = gpu()
    assert worker.ends.setdefault(name, threading.Event()).wait(200)
    return function(*args)


class Bench:
    def __init__(self, client, worker):
        self.client, self.worker = client, worker
        self.gate = WorkerRuntime.of(worker).gate
        worker.started, worker.ends = {}, {}
        self.futures = {}

    def submit(self, name, resources, *call):
        self.futures[name] = self.client.submit(
            hold, name, *call, key=f"task-{name}", resources=resources
        )

    async def started(self, name):
        await until(lambda: name in self.worker.started)
        return self.worker.started[name]

    async def start(self, name, resources=ONE, *call):
        self.submit(name, resources, *call)
        return await self.started(name)

    async def held_back(self, name, resources, *call):
        self.submit(name, resources, *call)
        await until(lambda: f"task-{name}" in self.gate.schedule.waiting)
        assert await self.run(abs, -1) == 1
        assert name not in self.worker.started

    async def end(self, name):
        self.worker.ends.setdefault(name, threading.Event()).set()
        await wait(self.futures[name])
        return self.futures[name]

    async def run(self, *call, **options):
        return await self.client.submit(*call, pure=False, **options)

    async def stored(self, *call):
        await wait(future := self.client.submit(*call, pure=False))
        return future


@asynccontextmanager
async def bench(count, pieces, nthreads=6):
    setup = GPUSetup(DeviceAssignment(gpus_per_worker=count), ResourceTags(), *pieces)
    options = {"nthreads": nthreads, "memory_limit": "8GiB"}
    async with in_process(plugins=[setup], **options) as (client, worker):
        try:
            yield Bench(client, worker)
        finally:
            for end in worker.ends.values():
                end.set()


def play(machine, scenario, *pieces, count=2, **options):
    async def main():
        async with bench(count, pieces, **options) as it:
            return await scenario(it)

    return getattr(machine, "run", machine)(lambda: asyncio.run(main()))


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_task_has_a_gpu_and_its_inputs_come_to_it(simulator, library):
    async def scenario(it):
        for n in range(3):
            assert await it.start(n, ONE, upload, n, library) == n
        arrays = [await it.end(n) for n in range(3)]
        for resources in (ONE, None):
            for n, array in enumerate(arrays):
                result = await it.run(seen, array, resources=resources)
                assert result == (n, (n, expected(n)))
            # Of inputs on two GPUs, the smaller part is copied.
            more = await it.stored(lambda _: [upload(7, library)], arrays[2])
            inputs = arrays[1], arrays[2], more
            result = await it.run(
                lambda a, b, c: seen(a, b, *c), *inputs, resources=resources
            )
            assert result == (2, *[(2, expected(seed)) for seed in (1, 2, 7)])
        first = await it.run(seen, *arrays[:2], resources=ONE)
        assert first == (0, (0, expected(0)), (0, expected(1)))
        # The stored values have not moved, and a task with all GPUs gets them as is.
        every = await it.run(seen, *arrays[1:], resources={"GPU": 3})
        assert every == (0, (1, expected(1)), (2, expected(2)))

    play(simulator, scenario, SpillPolicy(), count=3)


def test_parts_of_a_gpu_and_several_gpus(simulator):
    async def scenario(it):
        half, slot = {"GPU": 0.5}, WorkerRuntime.of(it.worker).slot
        by_memory = {"GPU-MEMORY": slot.memory // 2}
        assert [await it.start(n, half) for n in range(3)] == [0, 1, 2]
        assert await it.start("memory", by_memory) == 3
        # Dask counts room for this one, but no GPU is wholly free.
        await it.held_back("whole", ONE)
        await it.end(2)
        assert await it.started("whole") == 2
        await it.end("whole")
        await it.held_back("pair", {"GPU": 2})
        await it.end("memory")
        assert await it.started("pair") == 2
        assert [await it.start(n, half) for n in (4, 5)] == [0, 1]
        assert await it.run(gpu) == 0

    play(simulator, scenario, count=4)


def test_a_task_waits_for_the_gpu_of_its_inputs(simulator):
    def secedes(array):
        with worker_client():
            return hold("seceded")

    async def scenario(it):
        array = await it.stored(make, 0, 1)
        assert await it.start("a", ONE, seen, array) == 1
        await it.held_back("cancelled", ONE, seen, array)
        await it.futures["cancelled"].cancel()
        await until(lambda: "task-cancelled" not in it.gate.tickets)
        assert await it.run(gpu, resources=ONE) == 0

        # A running task that is cancelled keeps its GPU until it returns.
        await it.held_back("b", ONE, seen, array)
        await it.futures["a"].cancel()
        await until(lambda: it.gate.schedule.is_cancelled("task-a"))
        assert "b" not in it.worker.started
        it.worker.ends["a"].set()
        assert await it.started("b") == 1
        await it.end("b")
        assert "cancelled" not in it.worker.started

        # One that has seceded may be waiting for the next, so it holds none back.
        it.futures["seceded"] = it.client.submit(secedes, array, resources=ONE)
        assert await it.started("seceded") == 1
        await until(it.gate.schedule.seceded_keys)
        assert (await it.run(seen, array, resources=ONE))[0] == 1
        await it.end("seceded")

        # Tasks that wait for each other unseen share the GPU in the end.
        task_gpus._PATIENCE = 0.1
        assert [await it.start(name, ONE, seen, array) for name in "cd"] == [1, 1]

    play(simulator, scenario, SpillPolicy())


def test_spilled_inputs_and_those_that_have_arrived(simulator):
    async def scenario(it):
        store = it.worker.data
        assert await it.start("busy") == 0
        spilled = it.client.submit(upload, 1, resources=ONE)
        await wait(spilled)
        await it.end("busy")
        await store.in_thread(store.spill_on_demand, MiB, 1)
        assert store.is_spilled(spilled.key)
        assert await it.run(seen, spilled, resources=ONE) == (1, (1, expected(1)))

        setup = GPUSetup(DeviceAssignment(gpus_per_worker=2), SpillPolicy())
        scheduler = it.client.scheduler.address
        env = {"GPUSETUP_SETTINGS": travel.encode(setup)}
        async with Nanny(
            scheduler, preload="dask_gpusetup", env=env, **LOOPBACK
        ) as peer:
            there = {"workers": [peer.worker_address]}
            second, first = (it.client.submit(make, n, n, **there) for n in (1, 0))
            assert await it.run(seen, second, resources=ONE) == (1, (1, expected(1)))
            # A value from a peer's first GPU, as from a peer with one, goes to any.
            assert await it.start("again") == 0
            assert await it.run(seen, first, resources=ONE) == (1, (1, expected(0)))
            assert store.statistics().by_device[0].device_bytes == 0
            await it.end("again")

    play(simulator, scenario, SpillPolicy())


def test_a_program_that_places_its_own_values_gets_them_as_they_are(simulator):
    async def scenario(it):
        arrays = [await it.stored(make, n, n) for n in (0, 1)]
        return await it.run(seen, *arrays)

    result = play(simulator, scenario, SpillPolicy())
    assert result == (0, (0, expected(0)), (1, expected(1)))


def test_the_thread_gets_its_device_back_and_inputs_count_without_spilling(simulator):
    def strays():
        driver.call("cuCtxSetCurrent", driver.primary_context(2))
        raise ValueError(gpu())

    async def scenario(it):
        array = await it.stored(make, 0, 1)
        assert await it.run(seen, array, resources=ONE) == (1, (1, expected(0)))
        assert await it.run(gpu) == 0
        with pytest.raises(ValueError, match="2"):
            await it.run(strays, resources=ONE)
        assert await it.run(gpu) == 0

    play(simulator, scenario, count=3, nthreads=1)


class Model:
    def __init__(self):
        self.weights = upload(0)

    def where(self):
        return gpu_of(self.weights), gpu_of(upload(1))


def test_actors_spread_and_their_methods_follow(simulator):
    async def scenario(it):
        actors = [await it.run(Model, actor=True, resources=ONE) for _ in range(2)]
        assert await it.run(gpu, resources={"GPU": 2}) == 0
        return [await actor.where() for actor in actors * 2]

    assert play(simulator, scenario, SpillPolicy()) == [(0, 0), (1, 1)] * 2


def test_a_worker_with_one_gpu_has_no_hook(simulator):
    async def scenario(it):
        return "execute" in vars(it.worker), await it.run(gpu, resources=ONE)

    assert play(simulator, scenario, count=1) == (False, 0)


def test_tasks_combine_several_times_the_memory_of_their_gpus(simulate_gpus):
    size, count = 4 * MiB, 32

    async def scenario(it):
        places = [seed % 2 for seed in range(count)]
        arrays = it.client.map(make, range(count), places, nbytes=size, resources=ONE)
        await wait(arrays)
        pairs = it.client.map(seen, arrays, arrays[::-1], resources=ONE)
        for seed, (own, *both) in enumerate(await it.client.gather(pairs)):
            assert both == [(own, expected(n, size)) for n in (seed, count - 1 - seed)]
        return it.worker.data.statistics().unspill_count

    assert play(simulate_gpus([SimulatedGPU(32 * MiB)] * 2), scenario, SpillPolicy())


def test_a_task_that_waits_for_a_gpu_outlives_its_context(simulate_gpus, cluster):
    def first(array):
        Event("started").set()
        schedule = WorkerRuntime.of(get_worker()).gate.schedule
        wait_until(lambda: "second" in schedule.waiting, "the second task")
        poison(gpu())
        return seen(array)

    simulate_gpus(2)
    cluster.worker(*PRELOAD, "--gpus-per-worker", "2", "--nthreads", "2", nanny=True)
    cluster.wait_for(1)
    client = cluster.client
    array = client.submit(make, 0, 1)
    guilty = client.submit(first, array, resources=ONE)
    Event("started", client).wait()
    second = client.submit(seen, array, key="second", resources=ONE)
    assert "killed its worker" in guilty.exception().__notes__[-1]
    assert second.result() == (1, (1, expected(0)))
