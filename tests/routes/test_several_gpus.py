"""``gpus_per_worker`` by the routes that reach running workers."""

import asyncio
import os

import pytest

from dask_gpusetup import (
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    PreImport,
    ResourceTags,
    SetupError,
    current_slot,
)
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from tests.harness import PRELOAD, in_process
from tests.on_worker import driver_uuid

PAIR = GPUSetup(DeviceAssignment(gpus_per_worker=2), ResourceTags())


def _own_uuids():
    return [driver_uuid(ordinal) for ordinal in driver.own_ordinals()]


@pytest.mark.slow
def test_the_nanny_plugin_gives_each_worker_a_set(simulator, cluster):
    cluster.worker("--nworkers", "2", "--preload-nanny", "dask_gpusetup", nanny=True)
    cluster.wait_for(2)
    # Each has one GPU until it restarts, which must not keep the other from its set.
    setup = PAIR | DeviceAssignment(gpus_per_worker=2, when_full="wait")
    cluster.client.register_plugin(setup.nanny_plugin())
    cluster.wait_for(2)
    first, second = cluster.client.run(_own_uuids).values()
    assert sorted(first + second) == sorted(simulator.uuids)
    assert [w.resources["GPU"] for w in cluster.scheduler.workers.values()] == [2, 2]


def test_the_preload_refuses_too_many_gpus_in_one_line(simulator, cluster):
    flags = ("--gpus-per-worker", "5", "--nworkers", "2")
    command = cluster.worker(*PRELOAD, *flags, nanny=True)
    assert "gpus_per_worker=5 is more than the 4" in command.failure()
    assert "Traceback" not in command.output


@pytest.mark.parametrize(
    ("section", "refusal"),
    [
        ("{'gpus-per-worker': 5}", "gpus_per_worker=5 is more than the 4"),
        ("{'gpus-per-worker': 2, 'workers-per-gpu': 2}", "workers_per_gpu=2"),
    ],
)
def test_the_nannys_preload_refuses_in_one_line(simulator, cluster, section, refusal):
    flags = ("--preload-nanny", "dask_gpusetup", "--nworkers", "2")
    env = {"DASK_GPUSETUP__DEVICE_ASSIGNMENT": section}
    command = cluster.worker(*flags, nanny=True, env=env)
    assert refusal in command.failure()
    assert command.output.count(refusal) == 1
    assert "Traceback" not in command.output


def test_a_set_is_given_back_only_until_cuda_has_started(simulator):
    async def main():
        # Without Dask's metrics, of which RMM's would start CUDA.
        async with in_process(metrics={}) as (client, worker):
            await client.register_plugin(PAIR, name="pair")
            described = WorkerRuntime.of(worker).describe()["slot"]
            assert described["devices"][0]["uuid"] == described["device"]["uuid"]
            assert len(described["devices"]) == len(driver.own_ordinals()) == 2
            await client.unregister_worker_plugin("pair")
            assert (len(driver.own_ordinals()), worker.state.total_resources) == (1, {})
            assert "CUDA_VISIBLE_DEVICES" not in os.environ

            with pytest.raises(SetupError, match="not_here"):
                await client.register_plugin(
                    PAIR | CUDAContext() | PreImport("not_here")
                )
            await client.register_plugin(ResourceTags())
            assert worker.state.total_resources["GPU"] == 2
            slot = await client.submit(current_slot)
            assert _own_uuids() == [device.uuid for device in slot.devices]
            with pytest.raises(SetupError, match="outside a task"):
                await client.run(current_slot)

    simulator.run(lambda: asyncio.run(main()))
