"""``GPUSetup.nanny_plugin()``: stock nannies, restarted with a set-up."""

import os
from dataclasses import dataclass

import pytest
from distributed import Client

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    Piece,
    Plan,
    PreImport,
    ResourceTags,
    RMMPool,
    SetupError,
    local_cluster,
)
from tests.harness import LOOPBACK, MiB
from tests.on_worker import UPSTREAM, driver_uuid


def test_present_and_later_workers_have_their_gpu_as_device_0(simulate_gpus, cluster):
    @dataclass(frozen=True)
    class FromANotebook(Piece):
        def plan(self, slot):
            return Plan(env={"MINE": slot.device.uuid})

    sim, client = simulate_gpus(3), cluster.client
    cluster.worker("--nworkers", "2", nanny=True)
    cluster.wait_for(2)
    setup = GPUSetup.from_profile() | RMMPool(0.5, upstream=UPSTREAM) | FromANotebook()
    client.register_plugin(setup.nanny_plugin(), name="gpus")
    assert [w.resources["GPU"] for w in cluster.scheduler.workers.values()] == [1, 1]
    cluster.worker(nanny=True)
    cluster.wait_for(3)

    on_device_0 = client.run(driver_uuid)
    assert sorted(on_device_0.values()) == sorted(sim.uuids)
    assert client.run(os.getenv, "MINE") == on_device_0
    assert [sim.used_memory(i) for i in range(3)] == [512 * MiB] * 3

    client.unregister_worker_plugin("gpus", nanny=True)
    cluster.wait_for(3)
    assert set(client.run(os.getenv, "MINE").values()) == {None}
    assert [sim.used_memory(i) for i in range(3)] == [0] * 3


def test_a_refusal_leaves_the_workers_and_no_registration(simulator, cluster):
    client = cluster.client
    cluster.worker("--nworkers", "2", nanny=True)
    workers = cluster.wait_for(2)

    with pytest.raises(SetupError, match=r"asked for 2\.00 GiB"):
        client.register_plugin(GPUSetup(RMMPool("2GiB")).nanny_plugin())
    assert list(cluster.scheduler.workers) == workers, "no restart was needed to tell"

    client.register_plugin(GPUSetup(ResourceTags()).nanny_plugin(), name="reused")
    failing = GPUSetup(ResourceTags(), PreImport("not_installed_here"))
    with pytest.raises(SetupError, match="not_installed_here"):
        client.register_plugin(failing.nanny_plugin(), name="reused")
    cluster.wait_for(2)
    assert not cluster.scheduler.nanny_plugins
    assert [w.resources for w in cluster.scheduler.workers.values()] == [{}, {}]
    assert client.submit(abs, -1).result() == 1


def test_a_later_nanny_that_cannot_have_the_setup_fails(simulator, cluster):
    plugin = GPUSetup(PreImport("not_installed_here")).nanny_plugin()
    cluster.client.register_plugin(plugin)
    assert "not_installed_here" in cluster.worker(nanny=True).failure()
    assert not cluster.scheduler.workers


@pytest.mark.parametrize("route", ["--preload", "--preload-nanny"])
def test_it_goes_over_the_setup_that_a_worker_had(simulator, cluster, route):
    cluster.worker(route, "dask_gpusetup", nanny=True)
    cluster.wait_for(1)
    setup = GPUSetup(DeviceAssignment(devices=[2], hide_peers=True))
    cluster.client.register_plugin(setup.nanny_plugin())
    (address,) = cluster.wait_for(1)
    assert cluster.client.run(driver_uuid) == {address: simulator.uuids[2]}
    assert cluster.scheduler.workers[address].resources["GPU"] == 1


def test_a_local_cluster_keeps_its_way_of_starting_workers(simulate_gpus):
    def main():
        with local_cluster(**LOOPBACK) as cluster, Client(cluster) as client:
            before = dict(os.environ)
            client.register_plugin(GPUSetup(ResourceTags({"A": 1})).nanny_plugin())
            assert dict(os.environ) == before
            ask = os.getenv, "RAPIDS_NO_INITIALIZE"
            return client.submit(*ask, resources={"A": 1}).result()

    assert simulate_gpus(1).run(main) == "True"
