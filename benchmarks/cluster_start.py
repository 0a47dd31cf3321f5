"""Time and memory from process start until every worker has answered a task."""

import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
from harness import Figure, at_most, require, show, start

from dask_gpusetup import visible_devices

PROGRAM = """
import os, sys
import dask
from distributed import Client
from {module} import {function} as start

dask.config.set({config})
with start(**{options}, dashboard_address=None) as cluster, Client(cluster) as client:
    workers = client.nthreads()
    tasks = [client.submit(os.getpid, workers=[w], pure=False) for w in workers]
    print(len(set(client.gather(tasks))), flush=True)
    sys.stdin.read()
"""
PEER = ("dask_cuda", "LocalCUDACluster")
OURS = ("dask_gpusetup", "local_cluster")
# No GPU set-up at all: what any launcher of Dask workers must pay.
STOCK = ("distributed", "LocalCluster")
METHODS = ("spawn", "forkserver")


def measure(launcher, method, n_workers):
    """Seconds, MiB with shared pages counted once, and seconds of CPU."""
    module, function = launcher
    options, config = {"n_workers": n_workers, "threads_per_worker": 1}, {}
    if launcher == OURS:
        options["start_method"] = method
    else:
        config["distributed.worker.multiprocessing-method"] = method
    program = PROGRAM.format(
        module=module, function=function, options=options, config=config
    )
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        answer = child.stdout.readline()
        seconds = time.perf_counter() - began
        if answer.strip() != b"%d" % n_workers:
            sys.exit(f"{function} did not start {n_workers} workers by {method}")
        top = psutil.Process(child.pid)
        family = [top, *top.children(recursive=True)]
        cpu = sum(sum(process.cpu_times()[:2]) for process in family)
        memory = sum(process.memory_full_info().pss for process in family)
    return seconds, memory / 2**20, cpu


def main():
    require("dask_cuda")
    options = start(__doc__, gpus=8)
    workers = len(visible_devices())
    # An installed package has its bytecode, which a checkout may lack.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for launcher in (PEER, OURS):
        measure(launcher, "spawn", 1)
    # Where RMM is installed, importing distributed imports it, for every launcher.
    rmm = "with" if find_spec("rmm") else "without"
    for method in METHODS:
        rounds = [
            [measure(launcher, method, workers) for launcher in (PEER, OURS, STOCK)]
            for _ in range(1 if options.quick else 9)
        ]
        peer, ours, stock = (
            [statistics.median(column) for column in zip(*runs, strict=True)]
            for runs in zip(*rounds, strict=True)
        )
        figures = [
            at_most("time", ours[0], peer[0], "s", 0.9),
            at_most("memory", ours[1], peer[1], "MiB", 0.85),
            Figure("CPU time", ours[2], peer[2], "s"),
            Figure("time, a LocalCluster with no set-up", stock[0], peer[0], "s"),
            Figure("memory, the same", stock[1], peer[1], "MiB"),
            Figure("CPU time, the same", stock[2], peer[2], "s"),
        ]
        title = f"Starting {workers} workers, all by `{method}`, {rmm} RMM"
        show(title, figures, options, peer="LocalCUDACluster")


if __name__ == "__main__":
    main()
