"""A healthy worker is replaced during a job, even if it is the cluster's only one."""

import os
from collections import Counter
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Event, wait

from dask_gpusetup.runtime.departure import TOPIC
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, wait_until
from tests.health import work
from tests.health.test_leaks import leak
from tests.health.test_only_worker import FORK_SERVER


def start(cluster, count=1, threads=1, **options):
    env = {f"DASK_GPUSETUP__HEALTH_CHECK__{k.upper()}": v for k, v in options.items()}
    for _ in range(count):
        flags = *PRELOAD, "--nthreads", threads
        cluster.worker(*flags, nanny=True, env=env | FORK_SERVER)
    return cluster.wait_for(count)


def step(number, directory, mebibytes):
    with Path(directory, "runs").open("a") as runs:
        print(number, file=runs)
    if mebibytes:
        leak(mebibytes)
    return os.getpid()


def run_job(client, directory, count, mebibytes=0, **options):
    """Return how many tasks succeeded in each process. Each must have run once."""
    arguments = {"directory": str(directory), "mebibytes": mebibytes}
    futures = client.map(step, range(count), **arguments, **options)
    wait(futures, timeout=170)
    pids = client.gather(futures, errors="skip")
    assert sorted(map(int, (directory / "runs").read_text().split())) == [*range(count)]
    return sorted(Counter(pids).values())


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_only_worker_is_replaced_before_its_leak_fails_a_task(
    simulate_gpus, cluster, tmp_path, threads
):
    simulate_gpus([SimulatedGPU("100MiB")])
    client = cluster.client
    start(cluster, threads=threads, replace_leaking="true")
    scattered = client.scatter(work.on_host(9))
    on_device = client.submit(work.counted, tmp_path, 0, device=True)
    wait(on_device)
    assert sum(run_job(client, tmp_path, 60, mebibytes=2)) == 60
    for seed, value in [(9, scattered), (0, on_device)]:
        host = client.submit(work.to_host, value).result()
        assert np.array_equal(host, work.on_host(seed))
    assert (tmp_path / "calls-0").read_text() == "."


@pytest.mark.slow
def test_a_leak_in_large_steps_fails_one_task(simulate_gpus, cluster, tmp_path):
    simulate_gpus([SimulatedGPU("100MiB")])
    start(cluster, replace_leaking="true")
    assert run_job(cluster.client, tmp_path, 6, mebibytes=30) == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "threads"), [(1, 3), (2, 1)])
def test_no_process_runs_more_than_max_tasks(
    simulate_gpus, cluster, tmp_path, workers, threads
):
    simulate_gpus(workers)
    addresses = start(cluster, workers, threads, max_tasks="8")
    # The restriction must hold for their successors too.
    options = {"workers": addresses} if workers == 1 else {}
    counts = run_job(cluster.client, tmp_path, 22, **options)
    assert (sum(counts), max(counts)) == (22, 8)


@pytest.mark.slow
def test_it_stays_for_a_result_that_cannot_move(simulate_gpus, cluster):
    simulate_gpus(1)
    client = cluster.client
    (old,) = start(cluster, max_tasks="1")
    generator = client.submit(lambda: (os.getpid() for _ in "a"))
    wait_until(lambda: client.get_events(TOPIC), "an attempt")
    assert client.submit(list, generator, workers=[old]).result(timeout=90)
    assert old in cluster.scheduler.workers
    del generator
    wait_until(lambda: old not in cluster.scheduler.workers, "the replacement")
    cluster.wait_for(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:On worker .*:UserWarning")
def test_clients_are_told_when_it_holds_back_an_awaited_task(simulate_gpus, cluster):
    def wait_for_event():
        Event("began").set()
        return Event("go").wait()

    simulate_gpus(1)
    client = cluster.client
    start(cluster, threads=2, max_tasks="1")
    running = client.submit(wait_for_event)
    Event("began").wait()
    held = client.submit(abs, -1)
    wait_until(lambda: "call secede()" in str(client.get_events("warn")))
    assert not held.done()
    Event("go").set()
    assert client.gather([running, held]) == [True, 1]


@pytest.mark.slow
def test_a_shuffle_of_more_than_max_tasks_ends(simulate_gpus, cluster):
    simulate_gpus(1)
    start(cluster, max_tasks="4")
    array = da.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p")
    outputs = cluster.client.persist(array)
    wait(outputs, timeout=90)
    assert (outputs.compute() == 1).all()
