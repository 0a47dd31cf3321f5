"""Tasks, and the two-stage job that every kind of cluster must run."""

import os
import time

import dask
from distributed import Event, get_worker

from dask_gpusetup import GPUSetup, WorkerGroup
from tests.harness import wait_until
from tests.on_worker import driver_uuid

GPU, BIG = {"GPU": 1}, {"MEMORY": 70e9}
QUICKLY = {"interval": 0.05, "wait_count": 2}


def group_name(_=None):
    return str(get_worker().name).partition("-")[0]


def hold(_=None, event="go"):
    Event(event).wait()
    return group_name()


def decisions(groups, count=3):
    """Wait until the groups have been scaled, or not, ``count`` more times."""
    seen, scheduler = [], groups._cluster.scheduler
    survey = scheduler.handlers["gpusetup_survey"]
    scheduler.handlers["gpusetup_survey"] = lambda groups: (
        seen.append(1) or survey(groups)
    )
    wait_until(lambda: len(seen) > count)
    scheduler.handlers["gpusetup_survey"] = survey


def jobs(group):
    """How many jobs a group has asked for, whether or not they have joined."""
    return len(group._scaler.jobs)


def two_groups(gpu_options=None, big_options=None):
    return [
        WorkerGroup("gpu", GPUSetup.from_profile("default"), options=gpu_options),
        WorkerGroup(
            "big", GPUSetup.from_profile("cpu"), resources=BIG, options=big_options
        ),
    ]


def _process(number):
    Event("go").wait()
    return number, os.environ["GPUSETUP_GROUP"], driver_uuid(), time.time()


def _aggregate(parts):
    return parts, os.environ["GPUSETUP_GROUP"], driver_uuid()


def run_two_stages(client, groups):
    """From no workers, through two GPU workers and then one big one, to none."""
    gpu, big = groups["gpu"], groups["big"]
    gpu.adapt(minimum=0, maximum=2, interval=0.2)
    big.adapt(minimum=0, maximum=2, interval=0.2)
    assert not client.nthreads()
    with dask.annotate(resources=GPU):
        processed = [client.submit(_process, number) for number in range(6)]
    with dask.annotate(resources=BIG):
        final = client.submit(_aggregate, processed)

    wait_until(lambda: len(gpu.workers) == 2, "two GPU workers")
    assert len(set(client.run(driver_uuid, workers=gpu.workers).values()) - {None}) == 2
    assert (jobs(gpu), jobs(big)) == (2, 0)
    Event("go").set()
    parts, group, uuid = final.result(timeout=120)
    assert (group, uuid, jobs(big)) == ("big", None, 1)
    assert [part[:2] for part in parts] == [(number, "gpu") for number in range(6)]
    assert all(part[2] for part in parts)

    # The GPUs are given back while their results are still wanted, times and all.
    wait_until(lambda: not jobs(gpu) and not gpu.workers, "the GPU workers to go")
    assert client.gather(processed) == parts
    client.cancel([final, *processed])
    wait_until(lambda: not jobs(big) and not client.nthreads(), "all workers to go")
    assert (gpu.error, big.error) == (None, None)
