"""Tasks whose kernels take a set time, and clusters that run them on either store."""

import logging
import time
from contextlib import contextmanager

from distributed import Client, Nanny, Scheduler, SpecCluster, wait
from distributed.system import MEMORY_LIMIT
from harness import pinned_block

from dask_gpusetup import DeviceAssignment, GPUSetup, SpillPolicy, visible_devices
from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.testing import SimulatedGPU

#: Slow enough that the host's own `memmove` does not set the pace.
TIMED_GPU = SimulatedGPU("2GiB", copy_rate="160MiB", pin_rate="16MiB")


def array_size(options, count):
    """So large that a task takes far longer than Dask needs to start one."""
    if options.simulated:
        return 8 * 2**20
    most = min(visible_devices()[0].total_memory // 2, MEMORY_LIMIT // 4) // count
    return min(2**28 if options.quick else 2**30, most) >> 20 << 20


def note(options):
    text = "RMM is hidden from both sides, so both allocate through Numba."
    model = "These are times of the simulator's MODEL, with pinning ten times slower."
    return f"{model} {text}" if options.simulated else text


def compute(seconds):
    """A kernel, and the wait for it that reading a result from the GPU would be."""
    from tests.gpu.kernels import queue_kernel

    with driver.current_context():
        queue_kernel(seconds)
        driver.call("cuStreamSynchronize", 0)


def make(_, size, seconds, *inputs):
    from numba import cuda

    array = cuda.device_array(size, "u1")
    compute(seconds)
    return array


def read(array, seconds):
    compute(seconds)
    return array.size


def bare_seconds(nbytes):
    """What a copy from or to pinned memory takes, with nothing else going on."""
    device, host = copies.allocate_device(nbytes), pinned_block(nbytes)
    ways = [("cuMemcpyDtoH", host, device), ("cuMemcpyHtoD", device, host)]
    best = []
    with driver.current_context():
        for function, target, source in ways:
            times = []
            for _ in range(5):
                began = time.perf_counter()
                driver.call(function, target.address, source.address, nbytes)
                driver.call("cuStreamSynchronize", 0)
                times.append(time.perf_counter() - began)
            best.append(min(times))
    return best


@contextmanager
def workers(is_ours, room, gpus=(0,)):
    """A client of workers with one thread, named 0 and 1, on these GPUs.

    Each may store ``room`` bytes on its GPU, in our store or in dask-cuda's.
    """
    from dask_cuda.device_host_file import DeviceHostFile

    limits = {"device_memory_limit": room + 2**16, "memory_limit": MEMORY_LIMIT}
    each = {
        "nthreads": 1,
        "memory_limit": MEMORY_LIMIT,
        "data": None if is_ours else (DeviceHostFile, limits),
        "host": "127.0.0.1",
        "silence_logs": logging.ERROR,
    }
    devices = visible_devices()
    uuids = [devices[gpu % len(devices)].uuid for gpu in gpus]
    specs = {
        name: {"cls": Nanny, "options": {**each, "env": {"CUDA_VISIBLE_DEVICES": uuid}}}
        for name, uuid in enumerate(uuids)
    }
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "dashboard": False,
    }
    scheduler = {"cls": Scheduler, "options": local}
    with (
        SpecCluster(specs, scheduler, silence_logs=logging.ERROR) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(len(gpus))
        if is_ours:
            sharing = DeviceAssignment(workers_per_gpu=uuids.count(uuids[0]))
            client.register_plugin(GPUSetup(sharing, SpillPolicy(room)))
        # Both sides have their imports and their context before anything is timed.
        wait([client.submit(make, n, 1024, 0, workers=[n]) for n in specs])
        yield client


def timed(submit):
    began = time.perf_counter()
    wait(futures := submit())
    assert all(future.status == "finished" for future in futures)
    return time.perf_counter() - began, futures


def release(client, futures):
    client.cancel(futures)
    while any(client.run(lambda dask_worker: len(dask_worker.data)).values()):
        time.sleep(0.01)
