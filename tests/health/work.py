"""Tasks for the tests of HealthCheck, healthy and not."""

import os
import threading
import time
from pathlib import Path

import numpy as np

from dask_gpusetup.cli.demo_cluster import round_trip
from tests.gpu.kernels import ILLEGAL_ADDRESS, queue_kernel
from tests.simulator.calls import cu, ok, use_gpu


class KernelError(Exception):
    """As CuPy's errors do, it pickles nothing but its argument."""

    def __reduce__(self):
        return type(self), self.args


def synchronize():
    (status,) = cu.cuCtxSynchronize()
    if status:
        raise KernelError(status.name)


def poison():
    use_gpu()
    queue_kernel(error=ILLEGAL_ADDRESS)
    synchronize()


def poison_and_return(value):
    """Leave a faulty kernel for the next task to run into."""
    use_gpu()
    queue_kernel(error=ILLEGAL_ADDRESS)
    return value


def poison_and_carry_on():
    try:
        poison()
    except KernelError:
        threading.Event().wait()


def reset():
    ok(cu.cuDevicePrimaryCtxReset(0))
    time.sleep(0.05)  # as a real driver takes its time, and the simulator does not


def reset_and_fail():
    reset()
    use_gpu()
    raise KernelError("after the reset")


def healthy(seed, *inputs):
    use_gpu()
    time.sleep(0.005)  # so that tasks on several threads overlap
    synchronize()
    return round_trip(seed)


def on_host(seed):
    return np.random.default_rng(seed).integers(256, size=2**20, dtype="u1")


def counted(directory, seed, device):
    """Return `on_host(seed)`, or a copy on the device, and count the call."""
    with Path(directory, f"calls-{seed}").open("a") as calls:
        calls.write(".")
    if not device:
        return on_host(seed)
    from numba import cuda

    return cuda.to_device(on_host(seed))


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return os.getpid()


def to_host(array):
    return array if isinstance(array, np.ndarray) else array.copy_to_host()
