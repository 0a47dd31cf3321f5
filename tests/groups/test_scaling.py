"""Scaling, on real schedulers whose workers are threads with made-up resources."""

import asyncio
import pickle
import time
import uuid

import pytest
from distributed import Client, Event, Scheduler, SpecCluster, Worker
from distributed.core import Status

from dask_gpusetup import ConfigError, WorkerGroup, worker_groups
from dask_gpusetup.scheduling.plugin import NAME
from tests.groups.work import BIG, GPU, QUICKLY, decisions, group_name, hold, jobs
from tests.harness import LOOPBACK, wait_until


def test_a_group_grows_to_what_its_tasks_keep_busy(threads, client):
    groups = worker_groups(threads)
    gpu = groups.add(WorkerGroup("gpu", resources=GPU, options={"nthreads": 4}))
    gpu.adapt(maximum=8, **QUICKLY)
    halves = client.map(hold, range(5), resources={"GPU": 0.5})
    later = client.map(group_name, halves, resources=GPU)
    named = client.submit(group_name, resources=GPU, workers=["elsewhere"])
    wait_until(lambda: len(gpu.workers) == 3)
    decisions(groups)
    assert jobs(gpu) == 3
    Event("go").set()
    assert client.gather(later) == ["gpu"] * 5
    del halves, later
    wait_until(lambda: not gpu.workers)
    assert named.status == "pending"


def test_workers_that_join_later_get_the_tasks_they_came_for(threads, client):
    big = WorkerGroup("big", count=1, resources=BIG, options={"nthreads": 8})
    big = worker_groups(threads).add(big)
    held = client.map(hold, range(3), resources=BIG)
    (first,) = threads.scheduler.workers.values()
    wait_until(lambda: len(first.processing) == 3)
    big.adapt(maximum=8, **QUICKLY)
    wait_until(lambda: [len(keys) for keys in client.processing().values()] == [1] * 3)
    Event("go").set()
    assert client.gather(held) == ["big"] * 3


def test_unrestricted_work_starts_gpu_workers_only_as_a_last_resort(threads, client):
    groups = worker_groups(threads)
    gpu = groups.add(WorkerGroup("gpu", resources=GPU))
    cpu = groups.add(WorkerGroup("cpu"))
    gpu.adapt(maximum=2, **QUICKLY)
    cpu.adapt(maximum=2, **QUICKLY)
    waiting = client.map(hold, range(50))
    wait_until(lambda: len(cpu.workers) == 2 and threads.scheduler.queued)
    decisions(groups)
    assert (jobs(gpu), jobs(cpu)) == (0, 2)
    Event("go").set()
    assert set(client.gather(waiting)) == {"cpu"}
    del waiting
    cpu.scale(0)
    wait_until(lambda: not jobs(cpu))
    assert client.submit(group_name).result() == "gpu"


def test_tasks_that_the_clusters_own_workers_run_start_nothing(threads, client):
    threads.new_spec["options"] |= {"resources": GPU, "nthreads": 2}
    threads.scale(1)
    client.wait_for_workers(1)
    groups = worker_groups(threads)
    cpu, gpu = (
        groups.add(WorkerGroup("cpu")),
        groups.add(WorkerGroup("gpu", resources=GPU)),
    )
    gpu.adapt(maximum=4, **QUICKLY)
    held = [client.submit(hold, 0, resources=GPU)]
    wait_until(lambda: any(client.processing().values()))
    decisions(groups)
    assert not jobs(gpu)
    held.append(client.submit(hold, 1, resources=GPU))
    wait_until(lambda: gpu.workers)
    decisions(groups)
    assert jobs(gpu) == 1

    cpu.scale(1)
    wait_until(lambda: cpu.workers)
    assert threads.scheduler.workers[cpu.workers[0]].resources == {}
    Event("go").set()


def test_results_outlive_their_workers_and_end_up_off_the_gpu(threads, client):
    groups = worker_groups(threads)
    gpu = groups.add(WorkerGroup("gpu", count=3, resources=GPU))
    big = groups.add(WorkerGroup("big", resources=BIG))
    unique = [client.submit(uuid.uuid4, workers=[w], pure=False) for w in gpu.workers]
    unique.append(client.scatter(uuid.uuid4()))
    values = client.gather(unique)
    gpu.adapt(maximum=3, **QUICKLY)
    wait_until(lambda: jobs(gpu) == 1)
    decisions(groups, 5)
    assert len(gpu.workers) == 1  # There is nowhere else for the results to go.

    busy = client.submit(hold, resources=GPU)
    big.adapt(maximum=1, **QUICKLY)
    total = client.submit(len, unique, resources=BIG)
    assert total.result() == 4
    decisions(groups, 5)
    assert big.workers  # Its result would keep the GPU worker.
    Event("go").set()
    wait_until(lambda: not jobs(gpu))
    assert (client.gather(unique), busy.result()) == (values, "gpu")


def test_results_are_not_moved_to_where_they_do_not_fit(threads, client):
    groups = worker_groups(threads)
    groups.add(WorkerGroup("small", count=1))
    (small,) = threads.scheduler.workers.values()
    small.memory_limit = 1000
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    large, little = (client.submit(bytes, n, resources=GPU) for n in (2000, 20))
    client.gather([large, little])
    gpu.adapt(maximum=1, **QUICKLY)
    decisions(groups, 5)
    assert gpu.workers
    del large
    wait_until(lambda: not gpu.workers)


