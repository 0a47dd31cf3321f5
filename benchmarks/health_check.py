"""What HealthCheck adds to 10,000 trivial tasks.

Whole runs differ by more than the 1% that is to be resolved. So one worker runs short
batches with and without the piece in turn, and the median ratio of neighbours counts.
Batches are too short for the checks that come once a second. Their processor time is
measured on the idle worker, and added as if the tasks had to wait for all of it.
"""

import gc
import logging
import math
import statistics
import time
from contextlib import contextmanager

from distributed import LocalCluster, wait
from harness import Figure, show, start

from dask_gpusetup import GPUSetup, HealthCheck

TASKS = 10_000
BATCH = 100
# Without CUDAContext, whose own watch would stand in for the piece's.
BASE = GPUSetup.from_config({"cuda-context": False, "health-check": False})


def prepare_worker():
    from dask_gpusetup.hardware.cuda import driver

    driver.primary_context()
    gc.freeze()


@contextmanager
def health_check(client, is_on):
    """Either way a plugin comes and goes, so that both sides are disturbed alike."""
    client.register_plugin(GPUSetup(HealthCheck()) if is_on else GPUSetup(), name="h")
    time.sleep(0.02)  # for the thread in which the piece opens or closes NVML
    yield
    client.unregister_worker_plugin("h")


def worker_seconds(client):
    (seconds,) = client.run(time.process_time).values()
    return seconds


def batch(client, is_on):
    """Seconds on the clock, and of the worker's processor."""
    with health_check(client, is_on):
        used, began = worker_seconds(client), time.perf_counter()
        futures = client.map(abs, range(BATCH), pure=False)
        wait(futures)
        taken = time.perf_counter() - began, worker_seconds(client) - used
        del futures
    return taken


def idle_load(client, is_on, seconds):
    with health_check(client, is_on):
        used = worker_seconds(client)
        time.sleep(seconds)
        return (worker_seconds(client) - used) / seconds


def median_with_error(values):
    """The median, and half the width of its 95% confidence interval."""
    ordered, middle = sorted(values), len(values) // 2
    reach = min(math.ceil(0.98 * math.sqrt(len(values))), (len(values) - 1) // 2)
    spread = ordered[middle + reach] - ordered[middle - reach]
    return statistics.median(ordered), spread / 2


def main():
    options = start(__doc__, gpus=1)
    busy_seconds, idle_seconds = (5, 1.5) if options.quick else (130, 10.5)
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
            plugins=[BASE],
        ) as cluster,
        cluster.get_client() as client,
    ):
        client.run(prepare_worker)
        batch(client, True)
        gc.freeze()
        pairs, deadline = [], time.monotonic() + busy_seconds
        while time.monotonic() < deadline or len(pairs) < 3:
            order = (False, True) if len(pairs) % 2 else (True, False)
            pairs.append({is_on: batch(client, is_on) for is_on in order})
        off, on = (idle_load(client, is_on, idle_seconds) for is_on in (False, True))

    peers = [
        statistics.median(pair[False][i] for pair in pairs) * TASKS / BATCH
        for i in (0, 1)
    ]
    periodic = max(0, on - off) * peers[0]
    figures = []
    for i, what in enumerate(["time", "the worker's processor time"]):
        ratio, error = median_with_error([p[True][i] / p[False][i] for p in pairs])
        ours = peers[i] * ratio + periodic
        added = ours / peers[i] - 1
        figure = Figure(what, ours, peers[i], "s", f"adds {added:.2%} ± {error:.2%}")
        if what == "time":
            figure.target, figure.met = f"{figure.target}; under 1%", added < 0.01
        figures.append(figure)
    note = (
        f"{len(pairs)} pairs of {BATCH} tasks; ± is a 95% interval. "
        f"The periodic checks take {max(0, on - off):.2%} of a core."
    )
    show(f"HealthCheck on {TASKS:,} trivial tasks", figures, options, "without", note)


if __name__ == "__main__":
    main()
