import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from distributed import Client

from dask_gpusetup import current_device
from dask_gpusetup.hardware.cuda.probe import has_driver
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB, wait_until
from tests.on_worker import driver_uuid


def gpus(cluster):
    return cluster.client.run(driver_uuid)


def resources(cluster):
    return [worker.resources for worker in cluster.scheduler.workers.values()]


def variable(name):
    return os.environ.get(name)


def test_four_workers_get_four_gpus(simulator, cluster):
    command = cluster.worker("--nworkers", "4", *PRELOAD, nanny=True)
    cluster.wait_for(4)
    found = gpus(cluster)
    assert sorted(found.values()) == sorted(simulator.uuids)
    tags = {"GPU": 1, "GPU-MEMORY": 1024 * MiB, "GPU-H100": 1}
    assert resources(cluster) == [tags] * 4

    visible = cluster.client.run(variable, "CUDA_VISIBLE_DEVICES")
    assert sorted(visible.values()) == ["0,1,2,3", "1,2,3,0", "2,3,0,1", "3,0,1,2"]
    for address, uuid in found.items():
        task = cluster.client.submit(
            current_device, workers=[address], resources={"GPU": 1}, pure=False
        )
        assert task.result().uuid == uuid
        (line,) = [line for line in command.output.splitlines() if uuid in line]
        assert "CUDAContext()" in line

    # The nanny's next worker finds the slot of the one that was killed.
    victim, pid = cluster.client.run(os.getpid).popitem()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: victim not in cluster.scheduler.workers)
    cluster.wait_for(4)
    assert sorted(gpus(cluster).values()) == sorted(simulator.uuids)


def test_racing_commands_share_evenly_within_the_inherited_list(simulator, cluster):
    env = {"CUDA_VISIBLE_DEVICES": "3,1"}
    commands = [cluster.worker(*PRELOAD, nanny=i == 0, env=env) for i in range(4)]
    cluster.wait_for(4)
    assert Counter(gpus(cluster).values()) == dict.fromkeys(simulator.uuids[1::2], 2)
    warned = [c for c in commands if "--workers-per-gpu" in c.output]
    assert len(warned) == 2


def test_a_divided_gpu_and_what_happens_when_it_is_full(simulate_gpus, cluster):
    sim = simulate_gpus(1)
    flags = (*PRELOAD, "--workers-per-gpu", "2", "--when-full")
    for _ in range(3):
        cluster.worker(*flags, "cpu")
    cluster.wait_for(3)
    assert Counter(gpus(cluster).values()) == {sim.uuids[0]: 2, None: 1}
    memory = [tags.get("GPU-MEMORY", 0) for tags in resources(cluster)]
    assert sorted(memory) == [0, 512 * MiB, 512 * MiB]
    assert "every slot is claimed" in cluster.worker(*flags, "error").failure()


def test_mixed_models_hidden_peers_affinity_and_the_users_resources(
    simulate_gpus, cluster
):
    near = max(os.sched_getaffinity(0))
    sim = simulate_gpus(
        [SimulatedGPU(name="Tesla T4", cpus=[near, 8191]), SimulatedGPU(speed=2)]
    )
    # By default CUDA counts the fastest first, so 1 is the T4.
    flags = ("--devices", "1", "--hide-peers", "--pre-import", "colorsys")
    cluster.worker("--resources", "GPU=3", *PRELOAD, *flags)
    (address,) = cluster.wait_for(1)

    def look():
        threads = map(int, os.listdir("/proc/self/task"))
        cpus = set().union(*map(os.sched_getaffinity, threads))
        return variable("CUDA_VISIBLE_DEVICES"), cpus, "colorsys" in sys.modules

    assert gpus(cluster) == {address: sim.uuids[0]}
    assert cluster.client.submit(look).result() == ("0", {near}, True)
    assert resources(cluster) == [{"GPU": 3, "GPU-MEMORY": 1024 * MiB, "GPU-T4": 1}]


def test_each_mig_instance_gets_a_worker(simulate_gpus, cluster):
    sim = simulate_gpus([SimulatedGPU(mig=["256MiB", "512MiB"])])
    cluster.worker(*PRELOAD)
    cluster.worker(*PRELOAD)
    cluster.wait_for(2)
    assert {
        uuid.replace("GPU", "MIG"): cluster.scheduler.workers[a].resources["GPU-MEMORY"]
        for a, uuid in gpus(cluster).items()
    } == dict(zip(sim.mig_uuids(0), [256 * MiB, 512 * MiB], strict=True))


