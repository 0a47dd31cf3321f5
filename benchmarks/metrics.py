"""What the metrics cost while a worker runs 10,000 trivial tasks.

Two runs of the same tasks differ by more than the target, so the cost is also found
directly: what the metrics add to one heartbeat, one scrape and one dashboard sample,
times how many of each there were. /metrics is scraped every second.
"""

import asyncio
import gc
import logging
import statistics
import time
import timeit

import dask
from distributed import Client, Scheduler, Worker
from distributed.protocol import dumps, loads
from harness import Figure, show, start
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from tornado.httpclient import AsyncHTTPClient

from dask_gpusetup import GPUSetup
from dask_gpusetup.diagnostics.dashboard_data import DashboardData
from dask_gpusetup.diagnostics.metrics import register

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
TARGET = 0.01


def each(function):
    return timeit.timeit(function, number=200) / 200


async def run_tasks(client, count, every_second):
    """The seconds that they take, and how often ``every_second`` ran meanwhile."""
    calls = 0

    async def repeat():
        nonlocal calls
        while True:
            calls += 1
            await asyncio.gather(every_second(), asyncio.sleep(1))

    gc.collect()
    repeating = asyncio.create_task(repeat())
    began = time.perf_counter()
    await client.gather(client.map(abs, range(count), pure=False))
    seconds = time.perf_counter() - began
    repeating.cancel()
    while any((await client.has_what()).values()):
        await asyncio.sleep(0.05)
    return seconds, calls


async def measure(count, rounds):
    setup = GPUSetup.from_profile()
    async with (
        Scheduler(**LOOPBACK) as scheduler,
        Worker(scheduler.address, nthreads=1, plugins=[setup], **LOOPBACK) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        url = f"http://127.0.0.1:{worker.http_server.port}/metrics"
        collector, page = register(), DashboardData(scheduler)
        metric, heartbeats = worker.metrics["gpusetup"], []
        worker.metrics["count"] = heartbeats.append

        async def scrape(ours):
            response = await AsyncHTTPClient().fetch(url, request_timeout=120)
            assert (b"dask_gpusetup_data_bytes" in response.body) == ours
            if ours:
                page.sample()

        await scrape(True)
        alone = CollectorRegistry()
        alone.register(collector)
        per_second = each(lambda: generate_latest(alone)) + each(page.sample)
        per_heartbeat = each(lambda: loads(dumps(metric(worker))))
        # Dask's own, which the set-up turns on for the sake of the RMM plot.
        if gpu_metric := worker.metrics.get("gpu"):
            began = time.perf_counter()
            for _ in range(200):
                await gpu_metric(worker)
            per_heartbeat += (time.perf_counter() - began) / 200

        with_metrics, without, costs = [], [], []

        async def run_with():
            heartbeats.clear()
            seconds, scrapes = await run_tasks(client, count, lambda: scrape(True))
            with_metrics.append(seconds)
            costs.append(scrapes * per_second + len(heartbeats) * per_heartbeat)

        async def run_without():
            REGISTRY.unregister(collector)
            del worker.metrics["gpusetup"]
            without.append((await run_tasks(client, count, lambda: scrape(False)))[0])
            REGISTRY.register(collector)
            worker.metrics["gpusetup"] = metric

        await run_tasks(client, count // 10, lambda: scrape(True))
        for number in range(rounds):
            # They take turns to go first, since runs drift.
            for run in (
                (run_without, run_with) if number % 2 else (run_with, run_without)
            ):
                await run()

    ours, peer, cost = map(statistics.median, (with_metrics, without, costs))
    spread = max(max(runs) - min(runs) for runs in (with_metrics, without)) / peer
    return [
        Figure(f"{count} tasks (runs spread by {spread:.0%})", ours, peer, "s"),
        Figure(
            f"time in the metrics, {cost / peer:.3%} of the tasks'",
            cost,
            peer,
            "s",
            f"under {TARGET:.0%}",
            cost / peer < TARGET,
        ),
    ]


if __name__ == "__main__":
    options = start(__doc__, gpus=1)
    logging.disable(logging.WARNING)
    # With queuing, one thread would mostly wait for its next task, which flatters.
    dask.config.set({"distributed.scheduler.worker-saturation": "inf"})
    count, rounds = (1000, 1) if options.quick else (10_000, 2)
    show("Metrics", asyncio.run(measure(count, rounds)), options, "without metrics")
