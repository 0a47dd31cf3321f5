import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from dask_gpusetup import (
    Applied,
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    Piece,
    ResourceTags,
    RMMPool,
    SetupError,
    current_device,
)
from dask_gpusetup.hardware.claims import claimed_shares, claims_directory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.slot_lease import SlotLease
from tests.harness import MiB, in_process
from tests.on_worker import UPSTREAM, current_uuid


def from_every_kind_of_thread():
    with ThreadPoolExecutor(1) as own_threads:
        in_a_new_thread = own_threads.submit(current_uuid).result()
    return {current_uuid(), in_a_new_thread, current_device().uuid}


def test_stock_workers_each_get_a_pool_on_their_own_gpu(simulate_gpus, cluster):
    sim, client = simulate_gpus(3), cluster.client
    cluster.worker()
    cluster.worker()
    cluster.wait_for_plugins(2)
    client.register_plugin(RMMPool(0.5, upstream=UPSTREAM))
    cluster.worker()
    workers = cluster.wait_for_plugins(3)

    assert [sim.used_memory(i) for i in range(3)] == [512 * MiB] * 3
    on_event_loop = client.run(current_uuid)
    assert sorted(on_event_loop.values()) == sorted(sim.uuids)
    for address in workers:
        task = client.submit(from_every_kind_of_thread, workers=[address], pure=False)
        assert task.result() == {on_event_loop[address]}


def test_a_piece_stays_on_the_gpu_that_is_in_use(simulator):
    async def main():
        async with in_process() as (client, worker):
            driver.primary_context()
            with pytest.raises(SetupError, match="already started on GPU 2"):
                await client.register_plugin(DeviceAssignment(devices=[1]))
            await client.register_plugin(GPUSetup(CUDAContext(), ResourceTags()))
            with pytest.raises(SetupError, match="cannot change GPUs"):
                await client.register_plugin(DeviceAssignment(devices=[1]))
            assert worker.state.total_resources["GPU-MEMORY"] == 1024 * MiB

            await client.register_plugin(DeviceAssignment(workers_per_gpu=4), name="4")
            assert worker.state.total_resources["GPU-MEMORY"] == 256 * MiB
            await client.unregister_worker_plugin("4")
            assert worker.state.total_resources["GPU-MEMORY"] == 1024 * MiB
            return current_device().uuid

    env = {"CUDA_VISIBLE_DEVICES": "2,1"}
    assert simulator.run(lambda: asyncio.run(main()), env=env) == simulator.uuids[2]


def test_a_gpu_stays_claimed_while_its_workers_share_changes(simulator):
    def shares_at_each_call():
        lease, seen = SlotLease(), set()
        lease.acquire(DeviceAssignment())

        def look():
            seen.add(sum(claimed_shares(lease.slot.device, claims_directory())))

        # A worker that starts elsewhere may look at any of these moments.
        sys.setprofile(lambda frame, *_: frame.f_locals.get("self") is lease and look())
        lease.acquire(DeviceAssignment(workers_per_gpu=2))
        with pytest.raises(SetupError, match="cannot change GPUs"):
            lease.acquire(DeviceAssignment(devices=[1]))
        sys.setprofile(None)
        return seen

    assert simulator.run(shares_at_each_call) == {1, 0.5}


@dataclass(frozen=True)
class Early(Piece):
    label: str
    needs_gpu = False

    def apply(self, worker, slot):
        events = vars(worker).setdefault("events", [])
        if self.label == "bad":
            raise OSError("no such thing")
        events.append(f"+{self.label}")
        return Applied(undo=lambda: events.append(f"-{self.label}"))


@dataclass(frozen=True)
class Late(Early):
    section = "late"
    stage = 70


def test_one_record_of_each_kind():
    async def main():
        async with in_process() as (client, worker):

            async def events_of(call):
                worker.events = vars(worker).get("events", [])
                worker.events.clear()
                await call
                return worker.events

            register = client.register_plugin
            both = GPUSetup(Late("b"), Early("a"), DeviceAssignment(devices=[]))
            assert await events_of(register(both)) == ["+a", "+b"]
            assert await events_of(register(Early("a"))) == []
            assert await events_of(register(Early("c"), name="c")) == ["-a", "+c"]

            worker.events.clear()
            with pytest.raises(SetupError, match=r"Late.*OSError: no such thing"):
                await register(GPUSetup(Early("d"), Late("bad")))
            assert worker.events == ["-b", "-c", "+d", "-d", "+c", "+b"]

            assert await events_of(client.unregister_worker_plugin("c")) == ["-c", "+a"]
            assert await events_of(worker.close()) == ["-b", "-a"]

    asyncio.run(main())
