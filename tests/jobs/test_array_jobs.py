"""Whole ``dask.array`` jobs on CuPy's chunks, four times the size of the GPU.

A graph holds empty CuPy arrays, so the client and the scheduler need a GPU too. They
are in a process of their own on the worker's machine, which runs the jobs below.
"""

import multiprocessing
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import dask
import numpy as np
import pytest

from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.harness import PRELOAD, Cluster, Command, wait_until
from tests.jobs.workers import ARITHMETIC, environment, simulated, spilled_bytes
from tests.simulator.calls import require

pytestmark = pytest.mark.cupy

# The data are a square of float64: 32 MiB on the simulator, and 1.1 GiB on a GPU.
SIMULATED_SIDE, REAL_SIDE = 2048, 12288
CHUNKS_A_SIDE = 8
TIMEOUT = 170
#: In the client's process: the cluster, and the data as Dask's and NumPy's arrays.
here = SimpleNamespace()


def gpu_bytes(side):
    return side * side * 8 // 4


def download(chunk):
    import cupy

    assert type(chunk) is cupy.ndarray, f"the chunk has left the GPU: {type(chunk)}"
    return chunk.get()


def check(array, expected):
    meta = np.empty((0,) * array.ndim, array.dtype)
    found = array.map_blocks(download, meta=meta).compute()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    # Sums of whole numbers are exact in any order. Quotients may differ in a last bit.
    if not np.array_equal(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)


def reductions(x, expected):
    check(x.sum(axis=0), expected.sum(axis=0))
    check(x.max(axis=1), expected.max(axis=1))
    check(x.mean(), expected.mean())
    check(x.std(axis=1), expected.std(axis=1))


def transposes(x, expected):
    check(x + x.T, expected + expected.T)


def stencil(a):
    result = np.roll(a, 1, axis=0)
    result *= 2
    result -= np.roll(a, -1, axis=0)
    return result


def overlap(x, expected):
    result = x.map_overlap(stencil, depth=(1, 0), boundary="periodic", meta=x._meta)
    check(result, stencil(expected))


def rechunks(x, expected):
    columns = x.rechunk((-1, len(expected) // 64))
    assert "p2p" in columns.name
    check(columns, expected)


def repeated_passes(x, expected):
    def step(a):
        return a - a.min(axis=0) + a.max(axis=1, keepdims=True) % 7

    for _ in range(2):
        x, expected = step(x).persist(), step(expected)
    check(x, expected)


def labelled(x, expected):
    import xarray

    field = xarray.DataArray(x, dims=["time", "place"])
    anomaly = field - field.mean("time")
    series = anomaly.chunk(time=-1, place=len(expected) // 64)
    check(series.data, expected - expected.mean(axis=0))


def host_chunk(side, block_id):
    shape = (side // CHUNKS_A_SIDE,) * 2
    return np.random.default_rng(block_id).integers(1000, size=shape).astype(float)


def device_chunk(side, block_id=None):
    import cupy

    return cupy.asarray(host_chunk(side, block_id))


def start_client(directory, side):
    if MACHINE_VARIABLE in os.environ:
        from tests.jobs import host_arithmetic

        host_arithmetic.install()
    # Before a P2P rechunk, Dask joins chunks up to this size on the GPU.
    dask.config.set({"array.chunk-size": gpu_bytes(side) // 8})
    blocks = range(CHUNKS_A_SIDE)
    here.side, here.cluster = side, Cluster(directory)
    here.expected = np.block(
        [[host_chunk(side, (i, j)) for j in blocks] for i in blocks]
    )
    return here.cluster.address


def has_worker():
    return bool(here.cluster.scheduler.running)


def run(job):
    """Return the bytes that spilled while the job ran on the persisted data."""
    import cupy
    import dask.array as da
    from distributed import wait

    client, side = here.cluster.client, here.side
    (worker,) = here.cluster.scheduler.workers
    chunks = ((side // CHUNKS_A_SIDE,) * CHUNKS_A_SIDE,) * 2
    meta = cupy.empty((0, 0))
    x = da.map_blocks(device_chunk, side, chunks=chunks, meta=meta).persist()
    assert x.nbytes == 4 * gpu_bytes(side)
    wait(x)
    before = spilled_bytes(client, worker)
    job(x, here.expected)
    spilled = spilled_bytes(client, worker) - before
    check(x, here.expected)
    return spilled


@pytest.fixture(scope="module", params=[1, 2], ids=["1-thread", "2-threads"])
def run_job(request, machine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("jobs")
    with ExitStack() as stack:
        if machine.simulator:
            side, flags = SIMULATED_SIDE, []
            env = stack.enter_context(simulated(gpu_bytes(side)))
        else:
            side, env = REAL_SIDE, {}
            flags = ["--memory-share", gpu_bytes(side)]
        with environment(directory, env):
            if MACHINE_VARIABLE in os.environ:
                flags += ARITHMETIC
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))

            def call(function, *args):
                return pool.apply_async(function, args).get(TIMEOUT)

            argv = [sys.executable, "-m", "dask", "worker"]
            argv += [call(start_client, directory, side), "--host", "127.0.0.1"]
            argv += ["--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
            argv += ["--no-nanny", "--memory-limit", "0", "--nthreads", request.param]
            log = directory / "worker.log"
            worker = Command([*argv, *PRELOAD, *flags], log, cwd=directory)
            stack.callback(worker.kill)

        def has_joined():
            assert worker.process.poll() is None, worker.output
            return call(has_worker)

        wait_until(has_joined, "the worker")
        yield lambda job: call(run, job) / gpu_bytes(side)


@pytest.mark.parametrize(
    "job", [reductions, transposes, overlap, rechunks, repeated_passes, labelled]
)
def test_a_job_four_times_the_gpu_gives_numpys_values(run_job, job):
    if job is labelled:
        require("xarray")
    gpus_spilled = run_job(job)
    assert gpus_spilled > 1
