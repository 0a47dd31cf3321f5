"""Test GPU code without a GPU, on a simulated NVIDIA driver.

The pytest fixtures are in the plugin ``dask_gpusetup.testing.fixtures``.
"""

from typing import TYPE_CHECKING

from dask_gpusetup.testing._build import SimulatorUnavailableError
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

if TYPE_CHECKING:
    from dask_gpusetup.testing._contract import check_piece
else:
    # check_piece imports distributed, which would slow every simulated process.
    def __getattr__(name):
        if name != "check_piece":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dask_gpusetup.testing._contract import check_piece

        return check_piece

    def __dir__():
        return __all__
