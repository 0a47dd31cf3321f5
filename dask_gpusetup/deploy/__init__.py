"""Turn a `GPUSetup` into a cluster manager's own arguments or manifest.

There is one module for each manager, and none contacts it. Each job, Pod or machine
runs a one-thread worker for each *slot*, with an equal part of its memory. A slot is
one GPU, unless `DeviceAssignment` divides or groups them. The workers need this
package, and fail if they asked for GPUs and see none.

Besides bad arguments, the functions refuse these with a `ConfigError`:

- a UCX transport with a scheduler on TCP or TLS. While the protocol is still open,
  that is a warning;
- with ``gpus_per_worker``: MIG instances, GPUs that Pods share, or a number of GPUs
  that is not a multiple of it;
- a piece or function defined in ``__main__``, except for ranks and ``SpecCluster``.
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
