import json
import os
import subprocess
import sys

import pytest

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    SetupError,
    current_device,
    list_devices,
    visible_devices,
)
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.device import Card, Device, Host
from dask_gpusetup.hardware.inventory import VISIBLE, inherited
from dask_gpusetup.runtime.environment import temporary_environment
from dask_gpusetup.runtime.slot_lease import SlotLease
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import MiB


def uuids(devices):
    return [device.uuid for device in devices]


def test_devices_are_described_without_starting_cuda(simulate_gpus):
    sim = simulate_gpus(
        [SimulatedGPU("256MiB", "Tesla T4", cpus=[1]), SimulatedGPU("2GiB", speed=2)]
    )

    def look():
        found = list_devices(), visible_devices(), current_device()
        return *found, driver.started_on()

    listed, visible, current, started = sim.run(look)
    assert [(d.index, d.name, d.total_memory) for d in listed] == [
        (0, "Tesla T4", 256 * MiB),
        (1, "NVIDIA H100 80GB HBM3", 2048 * MiB),
    ]
    assert uuids(listed) == sim.uuids
    assert listed[0].cpus == (1,)
    assert visible == listed[::-1]
    assert current == listed[1]
    assert started is None


def test_indices_on_mixed_models_follow_cudas_order(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(name="Tesla T4"), SimulatedGPU(speed=2)])

    def first_in_each_order():
        fastest = visible_devices()
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        return uuids(fastest + visible_devices())

    found = sim.run(first_in_each_order, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert found == [sim.uuids[1], sim.uuids[0]]


def test_current_device_is_the_drivers_word_once_cuda_has_started(simulator):
    def start_then_change_the_variable():
        driver.primary_context()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        return current_device().uuid

    env = {"CUDA_VISIBLE_DEVICES": "2,1"}
    assert simulator.run(start_then_change_the_variable, env=env) == simulator.uuids[2]


def test_a_gpu_in_mig_mode_yields_its_instances(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(), SimulatedGPU(mig=["256MiB", "512MiB"])])
    small, large = sim.mig_uuids(1)
    listed, visible = sim.run(
        lambda: (list_devices(), visible_devices()), env={"CUDA_VISIBLE_DEVICES": large}
    )
    assert [(d.uuid, d.index, d.total_memory // MiB) for d in listed] == [
        (sim.uuids[0], 0, 1024),
        (small, 1, 256),
        (large, 1, 512),
    ]
    assert uuids(visible) == [large]


@pytest.mark.parametrize(
    "query",
    [
        "nvmlDeviceGetCount",
        "nvmlDeviceGetHandleByIndex",
        "nvmlDeviceGetUUID",
        "nvmlDeviceGetName",
        "nvmlDeviceGetMemoryInfo",
        "nvmlDeviceGetCpuAffinity",
        "nvmlDeviceGetMigMode",
    ],
)
def test_any_one_nvml_query_may_fail(simulate_gpus, query):
    sim = simulate_gpus([SimulatedGPU("256MiB", "Tesla T4")] * 2, unsupported=[query])
    assert [(d.uuid, d.name, d.total_memory) for d in sim.run(list_devices)] == [
        (uuid, "Tesla T4", 256 * MiB) for uuid in sim.uuids
    ]


@pytest.mark.parametrize("has_nvml", [True, False], ids=["GB10", "Jetson"])
def test_unified_memory_is_sized_by_the_driver(simulate_gpus, has_nvml):
    sim = simulate_gpus([SimulatedGPU("2GiB", unified_memory=True)], nvml=has_nvml)
    (device,), started = sim.run(lambda: (list_devices(), driver.started_on()))
    assert (device.uuid, device.total_memory) == (sim.uuids[0], 2048 * MiB)
    assert device.unified_memory
    assert started is None


def test_a_lost_gpu_is_left_out(simulator):
    simulator.lose_gpu(1)
    assert uuids(simulator.run(list_devices)) == [simulator.uuids[i] for i in (0, 2, 3)]


@pytest.mark.parametrize("has_nvml", [True, False])
def test_a_broken_driver_is_an_error(simulate_gpus, has_nvml):
    with pytest.raises(SetupError, match=r"driver is broken.*nvidia-smi"):
        simulate_gpus(broken=True, nvml=has_nvml).run(list_devices)


def test_a_hanging_query_is_given_up_on(simulate_gpus):
    def impatiently():
        nvml.TIMEOUT_SECONDS = 0.2
        list_devices()

    with pytest.raises(SetupError, match="NVML did not answer"):
        simulate_gpus(hanging=["nvmlDeviceGetName"]).run(impatiently)


def test_a_slurm_job_owns_only_what_it_was_given(simulator):
    def in_each_job():
        none = visible_devices()
        os.environ["SLURM_JOB_GPUS"] = "1,3"
        return none, visible_devices(), list_devices()

    none, two, listed = simulator.run(in_each_job, env={"SLURM_JOB_ID": "7"})
    assert none == []
    assert uuids(two) == simulator.uuids[1::2]
    assert len(listed) == 4


def test_a_slurm_job_without_a_grant_takes_the_gpus_that_it_names(simulator):
    def named():
        setup = GPUSetup(DeviceAssignment("1,2"))
        slots, taken = setup.slots(), SlotLease().acquire(setup._assignment)
        for refusing in ({"SLURM_JOB_GPUS": "1"}, {VISIBLE: "NoDevFiles"}):
            with temporary_environment(refusing), pytest.raises(SetupError):
                setup.slots()
        return [slot.device.index for slot in (*slots, taken)]

    assert simulator.run(named, env={"SLURM_JOB_ID": "7"}) == [1, 2, 1]


@pytest.mark.parametrize(
    ("environ", "indices", "warned"),
    [
        ({"SGE_HGR_gpu": "3 1"}, [1, 3], False),
        ({"SGE_HGR_gpu_card": "gpu2"}, [2], False),
        ({"SGE_HGR_GPU": "/dev/nvidia1"}, [1], False),
        ({"SGE_HGR_gpu": "GPU-a2"}, [2], False),
        ({"SGE_HGR_gpu": "1 1 1 1"}, [1], False),
        ({"SGE_HGR_gpu": "4 5 6 7"}, [0, 1, 2, 3], False),  # Four of 8, in a cgroup.
        ({"SGE_HGR_gpu": "1 left"}, [1], True),
        ({"SGE_HGR_gpu": ""}, [], False),
        ({"SGE_HGR_gpu": "1.000000"}, [0, 1, 2, 3], False),
        ({"SGE_HGR_gpu_mem": "2"}, [0, 1, 2, 3], False),
        ({"SGE_HGR_gpu": "1", VISIBLE: "2"}, [2], False),
    ],
    ids=str,
)
def test_a_grid_engine_job_owns_only_what_it_was_given(environ, indices, warned):
    gpus = [Device(index, f"GPU-a{index}", "T4", MiB) for index in range(4)]
    host = Host(tuple(Card(gpu.uuid, gpu.name, (gpu,)) for gpu in gpus))
    devices, problems = inherited(host, environ)
    assert ([device.index for device in devices], bool(problems)) == (indices, warned)


def devices_command(*flags, **env):
    command = [sys.executable, "-m", "dask", "gpusetup", "devices", *flags]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_the_devices_command(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(name="[red]T4[/red]")] * 3)
    table = devices_command(CUDA_VISIBLE_DEVICES="2,9,0")
    assert "CUDA drops '9,0'" in table.stderr
    _, row = table.stdout.splitlines()
    assert row.split()[:4] == ["2", "[red]T4[/red]", "1.00", "GiB"]
    assert devices_command("--count", CUDA_VISIBLE_DEVICES="0,1").stdout == "2\n"
    listed = json.loads(devices_command("--json").stdout)
    assert [device["uuid"] for device in listed] == sim.uuids


def test_the_devices_command_reports_a_broken_driver_in_one_line(simulate_gpus):
    simulate_gpus(broken=True)
    done = devices_command()
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "driver is broken" in line
