"""The scheduler's CPU time to take in unrestricted tasks, with and without our plugin.

One scheduler process takes in the same graph again and again, with the plugin
installed as a worker would install it and unregistered, in the order A B B A. Its one
worker is kept busy, so that no task runs.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

from distributed import Client, Event
from harness import Figure, show, start

from dask_gpusetup.scheduling.install import require_plugin
from dask_gpusetup.scheduling.plugin import NAME

TARGET = 1.02
# Two ticks of the plugin's timer, whose work is part of the cost.
SETTLE_SECONDS = 0.5


@contextmanager
def busy_cluster():
    with ExitStack() as stack:
        file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/scheduler.json"
        shared = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
        shared += ["--dashboard-address", "127.0.0.1:0"]
        for words in (
            ["scheduler", "--port=0"],
            ["worker", "--no-nanny", "--nthreads=1"],
        ):
            command = [sys.executable, "-m", "dask", *words, *shared]
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        client = stack.enter_context(Client(scheduler_file=file, timeout=120))
        client.wait_for_workers(1)
        blocker = client.submit(lambda: Event("never").wait())
        yield client
        blocker.cancel()


def wait_for_tasks(client, count):
    while (
        client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        != count
    ):
        time.sleep(0.25)
    time.sleep(SETTLE_SECONDS)


def intake_seconds(client, graph, with_plugin):
    def collect(dask_scheduler):
        import gc

        # Or else each round would start with more for the collector to visit.
        dask_scheduler.transition_log.clear()
        gc.collect()
        return NAME in dask_scheduler.plugins

    if with_plugin:
        client.sync(require_plugin, client.scheduler, "This benchmark")
    wait_for_tasks(client, 1)
    assert client.run_on_scheduler(collect) == with_plugin
    began = client.run_on_scheduler(time.process_time)
    future = client.get(graph, "total", sync=False)
    wait_for_tasks(client, len(graph) + 1)
    seconds = client.run_on_scheduler(time.process_time) - began
    future.release()
    if with_plugin:
        client.unregister_scheduler_plugin(NAME)
    return seconds


def main():
    options = start(__doc__, gpus=1)
    tasks, rounds = (10_000, 2) if options.quick else (100_000, 4)
    graph = {("load", n): (abs, n) for n in range(tasks // 2)}
    graph |= {("step", n): (abs, ("load", n)) for n in range(tasks // 2)}
    graph["total"] = (sum, [("step", n) for n in range(tasks // 2)])
    seconds = {False: [], True: []}
    with busy_cluster() as client:
        intake_seconds(client, graph, True)  # The first round grows the heap.
        for with_plugin in [False, True, True, False] * rounds:
            seconds[with_plugin].append(intake_seconds(client, graph, with_plugin))
    figures = []
    for name, pick in [("median", statistics.median), ("least", min)]:
        ours, stock = pick(seconds[True]), pick(seconds[False])
        what = f"{tasks:,} tasks, {name} of {2 * rounds} rounds"
        met = ours <= TARGET * stock
        figures.append(Figure(what, ours, stock, "s", f"at most {TARGET}", met))
    show("The scheduler's CPU time to take in a graph", figures, options, "stock Dask")


if __name__ == "__main__":
    main()
