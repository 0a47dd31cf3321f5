"""Several kinds of worker in one cluster, and the work that belongs on each."""

from dask_gpusetup.scheduling.groups.cluster_groups import worker_groups
from dask_gpusetup.scheduling.groups.group import WorkerGroup
from dask_gpusetup.scheduling.restrictions import reserve_workers, restrict

__all__ = ["WorkerGroup", "reserve_workers", "restrict", "worker_groups"]
