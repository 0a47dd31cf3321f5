"""Turn a `GPUSetup` into a cluster manager's own arguments or manifest.

There is one module for each manager. None imports its manager until that is needed.
"""

from dask_gpusetup.deploy import (
    cloudprovider,
    gateway,
    helm,
    jobqueue,
    kubernetes,
    mpi,
    spec,
    ssh,
    yarn,
)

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
