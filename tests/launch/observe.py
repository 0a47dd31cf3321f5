"""What workers really have, asked of the driver and of Dask."""

import os

from tests.harness import LOOPBACK
from tests.on_worker import driver_uuid

#: Keywords that keep a local cluster on loopback, and off port 8787.
LOCAL = {**LOOPBACK, "scheduler_kwargs": {"dashboard": False}}


def _facts(dask_worker):
    return {
        "name": dask_worker.name,
        "pid": os.getpid(),
        "gpu": driver_uuid(),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cpus": os.sched_getaffinity(0),
        "threads": dask_worker.state.nthreads,
        "memory": dask_worker.memory_manager.memory_limit,
        "resources": dask_worker.state.total_resources,
        "address": dask_worker.address,
    }


def facts(client):
    """Each worker's, by its name."""
    return {found["name"]: found for found in client.run(_facts).values()}


def gpus(client):
    return {name: found["gpu"] for name, found in facts(client).items()}


def piece(dask_worker, section):
    """A piece's entry in the worker's record, or ``None``."""
    return dask_worker.extensions["gpusetup"].describe()["pieces"].get(section)


def names(cluster):
    return {worker.name for worker in list(cluster.scheduler.running)}
