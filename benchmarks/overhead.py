"""What the package adds to `import distributed`, and to a worker's start."""

import json
import logging
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from distributed import LocalCluster
from harness import Figure, at_most, show, start

TIME_IMPORTS = """
import json, time
began = time.perf_counter()
import distributed
between = time.perf_counter()
{statement}
print(json.dumps([between - began, time.perf_counter() - began]))
"""
# The peer starts CUDA with no library, which leaves out just the driver's own work.
BARE_CONTEXT = """
import ctypes
def dask_setup(worker):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
"""


def import_times(statement, rounds):
    command = [sys.executable, "-c", TIME_IMPORTS.format(statement=statement)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
    alone = statistics.median(run[0] for run in runs)
    added = statistics.median(run[1] - run[0] for run in runs)
    return 1000 * alone, 1000 * (alone + added)


def worker_start(cluster, preload, checkout=None):
    """Milliseconds from the command to the first answered task, and MiB resident.

    ``python -m`` imports the package from ``checkout``, where the command runs.
    """
    client = cluster.get_client()
    task = client.submit(int, pure=False)
    command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address]
    command += ["--no-nanny", "--nthreads", "1", "--host", "127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, "--preload", preload], stderr=subprocess.DEVNULL, cwd=checkout
    ) as worker:
        try:
            task.result(timeout=120)
            elapsed = time.perf_counter() - began
            resident = psutil.Process(worker.pid).memory_info().rss
            task.release()
        finally:
            worker.terminate()
    return 1000 * elapsed, resident / 2**20


def added(what, peer, ours, unit, limit):
    target = f"adds {ours - peer:.1f}; under {limit} {unit}"
    return Figure(what, ours, peer, unit, target, ours - peer < limit)


def main():
    options = start(__doc__, beside="other checkouts, to compare a worker's start with")
    rounds = 3 if options.quick else 15
    figures = [
        added(f"`{statement}`", *import_times(statement, rounds), "ms", 30)
        for statement in ("import dask_gpusetup", "from dask_gpusetup import GPUSetup")
    ]
    with LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
    ) as cluster:
        checkouts = [Path(__file__).parents[1], *options.beside]
        starts = [(BARE_CONTEXT,), *(("dask_gpusetup", path) for path in checkouts)]
        runs = []
        for number in range(3 * rounds):
            # Each goes first in turn, so that none gains from its place in a round.
            order = [(number + i) % len(starts) for i in range(len(starts))]
            runs.append({i: worker_start(cluster, *starts[i]) for i in order})
    for column, (what, unit, limit) in enumerate(
        [("a worker's start", "ms", 200), ("a worker's memory", "MiB", 40)]
    ):
        peer, ours = (statistics.median(r[i][column] for r in runs) for i in (0, 1))
        figures.append(added(what, peer, ours, unit, limit))
    for place, path in enumerate(options.beside, 2):
        peer, ours = (statistics.median(r[i][0] for r in runs) for i in (place, 1))
        figures.append(at_most(f"a worker's start, beside {path}", ours, peer, "ms", 1))
    show("Overhead", figures, options)


if __name__ == "__main__":
    main()
