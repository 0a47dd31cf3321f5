"""The routes that choose the GPU before the worker exists."""

import asyncio
import os
import sys

import pytest
from distributed import Client, Nanny, Scheduler

from dask_gpusetup import GPUSetup, ResourceTags
from tests.harness import LOOPBACK, PRELOAD
from tests.on_worker import driver_uuid


@pytest.mark.parametrize(
    ("route", "nanny"),
    [
        (["--worker-class", "dask_gpusetup.make_worker"], False),
        (["--worker-class", "dask_gpusetup.make_worker"], True),
        # Twice, as when a launcher adds it to the user's own flags.
        (["--preload-nanny", "dask_gpusetup"] * 2, True),
    ],
    ids=["class", "class-nanny", "preload-nanny"],
)
def test_the_gpu_is_chosen_before_another_preload_starts_cuda(
    simulator, cluster, tmp_path, route, nanny
):
    (tmp_path / "early.py").write_text(
        "import ctypes\ndef dask_setup(worker): ctypes.CDLL('libcuda.so.1').cuInit(0)"
    )
    flags = [*route, "--preload", "early.py", *PRELOAD, "--devices", "2"]
    command = cluster.worker(*flags, nanny=nanny)
    (address,) = cluster.wait_for(1)
    assert cluster.client.run(driver_uuid) == {address: simulator.uuids[2]}
    assert cluster.scheduler.workers[address].resources["GPU"] == 1
    assert "shares GPU" not in command.output


def test_worker_options_give_each_nanny_its_slot(simulate_gpus):
    async def main():
        setup = GPUSetup.from_profile() | ResourceTags({"MINE": 1})
        before = os.environ.get("CUDA_VISIBLE_DEVICES")
        mine = {"env": {"OWN": "kept"}, "nthreads": 1, **LOOPBACK}
        async with (
            Scheduler(dashboard=False, **LOOPBACK) as s,
            Nanny(s.address, **setup.worker_options(setup.slots()[1], **mine)) as given,
            Nanny(s.address, **setup.worker_options(**mine)) as choosing,
            Client(s.address, asynchronous=True) as client,
        ):
            assert os.environ.get("CUDA_VISIBLE_DEVICES") == before
            assert set((await client.run(os.getenv, "OWN")).values()) == {"kept"}
            assert all(worker.resources["MINE"] for worker in s.workers.values())
            found = await client.run(driver_uuid)
            return [found[nanny.worker_address] for nanny in (choosing, given)]

    sim = simulate_gpus(2)
    assert sim.run(lambda: asyncio.run(main())) == sim.uuids


def test_a_programs_own_arguments_are_not_taken_for_dasks(simulator, cluster, tmp_path):
    (tmp_path / "app.py").write_text(
        "from dask_gpusetup import local_cluster\n"
        "if __name__ == '__main__':\n"
        "    with local_cluster(n_workers=1, dashboard_address='127.0.0.1:0') as c:\n"
        "        print('workers:', len(c.scheduler.workers))\n"
    )
    command = cluster.run(sys.executable, "app.py", "worker", "--devices", "0")
    assert command.process.wait(120) == 0, command.output
    assert "workers: 1" in command.output
