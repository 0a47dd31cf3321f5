"""Whole array jobs at four times the GPU, beside dask-cuda: outcome and bytes copied.

This always runs on the simulator, which counts the copies. CuPy's arithmetic is done
on the host there, by the tests' stand-in, whose own copies are subtracted. It also has
dask-cuda unspill into CuPy's pool, since RMM cannot allocate there. So that side has
one allocator, as it has with ``rmm_allocator_external_lib_list=["cupy"]``.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import SKIPPED, require

from dask_gpusetup.testing import SimulatedGPU, Simulator
from dask_gpusetup.testing._cupy import cupy_is_built

ROOT = Path(__file__).resolve().parent.parent
CHUNKS_A_SIDE = 8
SECONDS_FOR_A_JOB = 60
#: In the client's process: what closes the cluster, and what holds its data till then.
here = SimpleNamespace()


@dataclass
class Setting:
    name: str
    cluster: str
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


OURS = Setting("defaults", "dask_gpusetup.local_cluster")
_THEIRS, _TASKS = "dask_cuda.LocalCUDACluster", {"array.rechunk.method": "tasks"}
#: A job is tried with each until it finishes. A lower limit leaves tasks more room.
THEIRS = [
    Setting("defaults", _THEIRS),
    Setting("`tasks` rechunk", _THEIRS, {}, _TASKS),
    Setting("limit 0.65", _THEIRS, {"device_memory_limit": 0.65}, _TASKS),
    Setting("limit 0.5", _THEIRS, {"device_memory_limit": 0.5}, _TASKS),
    Setting("limit 0.25", _THEIRS, {"device_memory_limit": 0.25}, _TASKS),
]


@dataclass
class Outcome:
    error: str = ""
    is_right: bool = False
    to_host: int = 0
    to_device: int = 0

    def __str__(self):
        if self.error:
            return f"fails: {self.error}"
        verdict = "right" if self.is_right else "WRONG"
        return f"{verdict}, {self.to_host / 2**20:.1f} / {self.to_device / 2**20:.1f}"


# Each job takes Dask's array or, for the expected values, NumPy's.


def stencil(a):
    return np.roll(a, 1, axis=0) - np.roll(a, -1, axis=0)


def overlap(x):
    if isinstance(x, np.ndarray):
        return stencil(x)
    return x.map_overlap(stencil, depth=(1, 0), boundary="periodic", meta=x._meta)


def rechunk(x):
    return x if isinstance(x, np.ndarray) else x.rechunk((-1, len(x) // 64))


def groupby(x):
    import xarray

    month = "time", np.arange(len(x)) // 30 % 12
    days = xarray.DataArray(x, dims=["time", "place"], coords={"month": month})
    return days.groupby("month").mean(skipna=False).data


JOBS = {
    "`x.sum(axis=0)`": lambda x: x.sum(axis=0),
    "`x - x.mean(axis=0)`": lambda x: x - x.mean(axis=0),
    "`x + x.T`": lambda x: x + x.T,
    "`x @ x`": lambda x: x @ x,
    "`map_overlap`": overlap,
    "rechunk to columns": rechunk,
    "xarray `groupby` mean": groupby,
}


def host_chunk(side, block_id):
    shape = (side // CHUNKS_A_SIDE,) * 2
    return np.random.default_rng(block_id).integers(1000, size=shape).astype(float)


def device_chunk(side, block_id=None):
    import cupy

    return cupy.asarray(host_chunk(side, block_id))


def download(chunk):
    """This fails for a chunk that is no longer CuPy's."""
    return chunk.get()


def stand_ins_copies():
    from tests.jobs import host_arithmetic

    return os.getpid(), host_arithmetic.extra_bytes


