"""A dead context on a cluster's only worker loses nothing, and every future ends."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import wait, worker_client

from dask_gpusetup import report
from dask_gpusetup.runtime.departure import TOPIC
from tests.harness import PRELOAD, wait_until
from tests.health import work
from tests.health.test_dead_context import assert_guilty, cluster, wait_until_whole

FORK_SERVER = {"DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": "forkserver"}
__all__ = ["cluster"]
pytestmark = pytest.mark.filterwarnings("ignore:Worker .*:UserWarning")


def runs(directory, name):
    return len(Path(directory, f"calls-{name}").read_text())


def counted_poison(directory):
    work.counted(directory, 99, device=False)
    work.poison()


def warnings_of(client):
    return " ".join(str(event) for _, event in client.get_events("warn"))


def spilled_with_a_view(directory):
    array = work.counted(directory, 2, device=True)
    return array, array[10:20]


def test_host_data_outlives_the_restart_and_the_guilty_task_runs_once(
    simulate_gpus, cluster, tmp_path
):
    simulate_gpus(1)
    client = cluster.client
    cluster.worker(*PRELOAD, "--device-memory-limit", "1kB", nanny=True)
    (old,) = cluster.wait_for(1)
    scattered = client.scatter(work.on_host(9))
    large = client.scatter(np.arange(2**23 + 2**20))  # which travels in several frames
    on_host = client.submit(work.counted, tmp_path, 0, device=False)
    spilled = client.submit(work.counted, tmp_path, 1, device=True)
    viewed = client.submit(spilled_with_a_view, tmp_path)
    unpicklable = client.submit(lambda: (n for n in "abc"))
    wait([on_host, spilled, viewed, unpicklable])

    key = spilled.key
    wait_until(
        lambda: client.run(lambda dask_worker: dask_worker.data.is_spilled(key))[old]
    )
    assert client.submit(work.healthy, 0).result()

    assert "This task killed" in assert_guilty(client.submit(counted_poison, tmp_path))
    wait_until(lambda: old not in cluster.scheduler.workers, timeout=30)
    assert np.array_equal(scattered.result(), work.on_host(9))
    (new,) = wait_until_whole(cluster, 1)
    assert client.who_has()[scattered.key] == (new,)
    assert np.array_equal(large.result(), np.arange(2**23 + 2**20))
    for seed, value in enumerate([on_host, spilled]):
        host = client.submit(work.to_host, value).result()
        assert np.array_equal(host, work.on_host(seed))
    view = client.submit(lambda pair: work.to_host(pair[1]), viewed).result()
    assert np.array_equal(view, work.on_host(2)[10:20])
    assert client.submit(list, unpicklable).result() == list("abc")
    assert [runs(tmp_path, name) for name in (0, 1, 99)] == [1, 1, 1]
    assert len(client.get_events(TOPIC)) == 1


class Counter:
    n = 0

    def add(self):
        self.n += 1
        return self.n


def test_a_worker_stays_for_its_actor_and_takes_no_tasks(simulate_gpus, cluster):
    simulate_gpus(1)
    client = cluster.client
    cluster.worker(*PRELOAD, nanny=True)
    (old,) = cluster.wait_for(1)
    scattered = client.scatter(work.on_host(9))
    future = client.submit(Counter, actor=True)
    actor = future.result()
    assert actor.add().result() == 1

    assert_guilty(client.submit(work.poison))
    later = client.submit(work.healthy, 0)
    wait_until(lambda: "stays for its actors" in warnings_of(client))
    assert "stays for its actors" in str(report(client))
    assert (actor.add().result(), later.status) == (2, "pending")
    assert not cluster.scheduler.running

    client.cancel([future])
    assert later.result(timeout=90)
    assert old not in cluster.scheduler.workers
    assert np.array_equal(scattered.result(), work.on_host(9))


@pytest.mark.parametrize(
    ("restarts", "threads"),
    [(0, 1), pytest.param(3, 4, marks=pytest.mark.slow)],
)
def test_every_future_ends_when_the_restarts_are_used_up(
    simulate_gpus, cluster, restarts, threads
):
    simulate_gpus(1)
    client = cluster.client
    env = {"DASK_GPUSETUP__HEALTH_CHECK__MAX_RESTARTS": str(restarts)}
    command = cluster.worker(*PRELOAD, "--nthreads", threads, nanny=True, env=env)
    cluster.wait_for(1)
    scattered = client.scatter(work.on_host(9))
    calls = [(work.poison,) if n % 10 < 3 else (work.healthy, n) for n in range(40)]
    futures = [client.submit(*call, pure=False) for call in calls]
    wait(futures, timeout=150)
    for call, future in zip(calls, futures, strict=True):
        if call[0] is work.poison or future.status == "error":
            assert "CUDA_ERROR_ILLEGAL_ADDRESS" in future.exception().__notes__[0]
    assert "goes on as a stock worker would" in warnings_of(client)
    assert client.submit(len, scattered).result() == 2**20

    client.cancel([scattered, *futures])
    assert f"max_restarts={restarts} is used up" in command.failure()
    assert "leaves for good" in warnings_of(client)


@pytest.mark.slow
def test_twelve_faulty_kernels_among_forty_tasks_fail_alone(simulate_gpus, cluster):
    simulate_gpus(1)
    client = cluster.client
    cluster.worker(*PRELOAD, nanny=True, env=FORK_SERVER)
    cluster.wait_for(1)
    calls = [(work.poison,) if n % 10 < 3 else (work.healthy, n) for n in range(40)]
    futures = [client.submit(*call, pure=False) for call in calls]
    wait(futures, timeout=170)
    failed = [future.status == "error" for future in futures]
    assert failed == [call[0] is work.poison for call in calls]
    # A worker logs that it leaves after its task has failed.
    wait_until_whole(cluster, 1)
    assert len(client.get_events(TOPIC)) == 12


def meet(directory, name, first_pid):
    """Wait for the other task, in a process that is not the first."""
    Path(directory, f"{name}-{os.getpid()}").touch()
    while os.getpid() == first_pid or len(list(directory.glob(f"?-{os.getpid()}"))) < 2:
        time.sleep(0.05)
    return name


@pytest.mark.slow
def test_two_suspects_that_wait_for_each_other_finish(simulate_gpus, cluster, tmp_path):
    simulate_gpus(1)
    client = cluster.client
    cluster.worker(*PRELOAD, "--nthreads", 3, nanny=True)
    (address,) = cluster.wait_for(1)
    pid = client.submit(os.getpid).result()
    # They are restricted to an address that will be gone.
    both = [client.submit(meet, tmp_path, n, pid, workers=[address]) for n in "ab"]
    wait_until(lambda: len(list(tmp_path.glob(f"?-{pid}"))) == 2)
    guilty = client.submit(work.poison)
    wait(both, timeout=90)
    assert client.gather(both) == ["a", "b"]
    assert_guilty(guilty)


def submit_poison():
    with worker_client() as client:
        return client.submit(work.poison, pure=False).result()


@pytest.mark.slow
def test_a_task_that_submits_a_faulty_one_fails_in_the_end(simulate_gpus, cluster):
    simulate_gpus(1)
    cluster.worker(*PRELOAD, nanny=True, env=FORK_SERVER)
    cluster.wait_for(1)
    assert_guilty(cluster.client.submit(submit_poison), RuntimeError)
    assert cluster.client.submit(work.healthy, 0).result(timeout=90)
    assert len(cluster.client.get_events(TOPIC)) == 4


@pytest.mark.slow
def test_a_cpu_worker_does_not_stand_in_for_the_last_gpu(simulate_gpus, cluster):
    simulate_gpus(1)
    cluster.worker(*PRELOAD)
    cluster.worker()
    cluster.wait_for(2)
    calls = [(work.poison,), *((work.healthy, n) for n in range(5))]
    futures = [
        cluster.client.submit(*call, resources={"GPU": 1}, priority=-n)
        for n, call in enumerate(calls)
    ]
    wait(futures, timeout=60)
    assert_guilty(futures[0])


@pytest.mark.slow
def test_two_holders_that_die_together_lose_nothing(simulate_gpus, cluster):
    simulate_gpus(2)
    client = cluster.client
    for _ in "ab":
        cluster.worker(*PRELOAD)
    both = cluster.wait_for(2)
    client.amm.stop()
    arrays = client.scatter([work.on_host(n) for n in range(5)], broadcast=True)
    cluster.worker()
    (third,) = set(cluster.wait_for(3)) - set(both)
    client.run(work.poison_and_return, None, workers=both)
    wait_until(lambda: list(cluster.scheduler.workers) == [third])
    for n, array in enumerate(client.gather(arrays)):
        assert np.array_equal(array, work.on_host(n))


@pytest.mark.slow
def test_a_signal_ends_a_nanny_that_keeps_results(simulate_gpus, cluster):
    simulate_gpus(1)
    command = cluster.worker(*PRELOAD, nanny=True)
    (old,) = cluster.wait_for(1)
    kept = cluster.client.scatter(work.on_host(0))
    assert_guilty(cluster.client.submit(work.poison))
    wait_until(lambda: old not in cluster.scheduler.workers)
    assert kept.status == "finished"
    command.process.send_signal(signal.SIGINT)
    assert command.process.wait(60) == 0
