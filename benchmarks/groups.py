"""Worker groups beside Dask's own adaptive scaling: GPU time held, and decisions."""

import asyncio
import gc
import logging
import statistics
import time
from contextlib import asynccontextmanager
from functools import partial

import dask
from distributed import LocalCluster, SchedulerPlugin
from distributed.core import Status
from distributed.protocol import dumps
from distributed.scheduler import WorkerState
from harness import Figure, show, start

from dask_gpusetup import GPUSetup, WorkerGroup, local_cluster, worker_groups
from dask_gpusetup.scheduling.groups.job import Job
from dask_gpusetup.scheduling.plugin import NAME

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
QUIET = {"silence_logs": logging.CRITICAL, **LOOPBACK}
GPU, BIG = {"GPU": 1}, {"MEMORY": 70e9}


class GPUSeconds(SchedulerPlugin):
    """From when each worker with a GPU joins until it leaves."""

    def __init__(self):
        self.since, self.total = {}, 0.0

    def add_worker(self, scheduler, worker):
        if "GPU" in scheduler.workers[worker].resources:
            self.since[worker] = time.monotonic()

    def remove_worker(self, scheduler, worker, **kwargs):
        if worker in self.since:
            self.total += time.monotonic() - self.since.pop(worker)


def process(number, seconds):
    time.sleep(seconds)
    return number


def aggregate(numbers, seconds):
    time.sleep(seconds)
    return sum(numbers)


def with_groups(gpus):
    cluster = local_cluster(
        groups=[
            WorkerGroup("gpu", GPUSetup.from_profile("default")),
            WorkerGroup("big", GPUSetup.from_profile("cpu"), resources=BIG),
        ],
        **QUIET,
    )
    worker_groups(cluster)["gpu"].adapt(minimum=0, maximum=gpus)
    worker_groups(cluster)["big"].adapt(minimum=0, maximum=2)
    return cluster


def with_one_kind(gpus):
    options = GPUSetup.from_profile("default").worker_options(resources=BIG)
    cluster = LocalCluster(n_workers=0, threads_per_worker=1, **options, **QUIET)
    cluster.adapt(minimum=0, maximum=gpus)
    return cluster


def two_stages(make_cluster, gpus, tasks, task_seconds, aggregate_seconds):
    """GPU-worker-seconds until the last has left, and seconds to the result."""
    with make_cluster(gpus) as cluster, cluster.get_client() as client:
        meter = GPUSeconds()
        cluster.scheduler.add_plugin(meter)
        began = time.monotonic()
        with dask.annotate(resources=GPU):
            parts = [client.submit(process, n, task_seconds) for n in range(tasks)]
        with dask.annotate(resources=BIG):
            final = client.submit(aggregate, parts, aggregate_seconds)
        assert final.result() == sum(range(tasks))
        took = time.monotonic() - began
        del parts, final
        while meter.since:
            time.sleep(0.05)
        return meter.total, took


def crowd(scheduler, groups, tasks, workers):
    """Fill a real scheduler's state. No host could run that many workers' processes.

    A third of the workers are in each group, and a third are the cluster's own.
    """
    kinds = [(groups["gpu"], GPU), (groups["big"], BIG), (None, {"CPU": 4})]
    for number in range(workers):
        group, resources = kinds[number % 3]
        name = f"own-{number}"
        if group:
            name = f"{group._scaler.launcher.prefix}{number}"
            group._scaler.jobs[name] = Job(started_at=0)
        address = f"tcp://127.0.0.1:{number + 1}"
        scheduler.workers[address] = worker = WorkerState(
            address=address,
            status=Status.running,
            pid=0,
            name=name,
            nthreads=4,
            memory_limit=2**36,
            local_directory="",
            nanny=None,
            server_id=address,
            scheduler=scheduler,
        )
        scheduler.add_resources(address, resources)
        scheduler.total_nthreads += 4
        for thread in range(4):
            task = scheduler.new_task(("run", number, thread), None, "processing")
            task.resource_restrictions = dict(resources) if group else {"CPU": 1}
            worker.add_to_processing(task)
    for number in range(tasks):
        task = scheduler.new_task(("wait", number), None, "no-worker")
        # Every other task asks for an amount of its own: the worst case for counting.
        task.resource_restrictions = (
            {"MEMORY": 1e9 + number * 1e5} if number % 2 else GPU
        )
        scheduler.unrunnable[task] = time.monotonic() + 1e6
    scheduler.plugins[NAME].demand.recount()
    for group in groups.values():  # at its limit, so that no worker is really started
        group.adapt(maximum=len(group._scaler.jobs), interval="1h")


