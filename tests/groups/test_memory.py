"""The host's memory among local groups, and the room that a retirement needs."""

import logging

import pytest
from distributed import LocalCluster
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import (
    ConfigError,
    GPUSetup,
    WorkerGroup,
    local_cluster,
    worker_groups,
)
from dask_gpusetup.scheduling.groups import scaler
from dask_gpusetup.scheduling.groups.host_memory import MemoryUse, next_limit
from dask_gpusetup.testing import SimulatedGPU
from tests.groups.work import GPU, QUICKLY, jobs
from tests.harness import LOOPBACK, MiB, wait_until

DEFAULT = GPUSetup.from_profile("default")


def _limits(cluster):
    workers = cluster.scheduler.workers.values()
    return sorted(worker.memory_limit / MEMORY_LIMIT for worker in workers)


def _two_gpu_workers_and_one_cpu_worker():
    groups = [WorkerGroup("gpu", DEFAULT, count=2), WorkerGroup("cpu", count=1)]
    with local_cluster(groups=groups, **LOOPBACK) as cluster:
        return _limits(cluster)


def test_local_groups_divide_the_hosts_memory(simulate_gpus):
    simulator = simulate_gpus([SimulatedGPU("256MiB")] * 2)
    limits = simulator.run(_two_gpu_workers_and_one_cpu_worker)
    assert limits == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    ("uses", "expected"),
    [
        ([([], 2), ([], 1)], 8),
        ([([8, 8], 0), ([], 1)], 8),
        # Limits that are given, or in use, are set aside first.
        ([([], 1, 18), ([], 2)], 3),
        ([([8, 8], 0), ([], 4)], 2),
        # A worker with three GPUs counts for three.
        ([([], 1, None, 3), ([], 1)], 6),
        # Nothing useful is left.
        ([([12, 12], 0), ([], 1)], 8),
        ([([], 2, 20), ([], 2)], 6),
    ],
)
def test_next_limit(uses, expected):
    def in_bytes(limits, coming, given=None, shares=1):
        limits = [n << 30 for n in limits]
        return MemoryUse(limits, coming, given and given << 30, shares)

    assert next_limit(24 << 30, [in_bytes(*use) for use in uses]) == expected << 30


def test_a_limit_that_is_no_size(threads):
    bad = WorkerGroup(
        "bad", GPUSetup.from_profile("cpu"), options={"memory_limit": "lots"}
    )
    with pytest.raises(ConfigError, match="'bad' has memory_limit='lots'"):
        worker_groups(threads).add(bad)


@pytest.mark.slow
def test_a_limit_that_is_given_is_kept_and_set_aside(warned):
    most = GPUSetup.from_profile("cpu"), 0, None, {"memory_limit": 0.75}
    with (
        LocalCluster(
            n_workers=0,
            threads_per_worker=2**10,
            silence_logs=logging.ERROR,
            **LOOPBACK,
        ) as cluster,
        cluster.get_client(),
    ):
        groups = worker_groups(cluster)
        big = groups.add(WorkerGroup("big", *most))
        groups.add(WorkerGroup("cpu", count=1))
        big.scale(1)
        wait_until(lambda: big.workers)
        assert (_limits(cluster), warned()) == (pytest.approx([0.25, 0.75]), [])
        groups.add(WorkerGroup("late", count=1))
        (warning,) = wait_until(warned)
        assert "'late'" in warning
        assert "options={'memory_limit'" in warning


def _keeps_on_device(worker, nbytes):
    worker.metrics = {"gpusetup": lambda _: {"memory": {"device": nbytes}}}


def test_results_on_a_device_need_no_host_memory(threads, client):
    groups = worker_groups(threads)
    tags = {**GPU, "GPU-MEMORY": 100 * MiB}
    gpu = groups.add(WorkerGroup("gpu", count=2, resources=tags))
    for worker in threads.scheduler.workers.values():
        worker.memory_limit = 5 * MiB
    for worker in gpu._scaler.launcher.jobs.values():
        _keeps_on_device(worker, 10 * MiB)
    held = [client.submit(bytes, 10 * MiB, workers=w, pure=False) for w in gpu.workers]
    wait_until(lambda: all(future.done() for future in held))
    gpu.adapt(maximum=1, **QUICKLY)
    wait_until(lambda: jobs(gpu) == 1, timeout=30)
    assert [len(client.who_has()[future.key]) for future in held] == [1, 1]


def test_a_scale_down_that_stalls_says_why(threads, client, warned, monkeypatch):
    monkeypatch.setattr(scaler, "_STALL_SECONDS", 0)
    groups = worker_groups(threads)
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    large = client.submit(bytes, 2000, resources=GPU)
    large.result()
    gpu.scale(0)
    (warning,) = wait_until(warned, timeout=30)
    assert "'gpu' stays, since no other worker can take its results" in warning

    gpu.scale(1)
    wait_until(lambda: repr(gpu) == "<worker group 'gpu': has 1, wants 1>")
    (small,) = groups.add(WorkerGroup("small", count=1)).workers
    threads.scheduler.workers[small].memory_limit = 1000
    gpu.adapt(maximum=1, **QUICKLY)
    wait_until(lambda: len(warned()) == 2)
    for text in (warned()[1], repr(gpu)):
        assert (
            "its results take 1.95 kiB, and the other workers have room for 600 B"
            in text
        )
    del large
    wait_until(lambda: not jobs(gpu) and "room" not in repr(gpu))
