"""Time and memory from process start until every worker has answered a task."""

import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
from harness import Figure, show, start

from dask_gpusetup import visible_devices

PROGRAM = """
import os, sys
from distributed import Client
from {module} import {function} as start

with start({options} dashboard_address=None) as cluster, Client(cluster) as client:
    workers = client.nthreads()
    tasks = [client.submit(os.getpid, workers=[w], pure=False) for w in workers]
    print(len(set(client.gather(tasks))), flush=True)
    sys.stdin.read()
"""
PEER = ("dask_cuda", "LocalCUDACluster", "")
DEFAULT = ("dask_gpusetup", "local_cluster", "")
# No GPU set-up at all: what any launcher of spawned Dask workers must pay.
STOCK = ("distributed", "LocalCluster", "n_workers={gpus}, threads_per_worker=1,")
FAST = ("dask_gpusetup", "local_cluster", "start_method='forkserver',")


def measure(module, function, options):
    """Workers, seconds, MiB with shared pages counted once, and seconds of CPU."""
    options = options.format(gpus=len(visible_devices()))
    program = PROGRAM.format(module=module, function=function, options=options)
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        answer = child.stdout.readline()
        seconds = time.perf_counter() - began
        if not answer:
            sys.exit(f"{function} did not start")
        top = psutil.Process(child.pid)
        family = [top, *top.children(recursive=True)]
        cpu = sum(sum(process.cpu_times()[:2]) for process in family)
        memory = sum(process.memory_full_info().pss for process in family)
    return int(answer), seconds, memory / 2**20, cpu


def figure(what, ours, peer, unit, most):
    return Figure(what, ours, peer, unit, f"at most {most}", ours <= most * peer)


def main():
    options = start(__doc__, gpus=8)
    # An installed package has its bytecode, which a checkout may lack.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for module, function, _ in (PEER, DEFAULT):
        measure(module, function, "n_workers=1,")
    rounds = [
        [measure(*kind) for kind in (PEER, DEFAULT, FAST, STOCK)]
        for _ in range(1 if options.quick else 9)
    ]
    (workers,) = {run[0] for runs in rounds for run in runs}
    peer, default, fast, stock = (
        [statistics.median(column) for column in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    )
    figures = [
        figure("time, default", default[1], peer[1], "s", 0.9),
        figure("time, forkserver", fast[1], peer[1], "s", 0.5),
        figure("memory, default", default[2], peer[2], "MiB", 0.85),
        figure("memory, forkserver", fast[2], peer[2], "MiB", 0.85),
        Figure("CPU time, default", default[3], peer[3], "s"),
        Figure("CPU time, a LocalCluster with no set-up", stock[3], peer[3], "s"),
        Figure("time, a LocalCluster with no set-up", stock[1], peer[1], "s"),
        Figure("memory, a LocalCluster with no set-up", stock[2], peer[2], "MiB"),
    ]
    # Where RMM is installed, importing distributed imports it, for every launcher.
    rmm = "with" if find_spec("rmm") else "without"
    show(
        f"Starting {workers} workers, {rmm} RMM",
        figures,
        options,
        peer="LocalCUDACluster",
    )


if __name__ == "__main__":
    main()
