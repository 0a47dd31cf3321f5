"""Groups of real processes on one host."""

import logging
import warnings

import pytest
from distributed import LocalCluster

from dask_gpusetup import (
    ConfigError,
    GPUSetup,
    PreImport,
    SetupError,
    WorkerGroup,
    local_cluster,
    worker_groups,
)
from dask_gpusetup.scheduling.groups import backoff
from dask_gpusetup.testing import SimulatedGPU
from tests.groups.work import GPU, QUICKLY, decisions, jobs, run_two_stages, two_groups
from tests.harness import LOOPBACK, MiB, wait_until
from tests.on_worker import driver_uuid

BROKEN = GPUSetup.from_profile("cpu") | PreImport("no_such_module")


def _example():
    with local_cluster(groups=two_groups(), **LOOPBACK) as cluster:
        run_two_stages(cluster.get_client(), worker_groups(cluster))


def test_two_stages_from_no_workers_to_none(simulator):
    simulator.run(_example)


def _unequal_gpus():
    with (
        LocalCluster(n_workers=0, silence_logs=logging.ERROR, **LOOPBACK) as cluster,
        cluster.get_client() as client,
        warnings.catch_warnings(record=True) as caught,
    ):
        gpu = worker_groups(cluster).add(two_groups()[0])
        gpu.adapt(maximum=8, **QUICKLY)
        assert repr(gpu) == "<worker group 'gpu': has 0, adapts from 0 to 2>"
        too_large = client.submit(abs, 1, resources={"GPU-MEMORY": 2048 * MiB})
        wait_until(lambda: caught, "the warning")
        assert (jobs(gpu), too_large.status) == (0, "pending")
        large = client.submit(driver_uuid, resources={"GPU-MEMORY": 512 * MiB})
        return str(caught[0].message), large.result()


def test_a_task_gets_the_one_gpu_that_is_large_enough(simulate_gpus):
    simulator = simulate_gpus([SimulatedGPU("256MiB"), SimulatedGPU("1GiB")])
    warning, uuid = simulator.run(_unequal_gpus)
    assert "the most 'GPU-MEMORY' on one worker is 1.00 GiB" in warning
    assert uuid == simulator.uuids[1]


def test_a_retired_worker_exits_by_itself(threads, client):
    group = WorkerGroup("cpu", GPUSetup.from_profile("cpu"), count=1)
    cpu = worker_groups(threads).add(group)
    (nanny,) = cpu._scaler.launcher.jobs.values()
    process = nanny.process.process
    cpu.scale(0)
    wait_until(lambda: process.exitcode is not None, "the worker to exit")
    assert process.exitcode == 0


def test_workers_that_fail_at_start(threads, client, warned, monkeypatch):
    monkeypatch.setattr(backoff, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(backoff, "ATTEMPTS", 2)
    groups = worker_groups(threads)
    with pytest.raises(ConfigError, match="Did you mean 'nthreads'"):
        groups.add(WorkerGroup("bad", BROKEN, options={"nthread": 1}))
    with pytest.raises(SetupError, match="no_such_module"):
        groups.add(WorkerGroup("bad", BROKEN, count=1))
    assert not groups

    bad = groups.add(WorkerGroup("bad", BROKEN, resources={"RARE": 1, **GPU}))
    bad.adapt(maximum=1, **QUICKLY)
    waiting = client.submit(abs, -1, resources={"RARE": 1})
    wait_until(lambda: len(warned()) == 3, "the warnings")
    first, last, task = warned()
    assert all("no_such_module" in message for message in warned())
    assert "tries again" in first
    assert "waits for scale() or adapt()" in last
    assert "'bad' could supply, but its workers fail to start" in task
    assert isinstance(bad.error, SetupError)
    decisions(groups, 10)
    assert (jobs(bad), next(bad._scaler.launcher._numbers)) == (0, 2)

    # Another group takes its place.
    groups.add(WorkerGroup("good", resources={"RARE": 1, **GPU})).adapt(**QUICKLY)
    assert waiting.result() == 1


def test_a_misspelt_option_is_refused_before_any_worker_starts(simulator):
    def add():
        with local_cluster(n_workers=0, **LOOPBACK) as cluster:
            worker_groups(cluster).add(WorkerGroup("cpu", options={"nthread": 2}))

    with pytest.raises(ConfigError, match=r"no option 'nthread'.*'nthreads'"):
        simulator.run(add)
