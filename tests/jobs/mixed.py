"""A cluster of GPU and CPU workers, whose client and scheduler have a GPU of their own.

Those two are in another process, in which `mixed_cluster` calls functions.
"""

import multiprocessing
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from dask_gpusetup.testing import SimulatedGPU, Simulator
from tests.conftest import Machine
from tests.harness import PRELOAD, Cluster, Command, MiB, wait_until
from tests.jobs.workers import ARITHMETIC, environment

GPU_BYTES, CLIENTS_GPU_BYTES = 8 * MiB, 64 * MiB
_WITHOUT_PACKAGES = "import sys; sys.modules.update(dask_gpusetup=None, cupy=None)"
#: By name: each worker's GPUs, and its flags.
_WORKERS = {
    "gpu": ("1", (*PRELOAD, *ARITHMETIC)),
    "two-gpus": ("2,3", (*PRELOAD, *ARITHMETIC, "--gpus-per-worker", "2")),
    "cpu": ("", (*PRELOAD, "--gpu-profile", "cpu")),
    "stock-cpu": ("", ("--preload", _WITHOUT_PACKAGES)),
}
GPU_WORKERS, CPU_WORKERS = list(_WORKERS)[:2], list(_WORKERS)[2:]
#: In the client's process: the client, the scheduler, and the workers by name.
here = SimpleNamespace()


def _start(directory):
    import dask

    from tests.jobs import host_arithmetic

    # Before a P2P rechunk, Dask joins chunks up to this size on the GPU.
    dask.config.set({"array.chunk-size": 1})
    host_arithmetic.install()
    here.cluster = cluster = Cluster(directory)
    here.client, here.scheduler = cluster.client, cluster.scheduler
    return cluster.address


def _is_ready():
    here.addresses = dict(here.scheduler.aliases)
    has_plugin = "gpusetup-resources" in here.scheduler.plugins
    return has_plugin and len(here.scheduler.running) == len(_WORKERS)


def _call(function, *args):
    result = function(*args)
    assert here.scheduler.aliases == here.addresses, "a worker has died"
    return result


@contextmanager
def mixed_cluster(directory):
    """Yield the simulator, and what calls a function in the client's process."""
    gpus = [SimulatedGPU(CLIENTS_GPU_BYTES), *[SimulatedGPU(GPU_BYTES)] * 3]
    with ExitStack() as stack:
        simulator = stack.enter_context(Simulator(gpus))
        env = {**Machine(simulator).env, "DASK_DISTRIBUTED__SCHEDULER__VALIDATE": "1"}
        with environment(directory, env):
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
            argv = [sys.executable, "-m", "dask", "worker"]
            argv += [pool.apply(_start, [directory]), "--host", "127.0.0.1"]
            argv += ["--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
            argv += ["--no-nanny", "--memory-limit", "0", "--nthreads", "1"]
            workers = [
                Command(
                    [*argv, "--name", name, *flags],
                    directory / f"{name}.log",
                    {"CUDA_VISIBLE_DEVICES": devices},
                    cwd=directory,
                )
                for name, (devices, flags) in _WORKERS.items()
            ]
        for worker in workers:
            stack.callback(worker.kill)

        def have_joined():
            for worker in workers:
                assert worker.process.poll() is None, worker.output
            return pool.apply(_is_ready)

        wait_until(have_joined, "the workers")
        yield simulator, lambda *call: pool.apply_async(_call, call).get(100)
