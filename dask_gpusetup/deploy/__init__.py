"""Turn a `GPUSetup` into a cluster manager's own arguments or manifest.

There is one module for each manager, and none of them is imported until it is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_gpusetup.deploy import cloudprovider as cloudprovider
    from dask_gpusetup.deploy import gateway as gateway
    from dask_gpusetup.deploy import helm as helm
    from dask_gpusetup.deploy import jobqueue as jobqueue
    from dask_gpusetup.deploy import kubernetes as kubernetes
    from dask_gpusetup.deploy import mpi as mpi
    from dask_gpusetup.deploy import spec as spec
    from dask_gpusetup.deploy import ssh as ssh
    from dask_gpusetup.deploy import yarn as yarn

__all__ = [
    "cloudprovider",
    "gateway",
    "helm",
    "jobqueue",
    "kubernetes",
    "mpi",
    "spec",
    "ssh",
    "yarn",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return __all__
