"""What HealthCheck adds to 10,000 trivial tasks.

Whole runs differ by far more than the 1% that is to be resolved, so its two costs are
also measured apart. One is its hooks in the gate: tasks go through them or past
them at random, and the event loop's processor time in each is taken. The other is its
periodic checks, on the idle worker. Both are added as if tasks waited for all of them.
"""

import logging
import math
import random
import statistics
import time
import types

import dask
from distributed import LocalCluster, wait
from harness import Figure, show, start

from dask_gpusetup import GPUSetup, HealthCheck

# Without CUDAContext, whose own watch would stand in for the piece's.
BASE = GPUSetup.from_config({"cuda-context": False, "health-check": False})


def hooks_of(worker):
    return worker.extensions["gpusetup"].gate._hooks


def prepare(dask_worker):
    from dask_gpusetup.hardware.cuda import driver

    driver.primary_context()
    dask_worker.hooks_without = hooks_of(dask_worker).inner_first
    dask_worker.timers_without = list(dask_worker.periodic_callbacks.values())


@types.coroutine
def timed(coroutine, samples):
    """Await ``coroutine``, and note this thread's processor time in its steps."""
    total = 0.0
    while True:
        began = time.thread_time()
        try:
            awaited = coroutine.send(None)
        except StopIteration as stop:
            samples.append(total + time.thread_time() - began)
            return stop.value
        total += time.thread_time() - began
        yield awaited


def alternate(dask_worker):
    hooks, stock = hooks_of(dask_worker), dask_worker.execute
    ways = [dask_worker.hooks_without, hooks.inner_first]
    assert ways[0] != ways[1], "the piece no longer hooks into the gate"
    dask_worker.samples = samples = [[], []]

    async def execute(key, **options):
        way = random.getrandbits(1)
        hooks.inner_first = ways[way]
        return await timed(stock(key, **options), samples[way])

    dask_worker.execute = execute


def on_worker(client, function):
    (answer,) = client.run(function).values()
    return answer


def run(client, count):
    began = time.perf_counter()
    futures = client.map(abs, range(count), pure=False)
    wait(futures)
    taken = time.perf_counter() - began
    del futures
    while on_worker(client, lambda dask_worker: len(dask_worker.data)):
        time.sleep(0.05)
    return taken


def switch_timers(method, dask_worker):
    for timer in dask_worker.timers_without:
        getattr(timer, method)()


def idle_load(client, seconds):
    """The part of a core that the idle worker uses, without the other timers."""
    client.run(switch_timers, "stop")
    used = on_worker(client, time.process_time)
    time.sleep(seconds)
    load = (on_worker(client, time.process_time) - used) / seconds
    client.run(switch_timers, "start")
    return load


def median_with_error(values):
    """The median, and half the width of its 95% confidence interval."""
    ordered, middle = sorted(values), len(values) // 2
    reach = math.ceil(0.98 * math.sqrt(len(values)))
    spread = ordered[middle + reach] - ordered[middle - reach]
    return statistics.median(ordered), spread / 2


def one_worker(setup):
    return LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
        plugins=[setup],
    )


def main():
    options = start(__doc__, gpus=1)
    count, idle_seconds = (500, 2.5) if options.quick else (10_000, 10.5)
    with (
        # The loop's profiler is a thread that would drown the periodic checks.
        dask.config.set({"distributed.worker.profile.enabled": False}),
        one_worker(BASE) as cluster,
        cluster.get_client() as client,
    ):
        client.run(prepare)
        run(client, 100)
        without, idle_without = run(client, count), idle_load(client, idle_seconds)
        client.register_plugin(HealthCheck())
        whole, idle_with = run(client, count), idle_load(client, idle_seconds)
        client.run(alternate)
        run(client, count // 2)
        samples = on_worker(client, lambda dask_worker: dask_worker.samples)

    (past, past_error), (through, error) = map(median_with_error, samples)
    periodic = max(0, idle_with - idle_without)
    added = (through - past) * count / without + periodic
    margin = math.hypot(past_error, error) * count / without
    target = f"adds {added:.2%} ± {margin:.2%}; under 1%"
    figures = [
        Figure("`execute`, on the event loop", 1e6 * through, 1e6 * past, "µs"),
        Figure("the idle worker", 100 * idle_with, 100 * idle_without, "% of a core"),
        Figure(
            "all tasks, from those",
            without * (1 + added),
            without,
            "s",
            target,
            added < 0.01,
        ),
        Figure("all tasks, one run each (noisy)", whole, without, "s"),
    ]
    title = f"HealthCheck on {count:,} trivial tasks"
    show(title, figures, options, "without", "± is a 95% interval.")


if __name__ == "__main__":
    main()
