"""Tests here never start CUDA in pytest's own process, which would hold a GPU."""

import os

import pytest

from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.conftest import Machine

_HOST_IS_SIMULATED = MACHINE_VARIABLE in os.environ


def pytest_runtest_setup(item):
    # The `host` machine brings one mark. Any other says that only hardware will do.
    marks = len(list(item.iter_markers("gpu")))
    if marks > ("machine" in item.fixturenames) and _HOST_IS_SIMULATED:
        pytest.skip("needs kernels or RMM's allocators, which the simulator lacks")


@pytest.fixture(scope="session")
def on_host():
    """As ``machine``, for a test that only real GPUs can run."""
    return Machine()