@asynccontextmanager
async def crowded(tasks, workers):
    """Calls to time: our decision and Dask's on the scheduler, then each whole."""
    options = {"n_workers": 0, "threads_per_worker": 4, "asynchronous": True}
    async with LocalCluster(**options, **QUIET) as cluster:
        scheduler, groups = cluster.scheduler, worker_groups(cluster)
        await groups.add(WorkerGroup("gpu", resources=GPU))
        await groups.add(WorkerGroup("big", resources=BIG))
        crowd(scheduler, groups, tasks, workers)
        supplies = [group._scaler.offer()._asdict() for group in groups.values()]
        survey = partial(scheduler.handlers["gpusetup_survey"], groups=supplies)
        assert sum(row.number for row in survey().tasks) >= tasks

        async def replying(handler):
            dumps(handler())

        yield (
            partial(replying, survey),
            partial(replying, scheduler.adaptive_target),
            groups._decide,
            cluster.scheduler_comm.adaptive_target,
        )
        scheduler.remove_plugin(NAME)
        for state in (scheduler.workers, scheduler.tasks, scheduler.unrunnable):
            state.clear()


async def decisions(rounds):
    """Median milliseconds of each call, on the small cluster and on the large one."""
    async with crowded(10_000, 100) as small, crowded(100_000, 1_000) as large:
        times = {call: [] for call in (*small, *large)}
        gc.collect()
        # In turns, since a scheduler does other work between two decisions.
        for _ in range(rounds):
            for call, taken in times.items():
                began = time.perf_counter()
                await call()
                taken.append((time.perf_counter() - began) * 1000)
    medians = [statistics.median(taken) for taken in times.values()]
    return medians[:4], medians[4:]


def show_decisions(title, small, large, options):
    growth = [after / before for before, after in zip(small, large, strict=True)]
    rows = [
        Figure("10,000 waiting tasks, 100 workers", *small, "ms"),
        Figure("100,000 and 1,000", *large, "ms", "under 20 ms", large[0] < 20),
        Figure("growth between them", *growth, "x", "10 x or less", growth[0] <= 10),
    ]
    show(title, rows, options, peer="adaptive_target")


def main():
    options = start(__doc__, gpus=4)
    small, large = asyncio.run(decisions(rounds=21 if options.quick else 201))
    show_decisions("One decision, on the scheduler", small[:2], large[:2], options)
    title = "The same with the request and the cluster object's part"
    show_decisions(title, small[2:], large[2:], options)

    gpus = min(4, len(GPUSetup.from_profile().slots()))
    shape = (4, 0.5, 8) if options.quick else (8, 2, 40)
    ours, stock = (
        two_stages(make, gpus, *shape) for make in (with_groups, with_one_kind)
    )
    target = () if options.quick else ("0.5 or less", ours[0] <= stock[0] / 2)
    rows = [
        Figure("GPU-worker-seconds", ours[0], stock[0], "s", *target),
        Figure("time to the result", ours[1], stock[1], "s"),
    ]
    title = "{} GPU tasks of {} s, then one high-memory task of {} s".format(*shape)
    show(title, rows, options, peer="cluster.adapt()")


if __name__ == "__main__":
    main()
