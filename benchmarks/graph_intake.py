"""The scheduler's CPU time to take in unrestricted tasks, with and without our plugin.

Two schedulers take in the same graph at the same time on the same core, so that a busy
host slows both alike. One has the plugin, installed as a worker would install it, and
they swap roles in each round. Each has one worker, kept busy so that no task runs.
"""

import asyncio
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from distributed import Client, Event
from harness import Figure, show, start

from dask_gpusetup.scheduling.install import require_plugin
from dask_gpusetup.scheduling.plugin import NAME

TARGET = 1.02
# Two ticks of the plugin's timer, whose work is part of the cost.
SETTLE_SECONDS = 0.5
# Dask's profiler costs by the time that passes, which the host's load decides.
STEADY = {"PYTHONHASHSEED": "1", "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
COMMANDS = (["scheduler", "--port=0"], ["worker", "--no-nanny", "--nthreads=1"])


@contextmanager
def busy_cluster():
    with ExitStack() as stack:
        file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/scheduler.json"
        shared = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
        shared += ["--dashboard-address", "127.0.0.1:0"]
        env = os.environ | STEADY
        for words in COMMANDS:
            command = [sys.executable, "-m", "dask", *words, *shared]
            process = subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        client = Client(scheduler_file=file, timeout=120, set_as_default=False)
        stack.enter_context(client)
        core = min(os.sched_getaffinity(0))
        os.sched_setaffinity(client.run_on_scheduler(os.getpid), {core})
        client.wait_for_workers(1)
        blocker = client.submit(lambda: Event("never").wait())
        yield client
        blocker.cancel()


def cpu_time_at(client, count):
    """Return the scheduler's CPU time once it has had this many tasks for a moment."""

    async def wait(dask_scheduler):
        while len(dask_scheduler.tasks) != count:
            await asyncio.sleep(0.05)
        await asyncio.sleep(SETTLE_SECONDS)
        return time.process_time()

    return client.run_on_scheduler(wait)


def reset(client, with_plugin):
    def collect(dask_scheduler):
        # Collections would fall into some rounds and not others.
        gc.disable()
        dask_scheduler.transition_log.clear()
        gc.collect()
        return NAME in dask_scheduler.plugins

    cpu_time_at(client, 1)
    if with_plugin:
        client.sync(require_plugin, client.scheduler, "This benchmark")
    assert client.run_on_scheduler(collect) == with_plugin


def one_round(ours, stock, graph):
    """Return the CPU seconds of the scheduler with the plugin, and of the other."""

    def take_in(client):
        began = client.run_on_scheduler(time.process_time)
        future = client.get(graph, "total", sync=False)
        return cpu_time_at(client, len(graph) + 1) - began, future

    reset(ours, with_plugin=True)
    reset(stock, with_plugin=False)
    with ThreadPoolExecutor() as pool:
        seconds, futures = zip(*pool.map(take_in, (ours, stock)), strict=True)
    for future in futures:
        future.release()
    ours.unregister_scheduler_plugin(NAME)
    return seconds


def main():
    options = start(__doc__, gpus=1)
    tasks, pairs = (10_000, 2) if options.quick else (100_000, 2)
    graph = {("load", n): (abs, n) for n in range(tasks // 2)}
    graph |= {("step", n): (abs, ("load", n)) for n in range(tasks // 2)}
    graph["total"] = (sum, [("step", n) for n in range(tasks // 2)])
    with busy_cluster() as first, busy_cluster() as second:
        one_round(first, second, graph)  # This round grows the heaps, and is left out.
        roles = [(second, first), (first, second)] * pairs
        rounds = [one_round(*clients, graph) for clients in roles]
    ours, stock = map(statistics.mean, zip(*rounds, strict=True))
    what = f"{tasks:,} tasks, mean of {len(rounds)} rounds"
    figure = Figure(what, ours, stock, "s", f"at most {TARGET}", ours <= TARGET * stock)
    show("The scheduler's CPU time to take in a graph", [figure], options, "stock Dask")
    print("\nEach round's ratio:", *(f"{a / b:.3f}" for a, b in rounds))


if __name__ == "__main__":
    main()
