"""Hosts on which Dask's own GPU monitor crashes a server before any preload runs."""

import sys

import pytest
from distributed import Client

from dask_gpusetup import local_cluster
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK, PRELOAD, wait_until
from tests.on_worker import driver_uuid

ROUTES = {
    "preload": (PRELOAD, False, {}),
    "preload-nanny": (("--preload-nanny", "dask_gpusetup"), True, {}),
    "class": (("--worker-class", "dask_gpusetup.make_worker"), True, {}),
    "config": ((), False, {"DASK_DISTRIBUTED__WORKER__PRELOAD": "['dask_gpusetup']"}),
}


@pytest.fixture
def mig_container(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(mig=["256MiB"], instances_only=True)])
    return sim, sim.mig_uuids(0)[0].replace("MIG-", "GPU-")


@pytest.mark.parametrize("route", ROUTES)
def test_a_container_with_one_mig_instance(mig_container, cluster, route):
    flags, nanny, env = ROUTES[route]
    cluster.worker(*flags, nanny=nanny, env=env)
    (address,) = cluster.wait_for(1)
    assert cluster.client.run(driver_uuid) == {address: mig_container[1]}


def test_a_cpu_worker_and_a_scheduler_there(mig_container, cluster, tmp_path):
    env = {"DASK_GPUSETUP__PROFILE": "cpu"}
    cluster.worker("--preload-nanny=dask_gpusetup", nanny=True, env=env)
    (address,) = cluster.wait_for(1)
    assert cluster.client.run(driver_uuid) == {address: None}

    scheduler = cluster.run(
        *(sys.executable, "-m", "dask", "scheduler", *PRELOAD, "--no-dashboard"),
        *("--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"),
        *("--scheduler-file", "up.json"),
    )
    up = tmp_path / "up.json"
    wait_until(lambda: up.exists() or scheduler.process.poll(), "the scheduler")
    assert up.exists(), scheduler.output


def test_a_local_cluster_in_that_container(mig_container):
    def main():
        with local_cluster(**LOOPBACK) as cluster, Client(cluster) as client:
            return list(client.run(driver_uuid).values())

    sim, uuid = mig_container
    assert sim.run(main) == [uuid]


@pytest.mark.parametrize("visible", ["-1", "NoDevFiles", "GPU-bb"])
def test_the_nanny_preload_alone_with_an_odd_list(simulate_gpus, cluster, visible):
    sim = simulate_gpus([SimulatedGPU(uuid="GPU-aa1"), SimulatedGPU(uuid="GPU-bb2")])
    env = {"CUDA_VISIBLE_DEVICES": visible}
    cluster.worker("--preload-nanny", "dask_gpusetup", nanny=True, env=env)
    (address,) = cluster.wait_for(1)
    expected = sim.uuids[1] if visible == "GPU-bb" else None
    assert cluster.client.run(driver_uuid) == {address: expected}
