"""Tasks and helpers for the tests of MemoryShare."""

import asyncio
import sys

import numpy as np

from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from tests.harness import MiB, in_process

# The smallest size for which PyTorch asks the driver for no more than it needs.
BLOCK = 10 * MiB
#: What `keep` and `fill` have allocated, by library.
KEPT = {"cupy": [], "torch": []}


def empty(library, nbytes, ordinal=None):
    if library == "torch":
        import torch

        device = "cuda" if ordinal is None else f"cuda:{ordinal}"
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    import cupy

    with cupy.cuda.Device(ordinal):
        return cupy.empty(nbytes, "u1")


def keep(library, mib):
    KEPT[library].append(empty(library, mib * MiB))


def fill(library, ordinal=None, block=BLOCK):
    """Allocate until it fails, and keep it. Return the MiB, and the error's text."""
    before = len(KEPT[library])
    try:
        while True:
            KEPT[library].append(empty(library, block, ordinal))
    except (MemoryError, RuntimeError) as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        return (len(KEPT[library]) - before) * block // MiB, str(error)


def room(library, ordinal=None):
    """Return the MiB that can be allocated. They stay in the library's cache."""
    before = len(KEPT[library])
    mib, _ = fill(library, ordinal)
    del KEPT[library][before:]
    return mib


def drop(*libraries):
    for library in libraries or KEPT:
        KEPT[library].clear()


def upload(library, seed):
    host = np.full(BLOCK, seed, "u1")
    if library == "torch":
        import torch

        return torch.from_numpy(host).cuda()
    import cupy

    return cupy.asarray(host)


def seed_of(array):
    """Return the library of an array from `upload`, and its one value."""
    library = type(array).__module__
    assert library == "cupy" or array.is_cuda
    host = array.get() if library == "cupy" else array.cpu().numpy()
    assert host.min() == host.max()
    return library, int(host[0])


def status(dask_worker, section="memory-share"):
    return WorkerRuntime.of(dask_worker).describe()["pieces"][section]["status"]


def imported():
    return {"cupy", "jax", "tensorflow", "torch"} & set(sys.modules)


def on_worker(machine, scenario, *plugins):
    """Await ``scenario(client, worker)`` in a fresh process, whose worker it is."""

    async def main():
        async with in_process(plugins=plugins) as (client, worker):

            async def task(function, *args):
                return await client.submit(function, *args, pure=False)

            client.task = task
            return await scenario(client, worker)

    return getattr(machine, "run", machine)(lambda: asyncio.run(main()))