_runs = []


def _count_runs(number):
    _runs.append(number)
    return hold(event="go") and time.sleep(0.2)


def test_scaling_down_lets_running_tasks_finish_and_runs_none_twice(threads, client):
    _runs.clear()
    gpu = worker_groups(threads).add(WorkerGroup("gpu", count=2, resources=GPU))
    futures = client.map(_count_runs, range(12), resources=GPU)
    wait_until(lambda: len(_runs) == 2)
    gpu.scale(1)
    wait_until(lambda: len(threads.scheduler.running) == 1)
    assert len(gpu.workers) == 2
    Event("go").set()
    client.gather(futures)
    wait_until(lambda: jobs(gpu) == 1)
    assert sorted(_runs) == list(range(12))


def test_a_group_grows_while_a_worker_is_finishing_its_task(threads, client):
    gpu = worker_groups(threads).add(WorkerGroup("gpu", count=1, resources=GPU))
    held = client.submit(hold, resources=GPU)
    wait_until(lambda: any(w.executing for w in threads.scheduler.workers.values()))
    gpu.scale(0)
    wait_until(lambda: not threads.scheduler.running)
    gpu.adapt(minimum=2, maximum=2, **QUICKLY)
    assert client.submit(group_name, resources=GPU).result(timeout=60) == "gpu"
    Event("go").set()
    assert (held.result(), gpu.error) == ("gpu", None)


@pytest.mark.filterwarnings("ignore:A worker of the group")
def test_the_cluster_leaves_groups_alone_and_ends_them(threads, client):
    groups = worker_groups(threads)
    assert worker_groups(threads) is groups
    adaptive = threads.adapt(maximum=1)
    with pytest.raises(ConfigError, match="cannot go with worker groups"):
        groups.add(WorkerGroup("big"))
    adaptive.stop()

    big = groups.add(WorkerGroup("big", count=2, resources=BIG))
    assert (list(groups), len(big.workers)) == (["big"], 2)
    assert repr(big) == "<worker group 'big': has 2, wants 2>"
    members = big.workers
    threads.scale(1)
    client.wait_for_workers(3)
    assert not set(threads.scheduler.workers_to_close(n=3)) & set(members)
    threads.scale(0)
    wait_until(lambda: set(threads.scheduler.workers) == set(members))
    with pytest.raises(ConfigError, match="Put those workers in a group too"):
        threads.adapt()

    workers = list(big._scaler.launcher.jobs.values())
    threads.sync(workers[0].close)
    wait_until(lambda: len(big.workers) == 2 and big.workers != members, "a new worker")
    workers += big._scaler.launcher.jobs.values()
    client.close()
    threads.close()
    assert {worker.status for worker in workers} == {Status.closed}
    assert not big.workers
    assert not threads.scheduler.plugins[NAME].demand.supplies
    with pytest.raises(ConfigError, match="is closed"):
        big.scale(1)
    with pytest.raises(ConfigError, match="closed, not running"):
        groups.add(WorkerGroup("late"))


def test_an_asynchronous_spec_cluster():
    options = {"dashboard": False, **LOOPBACK}

    async def main():
        async with (
            SpecCluster(
                scheduler={"cls": Scheduler, "options": options},
                worker={"cls": "distributed.Worker", "options": options},
                asynchronous=True,
            ) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            big = await worker_groups(cluster).add(WorkerGroup("big", resources=BIG))
            await big.scale(1)
            assert await client.submit(group_name, resources=BIG) == "big"
            return list(big._scaler.launcher.jobs.values())

    (worker,) = asyncio.run(main())
    assert (type(worker), worker.status) == (Worker, Status.closed)


def test_a_group_is_a_value():
    group = WorkerGroup("big", count="2", resources=BIG, options={"env": {"A": "b"}})
    assert pickle.loads(pickle.dumps(group)) == group
    assert len({group, group}) == 1
    assert (group.count, group.resources) == (2, BIG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a b; rm"}, "cannot be called 'a b; rm'"),
        ({"setup": "default"}, "not a GPUSetup"),
        ({"count": -1}, "count=-1 is not a whole number"),
        ({"resources": {"MEMORY": "much"}}, "resources=.* gives 'much' of 'MEMORY'"),
        ({"options": ["x"]}, "not a mapping"),
        ({"options": {"resources": BIG}}, r"WorkerGroup\(resources=...\)"),
    ],
)
def test_a_bad_group(arguments, message):
    with pytest.raises(ConfigError, match=message):
        WorkerGroup(**{"name": "a", **arguments})


def test_bad_calls(threads, client):
    groups = worker_groups(threads)
    big = groups.add(WorkerGroup("big"))
    for call, message in [
        (lambda: worker_groups(client), "A Client cannot have worker groups"),
        (lambda: groups.add("gpu"), "not a WorkerGroup"),
        (lambda: groups.add(WorkerGroup("big")), "already has a group 'big'"),
        (lambda: big.scale(1.5), "n=1.5 is not a whole number"),
        (lambda: big.adapt(3, 2), "maximum=2 is below minimum=3"),
        (lambda: big.adapt(interval="soon"), "interval='soon' is not a length"),
        (lambda: big.adapt(wait_count=0), "wait_count=0"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    with pytest.raises(KeyError, match="Did you mean 'big'"):
        groups["bigg"]
    assert "bigg" not in groups