def test_uuid_prefixes_are_inherited_as_htcondor_writes_them(simulator, cluster):
    cluster.worker(*PRELOAD, env={"CUDA_VISIBLE_DEVICES": simulator.uuids[2][:12]})
    cluster.wait_for(1)
    assert list(gpus(cluster).values()) == [simulator.uuids[2]]


@pytest.mark.parametrize(
    ("flags", "nanny"), [(["--devices=2"], False), (["--devices", "2"], True)]
)
def test_a_flag_beside_a_scheduler_file_is_honoured(
    simulator, cluster, tmp_path, flags, nanny
):
    file = tmp_path / "scheduler.json"
    file.write_text(json.dumps({"address": cluster.address}))
    options = {"address": False, "nanny": nanny}
    cluster.worker("--scheduler-file", file, *PRELOAD, *flags, **options)
    cluster.wait_for(1)
    assert list(gpus(cluster).values()) == [simulator.uuids[2]]


def test_the_preload_and_its_settings_can_come_from_config(
    simulator, cluster, tmp_path
):
    (tmp_path / "dask.yaml").write_text(
        "distributed: {worker: {preload: [dask_gpusetup]}}\n"
        "gpusetup:\n"
        "  device-assignment: {devices: [0], workers-per-gpu: 4}\n"
        "  resource-tags: {extra: {Fast: 2}}\n"
    )
    env = {
        "DASK_CONFIG": str(tmp_path / "dask.yaml"),
        "DASK_GPUSETUP__DEVICE_ASSIGNMENT__DEVICES": "3,1",
    }
    cluster.worker(nanny=True, env=env)
    cluster.wait_for(1)
    assert list(gpus(cluster).values()) == [simulator.uuids[3]]
    assert resources(cluster) == [
        {"GPU": 1, "GPU-MEMORY": 256 * MiB, "GPU-H100": 1, "Fast": 2}
    ]

    # Here nothing of ours runs while the command is parsed, so the flag is refused.
    env["DASK_SCHEDULER_ADDRESS"] = cluster.address
    (tmp_path / "s.json").write_text(json.dumps({"address": cluster.address}))
    lost = cluster.worker(
        "--scheduler-file", "s.json", "--hide-peers", address=False, env=env
    )
    assert "--hide-peers" in lost.failure()


@pytest.mark.skipif(has_driver(), reason="this host has an NVIDIA driver")
def test_a_host_without_a_driver_runs_a_cpu_worker(cluster):
    command = cluster.worker(*PRELOAD, "--rmm-pool-size", "0.5")
    cluster.wait_for(1)
    assert cluster.client.submit(current_device).result() is None
    assert resources(cluster) == [{}]
    (warning,) = [line for line in command.output.splitlines() if "WARNING" in line]
    assert "no NVIDIA driver" in warning


def test_a_slurm_job_without_gpus_takes_none(simulator, cluster):
    cluster.worker(*PRELOAD, env={"SLURM_JOB_ID": "7"})
    cluster.wait_for(1)
    assert list(gpus(cluster).values()) == [None]
    assert resources(cluster) == [{}]


def test_a_scheduler_takes_no_gpu(simulator, cluster, tmp_path):
    file = tmp_path / "scheduler.json"
    cluster.run(
        *(sys.executable, "-m", "dask", "scheduler", "--scheduler-file", file),
        *("--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"),
        *("--no-dashboard", *PRELOAD, "--rmm-pool-size", "0.5"),
    )
    with Client(scheduler_file=file, timeout=120) as client:
        assert client.run_on_scheduler(variable, "CUDA_VISIBLE_DEVICES") is None
        assert simulator.used_memory(0) == 0
        assert not os.listdir(simulator.env["DASK_GPUSETUP__CLAIMS_DIRECTORY"])


def test_the_dask_worker_script_of_older_versions(simulator, cluster):
    script = Path(sys.executable).with_name("dask-worker")
    if not script.exists():
        pytest.skip("this distributed has no dask-worker script")
    local = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
    cluster.run(script, cluster.address, *local, *PRELOAD, "--devices", "2")
    cluster.wait_for(1)
    assert list(gpus(cluster).values()) == [simulator.uuids[2]]
