"""Test GPU code without a GPU, on a simulated NVIDIA driver.

The pytest fixtures are in the plugin ``dask_gpusetup.testing.fixtures``.
"""

from dask_gpusetup.testing._build import SimulatorUnavailableError
from dask_gpusetup.testing._contract import check_piece
from dask_gpusetup.testing._gpu import SimulatedGPU
from dask_gpusetup.testing._kernel import queue_kernel
from dask_gpusetup.testing._simulator import Simulator

__all__ = [
    "SimulatedGPU",
    "Simulator",
    "SimulatorUnavailableError",
    "check_piece",
    "queue_kernel",
]
