"""The package on hosts whose driver misbehaves as real ones are known to."""

import ctypes
import os
import subprocess

import pytest

from dask_gpusetup import SetupError, list_devices
from dask_gpusetup.hardware.cuda import driver, survey
from dask_gpusetup.hardware.inventory import read_host
from dask_gpusetup.testing import SimulatedGPU

FAILING_DRIVER = """
int cuInit(void) { return STATUS; }
int cuDeviceGetCount(void) { return STATUS; }
int cuGetErrorName(int status, const char **name) { *name = NAME; return 0; }
"""


def failing_driver(sim, directory, status, name):
    """The environment of a host where every call to the driver fails alike."""
    command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", f'-DNAME="{name}"']
    command += ["-xc", "-", "-o", directory / "libcuda.so.1"]
    subprocess.run(command, input=FAILING_DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": f"{directory}:{sim.env['LD_LIBRARY_PATH']}"}


def test_a_gpu_that_nvml_cannot_explain_is_left_out(simulator):
    simulator.lose_gpu(1, unknown_error=True)
    host = simulator.run(read_host)
    assert host.has_gaps
    assert {d.index: d.uuid for d in host.devices} == {
        index: simulator.uuids[index] for index in (0, 2, 3)
    }


def test_a_name_that_is_not_text_as_on_wsl2_hides_no_gpu(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(name=os.fsdecode(b"\xf8\x95"))])
    assert [gpu["uuid"] for gpu in sim.run(survey.read_gpus)] == [*sim.uuids]
    assert [device.uuid for device in sim.run(list_devices)] == [*sim.uuids]


def test_the_toolkits_stub_is_no_driver(simulate_gpus, tmp_path):
    sim = simulate_gpus(nvml=False)
    env = failing_driver(sim, tmp_path, 34, "CUDA_ERROR_STUB_LIBRARY")

    def check():
        ctypes.CDLL("libcuda.so.1")
        return list_devices(), driver.started_on()

    assert sim.run(check, env=env) == ([], None)


def test_a_missing_fabric_manager_is_named(simulate_gpus, tmp_path):
    sim = simulate_gpus(nvml=False)
    env = failing_driver(sim, tmp_path, 802, "CUDA_ERROR_SYSTEM_NOT_READY")
    with pytest.raises(SetupError, match=r"SYSTEM_NOT_READY.*nvidia-fabricmanager"):
        sim.run(list_devices, env=env)
