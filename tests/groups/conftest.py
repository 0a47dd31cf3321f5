import logging
import warnings

import pytest
from distributed import LocalCluster

from dask_gpusetup import WorkerGroup, worker_groups
from dask_gpusetup.scheduling.plugin import unschedulable
from tests.groups.work import BIG, GPU
from tests.harness import LOOPBACK


@pytest.fixture
def threads():
    """A cluster without workers, whose groups' workers are threads: quick to start."""
    with LocalCluster(
        n_workers=0,
        processes=False,
        protocol="tcp://",
        memory_limit=0,
        scheduler_kwargs={"dashboard": False, "validate": True},
        silence_logs=logging.CRITICAL,
        **LOOPBACK,
    ) as cluster:
        yield cluster


@pytest.fixture
def client(threads):
    with threads.get_client() as connected:
        yield connected


@pytest.fixture
def groups(threads, client):
    found = worker_groups(threads)
    found.add(WorkerGroup("cpu", count=2))
    found.add(WorkerGroup("big", count=1, resources=BIG))
    found.add(WorkerGroup("gpu", count=1, resources=GPU))
    return found


@pytest.fixture
def warned(monkeypatch):
    """A function that returns this package's warnings to clients, from any thread."""
    monkeypatch.setattr(unschedulable, "_PATIENCE_SECONDS", 0.3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        starts = ("Task ", "A worker of the group")
        yield lambda: [
            m for w in list(caught) if (m := str(w.message)).startswith(starts)
        ]
