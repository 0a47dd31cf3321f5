"""Worker groups beside Dask's own adaptive scaling: GPU time held, and decisions."""

import gc
import logging
import statistics
import time
from functools import partial

import dask
from distributed import LocalCluster, SchedulerPlugin
from distributed.core import Status
from distributed.protocol import dumps
from distributed.scheduler import WorkerState
from harness import Figure, show, start

from dask_gpusetup import GPUSetup, WorkerGroup, local_cluster, worker_groups
from dask_gpusetup._dask_private.scheduling.plugin import NAME, watch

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


def crowded(scheduler, tasks, workers):
    """Fill a real scheduler's state. No host could run that many workers' processes."""
    kinds = {"gpu": {"GPU": 1, "GPU-MEMORY": 8e10}, "big": BIG, "own": {"CPU": 1}}
    for number in range(workers):
        kind = list(kinds)[number % 3]
        address = f"tcp://127.0.0.1:{number + 1}"
        scheduler.workers[address] = worker = WorkerState(
            address=address,
            status=Status.running,
            pid=0,
            name=f"{kind}-{number}",
            nthreads=4,
            memory_limit=2**36,
            local_directory="",
            nanny=None,
            server_id=address,
            scheduler=scheduler,
        )
        scheduler.add_resources(address, kinds[kind])
        scheduler.total_nthreads += 4
        for thread in range(4):
            task = scheduler.new_task(("run", number, thread), None, "processing")
            task.resource_restrictions = kinds[kind]
            worker.add_to_processing(task)
    for number in range(tasks):
        task = scheduler.new_task(("wait", number), None, "no-worker")
        # Every other task asks for an amount of its own: the worst case for counting.
        task.resource_restrictions = (
            {"MEMORY": 1e9 + number * 1e5} if number % 2 else GPU
        )
        scheduler.unrunnable[task] = time.monotonic() + 1e6
    return [
        {
            "name": kind,
            "prefix": f"{kind}-",
            "threads": 4,
            "kinds": [kinds[kind]],
            "unknown_gpu": False,
            "certain": True,
            "obstacle": "",
        }
        for kind in ("gpu", "big")
    ]


def milliseconds(call):
    times = []
    for _ in range(21):
        began = time.perf_counter()
        dumps(call())
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def decision(tasks, workers):
    """Milliseconds on the scheduler for our decision and for Dask's, with the reply."""

    async def measure(scheduler):
        groups = crowded(scheduler, tasks, workers)
        watch(scheduler)
        survey = partial(scheduler.handlers["gpusetup_survey"], groups=groups)
        assert sum(row[1] for row in survey()["tasks"]) >= tasks
        gc.collect()
        found = milliseconds(survey), milliseconds(scheduler.adaptive_target)
        scheduler.remove_plugin(NAME)
        for state in (scheduler.workers, scheduler.tasks, scheduler.unrunnable):
            state.clear()
        return found

    with LocalCluster(n_workers=0, **QUIET) as cluster:
        return cluster.sync(measure, cluster.scheduler)


def main():
    options = start(__doc__, gpus=4)
    small, large = decision(10_000, 100), decision(100_000, 1_000)
    growth = [after / before for before, after in zip(small, large, strict=True)]
    rows = [
        Figure("10,000 waiting tasks, 100 workers", *small, "ms"),
        Figure("100,000 and 1,000", *large, "ms", "under 20 ms", large[0] < 20),
        Figure("growth between them", *growth, "x", "10 x or less", growth[0] <= 10),
    ]
    show("One scaling decision", rows, options, peer="adaptive_target")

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
