"""The launchers on a host with other people's programs, and with faulty GPUs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client

from dask_gpusetup import (
    ConfigError,
    DeviceAssignment,
    GPUSetup,
    SetupError,
    local_cluster,
)
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.testing import SimulatedGPU
from tests.hardware.other_program import other_program
from tests.harness import PRELOAD, MiB, wait_until
from tests.launch.observe import LOCAL, facts, gpus
from tests.on_worker import current_uuid


def test_a_local_cluster_keeps_off_full_excluded_and_faulty_gpus(
    simulate_gpus, tmp_path
):
    def check(ready, damaged):
        options = {"n_workers": 2, "exclude_devices": [1], "start_method": "forkserver"}
        with (
            other_program(0, 1000 * MiB),
            local_cluster(**options, **LOCAL) as cluster,
            Client(cluster) as client,
        ):
            seen = {name: found["visible"] for name, found in facts(client).items()}
            assert seen == {2: "2,3,4,5,0", 3: "3,4,5,0,2"}
            by_cores = cluster.adapt(minimum=2, maximum_cores=3, interval="1h")
            cluster.sync(cluster._refresh)
            assert by_cores.maximum == 3
            adaptive = cluster.adapt(minimum=2, interval="1h")
            assert adaptive.maximum == 5
            ready.touch()
            wait_until(damaged.exists)
            wait_until(lambda: adaptive.maximum == 4, "adapt() to see the fault")
            with pytest.raises(ConfigError, match=r"4 slots.*GPU 4 .* ECC"):
                cluster.scale(5)
            assert list(cluster.new_worker_spec()) == [5]
            client.register_plugin(GPUSetup(DeviceAssignment(exclude=2)).nanny_plugin())
            client.wait_for_workers(2)
            seen = [found["visible"].split(",") for found in facts(client).values()]
            assert sorted(seen) == [["3", "5", "0"], ["5", "0", "3"]]

    sim = simulate_gpus(6)
    ready, damaged = tmp_path / "ready", tmp_path / "damaged"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sim.run, check, ready, damaged)
        wait_until(lambda: ready.exists() or running.done())
        sim.damage_memory(4)
        damaged.touch()
        running.result()


def test_the_preload_takes_the_freest_gpu_that_is_not_excluded(simulator, cluster):
    with other_program(0, 1000 * MiB):
        command = cluster.worker(*PRELOAD, "--exclude-devices", "1,9")
        cluster.wait_for(1)
    assert list(gpus(cluster.client).values()) == [simulator.uuids[2]]
    assert "exclude holds '9', which names no single GPU" in command.output


def test_a_plugin_takes_the_freest_gpu_that_is_not_excluded(simulator, cluster):
    async def heartbeat(dask_worker):
        await dask_worker.heartbeat()

    cluster.worker()
    cluster.wait_for(1)
    # Where RMM is installed, this starts CUDA with the full GPU first.
    cluster.client.run(heartbeat)
    with other_program(0, 1000 * MiB):
        cluster.client.register_plugin(DeviceAssignment(exclude=1))
    assert cluster.client.submit(current_uuid).result() == simulator.uuids[2]


def test_a_client_that_holds_an_exclusive_gpu_is_named(simulate_gpus):
    def check():
        driver.primary_context()
        with pytest.raises(SetupError, match=f"process {os.getpid()} .*your client"):
            local_cluster(silence_logs=100, **LOCAL)

    simulate_gpus([SimulatedGPU(compute_mode="exclusive-process")]).run(check)