def run_job(name, setting, side):
    """In the client's process. Return the outcome, less the simulator's counts."""
    import cupy
    import dask
    import dask.array as da
    from distributed import wait
    from distributed.utils import import_term

    from tests.jobs import host_arithmetic

    host_arithmetic.install()
    logging.disable(logging.CRITICAL)
    here.stack = stack = ExitStack()
    # Before a rechunk, Dask joins chunks up to this size: an eighth of the GPU.
    config = {"array.chunk-size": side * side // 4, **setting.config}
    stack.enter_context(dask.config.set(config))
    cluster = import_term(setting.cluster)(
        CUDA_VISIBLE_DEVICES="1",
        threads_per_worker=1,
        preload=["tests.jobs.host_arithmetic"],
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL + 1,
        **setting.options,
    )
    client = stack.enter_context(stack.enter_context(cluster).get_client())
    ((pid, _),) = client.run(stand_ins_copies).values()

    chunks = ((side // CHUNKS_A_SIDE,) * CHUNKS_A_SIDE,) * 2
    x = da.map_blocks(device_chunk, side, chunks=chunks, meta=cupy.empty((0, 0)))
    here.x = x = x.persist()
    try:
        wait(x, SECONDS_FOR_A_JOB)
        result = JOBS[name](x)
        meta = np.empty((0,) * result.ndim)
        found = client.compute(result.map_blocks(download, meta=meta))
        found = found.result(SECONDS_FOR_A_JOB)
    except Exception as error:
        return pid, Outcome(type(error).__name__)

    blocks = range(CHUNKS_A_SIDE)
    whole = np.block([[host_chunk(side, (i, j)) for j in blocks] for i in blocks])
    expected = JOBS[name](whole)
    is_right = found.shape == expected.shape and np.allclose(found, expected, 1e-11)
    ((last_pid, extra),) = client.run(stand_ins_copies).values()
    error = "" if last_pid == pid else "its worker died"
    return pid, Outcome(error, is_right, -extra["to_host"], -extra["to_device"])


def close_cluster():
    here.stack.close()
    vars(here).clear()


def measure(simulator, process, name, setting, side):
    pid, outcome = process.submit(run_job, name, setting, side).result()
    # Before the data is released, for which dask-cuda would copy it again.
    copies = simulator.copies(pid)
    process.submit(close_cluster).result()
    outcome.to_host += copies.bytes_to_host
    outcome.to_device += copies.bytes_to_device
    return outcome


def row(name, ours, theirs):
    """``theirs`` are the outcomes of the settings that were tried, with their names."""
    (_, default), (setting, best) = theirs[0], theirs[-1]
    other = "" if best is default else f"{setting}: {best}"
    is_met = ours.is_right and not ours.error
    if best.is_right and not best.error:
        is_met &= ours.to_host <= best.to_host and ours.to_device <= best.to_device
    return (
        f"| {name} | {default} | {other} | {ours} | {'met' if is_met else 'MISSED'} |"
    )


def compare(simulator, names, side):
    spawn = multiprocessing.get_context("spawn")
    # A client's process for each side, so that neither has the other's patches.
    with (
        ProcessPoolExecutor(1, spawn) as our_client,
        ProcessPoolExecutor(1, spawn) as their_client,
    ):
        for name in names:
            theirs = []
            for setting in THEIRS:
                if setting.config and not setting.options and JOBS[name] is not rechunk:
                    continue  # it would repeat the defaults
                outcome = measure(simulator, their_client, name, setting, side)
                theirs.append((setting.name, outcome))
                if not outcome.error:
                    break
            ours = measure(simulator, our_client, name, OURS, side)
            print(row(name, ours, theirs), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the first job")
    parser.add_argument("--jobs", nargs="*", default=[""], help="parts of their names")
    options = parser.parse_args()
    names = [name for name in JOBS if any(part in name for part in options.jobs)]
    require("cupy", "dask_cuda", "xarray")
    if not cupy_is_built():
        print("Run `dask gpusetup simulate --build-cupy` first.", file=sys.stderr)
        sys.exit(SKIPPED)

    side = 2048
    nbytes = side * side * 8
    print(f"\n## Whole jobs on {nbytes >> 20} MiB, with a GPU of {nbytes >> 22} MiB\n")
    print("The GPU is SIMULATED. Figures are MiB copied to the host / to the device.\n")
    print("| | dask-cuda, defaults | dask-cuda, adjusted | ours | no more bytes |")
    print("|---|---|---|---|---|", flush=True)
    # A graph holds empty CuPy arrays, so the client and the scheduler have a GPU too.
    gpus = [SimulatedGPU(), SimulatedGPU(nbytes // 4)]
    with Simulator(gpus) as simulator, tempfile.TemporaryDirectory() as scratch:
        for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
            os.environ.pop(name, None)
        os.environ.update(simulator.env, DASK_TEMPORARY_DIRECTORY=scratch)
        os.environ["DASK_GPUSETUP__CLAIMS_DIRECTORY"] = f"{scratch}/claims"
        sys.path.append(str(ROOT))  # for the stand-in: spawned processes inherit this
        compare(simulator, names[:1] if options.quick else names, side)


if __name__ == "__main__":
    main()
