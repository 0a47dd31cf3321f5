"""What the tests of whole jobs need to start a worker, and to look into it."""

import os
from contextlib import contextmanager

import pytest

from dask_gpusetup.testing import SimulatedGPU, Simulator
from tests.conftest import Machine

ARITHMETIC = ("--preload", "tests.jobs.host_arithmetic")


@contextmanager
def environment(directory, env):
    """For a module's processes, what `conftest.py` gives to those of a single test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("DASK_GPUSETUP", "GPUSETUP_SETTINGS")):
                patch.delenv(name)
        patch.setenv("DASK_TEMPORARY_DIRECTORY", str(directory))
        patch.setenv("DASK_GPUSETUP__CLAIMS_DIRECTORY", str(directory / "claims"))
        for name, value in env.items():
            patch.delenv(name, False) if value is None else patch.setenv(name, value)
        yield


@contextmanager
def simulated(memory):
    """The variables of a machine with one GPU."""
    with Simulator([SimulatedGPU(memory)]) as simulator:
        yield Machine(simulator).env


def spilled_bytes(client, worker):
    """How much a worker has copied off its GPU since it started."""

    def read(dask_worker):
        return dask_worker.data.statistics().spill_bytes

    return client.run(read, workers=[worker])[worker]
