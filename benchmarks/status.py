"""How long `report` and `dask gpusetup status` take as a cluster grows.

The scheduler and all the workers are in this process, so they share one core: real
workers answer side by side. The peer is `client.run` of a function that does nothing.
"""

import asyncio
import gc
import logging
import math
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack

import dask
from distributed import Client, Scheduler, Worker
from harness import Figure, show, start

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    ResourceTags,
    report,
    visible_devices,
)

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
TARGET_SECONDS = 2
# Twice the workers may take this many times as long, and still count as linear.
LINEAR = 2.5


async def median_seconds(rounds, action):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        await action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def dask_command(*arguments):
    command = [sys.executable, "-m", "dask", *arguments]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"not answering" not in done.stdout


async def measure(sizes, rounds):
    each = math.ceil(sizes[-1] / len(visible_devices()))
    # One process can hold many claims, but only one context and one pool.
    setup = GPUSetup(DeviceAssignment(workers_per_gpu=each), ResourceTags())
    figures, workers = [], []
    async with AsyncExitStack() as stack:
        scheduler = await stack.enter_async_context(Scheduler(**LOOPBACK))
        address = scheduler.address
        client = await stack.enter_async_context(Client(address, asynchronous=True))

        async def printed_report():
            found = await report(client, timeout=60)
            assert all(worker["pieces"] for worker in found.workers)
            repr(found)

        for size in sizes:
            while len(scheduler.workers) < size:
                # Dask's own RMM metric would start CUDA, on one GPU for them all.
                worker = Worker(
                    address, nthreads=1, plugins=[setup], metrics={}, **LOOPBACK
                )
                workers.append(await stack.enter_async_context(worker))
                await worker.heartbeat()
            # Or else a full collection would go through every worker's objects.
            gc.freeze()
            ours = await median_seconds(rounds, printed_report)
            peer = await median_seconds(rounds, lambda: client.run(int))
            figures.append(
                Figure(f"`report`, printed, {size} workers", ours, peer, "s")
            )

        whole = await median_seconds(
            rounds, lambda: dask_command("gpusetup", "status", address)
        )
        start_up = await median_seconds(rounds, lambda: dask_command("--version"))

        # Without this metric a worker is taken to lack the package, and is sent code.
        for worker in workers:
            del worker.metrics["gpusetup"]
            await worker.heartbeat()
        sent_code = await median_seconds(rounds, printed_report)

    half, full = figures[-2:]
    growth = full.ours / half.ours
    return [
        *figures,
        Figure("the same, as if they lacked the package", sent_code, full.peer, "s"),
        Figure(
            f"growth from {sizes[-2]} to {sizes[-1]} workers",
            growth,
            full.peer / half.peer,
            "x",
            f"linear: under {LINEAR}",
            growth < LINEAR,
        ),
        Figure(
            f"the whole command, {sizes[-1]} workers (peer: `dask --version`)",
            whole,
            start_up,
            "s",
            f"under {TARGET_SECONDS} s",
            whole < TARGET_SECONDS,
        ),
    ]


if __name__ == "__main__":
    options = start(__doc__, gpus=8)
    logging.disable(logging.ERROR)
    sizes, rounds = ([10, 20], 1) if options.quick else ([50, 100, 200], 7)
    with (
        tempfile.TemporaryDirectory() as claims,
        dask.config.set(
            {
                "gpusetup.claims-directory": claims,
                # Hundreds of profilers and monitors would take this one core.
                "distributed.worker.profile.enabled": False,
                "distributed.admin.system-monitor.interval": "1h",
                "distributed.admin.system-monitor.gil.enabled": False,
                "distributed.admin.tick.interval": "1h",
                "distributed.worker.memory.monitor-interval": "1h",
            }
        ),
    ):
        show("Status", asyncio.run(measure(sizes, rounds)), options)
