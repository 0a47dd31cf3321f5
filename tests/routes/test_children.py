"""A GPU worker may start processes, and they end with it, however it ends."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import psutil
import pytest
from distributed import get_worker

from dask_gpusetup import DeviceAssignment, GPUSetup, list_devices
from dask_gpusetup.hardware.claims import claimed_shares, claims_directory
from tests.hardware.other_program import _SOURCE, other_program
from tests.harness import PRELOAD, MiB, wait_until

_HOLDER = _SOURCE.replace("sys.stdin.read()", "import time; time.sleep(600)")


def be_stubborn(ready):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ready.set()
    time.sleep(600)


def start_children():
    """Start one of each kind, and return the PIDs."""
    # It has neither the worker's session nor, once its shell has gone, its parent.
    shell = ["sh", "-c", '"$@" &', "sh", sys.executable, "-S", "-c"]
    detached = subprocess.Popen(
        [*shell, f"import os; print(os.getpid())\n{_HOLDER}", str(8 * MiB)],
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    holder, status = (int(detached.stdout.readline()) for _ in "ab")
    assert (status, detached.wait()) == (0, 0)
    bare = subprocess.Popen(["sleep", "600"], env={})
    ready = multiprocessing.Event()
    stubborn = multiprocessing.Process(target=be_stubborn, args=(ready,))
    stubborn.start()
    ready.wait()
    executor = ProcessPoolExecutor(1)
    busy = executor.submit(os.getpid).result()
    executor.submit(time.sleep, 600)
    get_worker().kept = bare, executor
    return [holder, bare.pid, stubborn.pid, busy]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def children_of(cluster):
    """Start children on a worker. Return all its descendants, and its own process."""
    started = []

    def start(worker):
        client, there = cluster.client, {"workers": [worker], "pure": False}
        pids = client.submit(start_children, **there).result()
        own = psutil.Process(client.submit(os.getpid, **there).result())
        found = {*map(psutil.Process, pids), *own.children(recursive=True)}
        started.extend(found)
        return found, own

    yield start
    for process in filter(is_alive, started):
        process.kill()


def wait_for_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)), "the processes to end")


def shares():
    return claimed_shares(list_devices()[0], claims_directory())


@pytest.mark.parametrize("nanny", [False, True])
@pytest.mark.parametrize("end", ["closed", "killed"])
def test_children_end_with_their_worker(
    simulate_gpus, cluster, children_of, nanny, end
):
    sim = simulate_gpus(1)
    command = cluster.worker(*PRELOAD, nanny=nanny)
    (worker,) = cluster.wait_for(1)
    children, process = children_of(worker)
    assert sim.used_memory(0) == 8 * MiB
    if end == "killed":
        command.kill()
    else:
        # Nothing kills a worker that closes by itself and then hangs.
        cluster.client.run(
            lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close)
        )
        assert command.process.wait(90) == 0, command.output
    wait_for_end([process, *children])
    assert sim.used_memory(0) == 0
    assert sim.run(shares) == []


def test_a_replaced_worker_ends_only_its_own(simulate_gpus, cluster, children_of):
    sim = simulate_gpus(2)
    cluster.worker(*PRELOAD, "--nworkers", "2", nanny=True)
    first, second = cluster.wait_for(2)
    (own, process), (neighbours, _) = children_of(first), children_of(second)
    with other_program(0, MiB):
        process.kill()
        wait_for_end(own)
        assert all(map(is_alive, neighbours))
        assert sim.used_memory(0) + sim.used_memory(1) == 9 * MiB
    cluster.client.restart_workers([second])
    wait_for_end(neighbours)


def test_a_plugin_adopts_earlier_children(simulate_gpus, cluster):
    def start():
        get_worker().child = subprocess.Popen(["sleep", "120"])
        return os.getpid(), get_worker().child.pid

    simulate_gpus(1)
    cluster.worker(nanny=True)
    cluster.wait_for(1)
    worker, child = map(psutil.Process, cluster.client.submit(start).result())
    cluster.client.register_plugin(GPUSetup.from_profile())
    worker.kill()
    wait_for_end([child])


def test_a_worker_that_gives_its_gpu_back_is_a_stock_one(simulate_gpus, cluster):
    def state():
        daemon = multiprocessing.current_process().daemon
        return (
            daemon,
            multiprocessing.get_start_method(),
            len(psutil.Process().children()),
        )

    simulate_gpus(1)
    # Dask's RMM metric would start CUDA, which ties a process to its GPU.
    preload = "def dask_setup(worker): worker.metrics.clear()"
    cluster.worker("--preload", preload, nanny=True)
    cluster.wait_for(1)
    client = cluster.client
    stock = client.submit(state, pure=False).result()
    client.register_plugin(DeviceAssignment(), name="gpu")
    assert client.submit(state, pure=False).result() != stock
    client.unregister_worker_plugin("gpu")
    assert client.submit(state, pure=False).result() == stock
