"""Tests here never start CUDA in pytest's own process, which would hold a GPU."""

import os

import pytest

from dask_gpusetup.testing import SimulatedGPU, Simulator
from dask_gpusetup.testing._call import call_in_process
from dask_gpusetup.testing._machine import MACHINE_VARIABLE

_HOST_IS_SIMULATED = MACHINE_VARIABLE in os.environ
# Starting CUDA takes seconds on a large host, and compiling a first kernel longer.
_TIMEOUT = 900
_NO_JOB = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID"])


def pytest_runtest_setup(item):
    needs_hardware = (
        item.get_closest_marker("gpu") and "machine" not in item.fixturenames
    )
    if needs_hardware and _HOST_IS_SIMULATED:
        pytest.skip("needs the CUDA runtime, which does not work on the simulator")


@pytest.fixture(scope="session")
def on_host():
    """``on_host(function, *args)`` calls it in a fresh process on this host's GPUs."""
    return lambda function, *args: call_in_process(function, args, {}, _TIMEOUT)


@pytest.fixture(
    scope="module", params=["simulator", pytest.param("host", marks=pytest.mark.gpu)]
)
def machine(request, on_host):
    """As ``on_host``, for a test that is run on the simulator too."""
    if request.param == "host":
        yield on_host
    else:
        with Simulator([SimulatedGPU(), SimulatedGPU("2GiB", "Other", speed=2)]) as sim:
            yield lambda function, *args: sim.run(function, *args, env=_NO_JOB)
