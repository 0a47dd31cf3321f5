"""SpillPolicy beside dask-cuda's store: copies, host time, and cost for each key."""

import asyncio
import collections
import ctypes
import gc
import logging
import sys
import tempfile
import time
import tracemalloc
from contextlib import asynccontextmanager
from importlib.util import find_spec

from harness import Figure, show, start

options = start(__doc__, gpus=1)
if not (find_spec("dask_cuda") and find_spec("numba")):
    print("This benchmark needs dask-cuda and numba-cuda.")
    sys.exit()
# With RMM, dask-cuda unspills through the CUDA runtime, where copies cannot be counted
# and which the simulator lacks. Without it both stores use Numba's allocator.
sys.modules["rmm"] = None

from cuda.bindings import driver as cuda_driver  # noqa: E402
from dask_cuda.device_host_file import DeviceHostFile  # noqa: E402
from distributed import Client, Scheduler, Worker, wait  # noqa: E402
from distributed.spill import SpillBuffer  # noqa: E402
from distributed.worker import get_data_from_worker  # noqa: E402

from dask_gpusetup import SpillPolicy  # noqa: E402
from dask_gpusetup.hardware.cuda import copies, driver  # noqa: E402
from dask_gpusetup.spill.device_store import DeviceStore  # noqa: E402
from dask_gpusetup.spill.limits import AutoLimit, Limit  # noqa: E402

COUNT, ROOM = 32, 8
SIZE = (4 if options.quick else 16) * 2**20
ROUNDS = 2 if options.quick else 7
HOST_LIMIT = 2**34
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
calls = collections.Counter()


def count_calls(name):
    real = getattr(cuda_driver, name)

    def counted(*args):
        calls["copies"] += 1
        return real(*args)

    counted.__name__ = name
    setattr(cuda_driver, name, counted)


for function in ("cuMemcpyDtoH", "cuMemcpyHtoD"):
    count_calls(function)


def new_array(_=None, nbytes=SIZE):
    """Written on the device, so that making it is no copy."""
    from numba import cuda

    array = cuda.device_array(nbytes, "u1")
    array.gpu_data.memset(1)
    return array


def read(array):
    time.sleep(0.002)  # a kernel
    return array.size


@asynccontextmanager
async def cluster(policy):
    """One worker with ``policy``, or with dask-cuda's store if that is None."""
    limits = {"device_memory_limit": ROOM * (SIZE + 1024), "memory_limit": HOST_LIMIT}
    data = None if policy else (DeviceHostFile, limits)
    own = {"nthreads": 1, "memory_limit": HOST_LIMIT, "data": data, **LOOPBACK}
    async with (
        Scheduler(**LOOPBACK) as scheduler,
        Worker(scheduler.address, **own) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        if policy:
            await client.register_plugin(policy)
        yield scheduler, worker, client


async def count_copies(policy):
    found = {}
    async with cluster(policy) as (scheduler, worker, client):

        async def until(condition):
            while not condition():
                await asyncio.sleep(0.01)

        calls.clear()
        futures = client.map(new_array, range(COUNT))
        await wait(futures)
        found["store"] = calls.pop("copies", 0)

        # The scheduler's connections do not deserialize: every copy is the sender's.
        oldest = sorted(
            worker.state.tasks.values(), key=lambda t: t.startstops[-1]["stop"]
        )
        for task in oldest[:ROOM]:
            await get_data_from_worker(scheduler.rpc, [task.key], worker.address)
        found["send"] = calls.pop("copies", 0)

        passes = []
        for _ in range(4):
            await wait(client.map(read, futures, pure=False))
            passes.append(calls.pop("copies", 0))
        found["pass"] = max(passes[1:])

        del futures
        await until(lambda: not worker.state.tasks)
        found["release"] = calls.pop("copies", 0)
    return found


def fastest(*trials, repeat=1):
    """The best seconds of each trial. They take turns, so noise hits all alike."""
    best = [float("inf")] * len(trials)
    for _ in range(ROUNDS):
        for i, trial in enumerate(trials):
            began = time.perf_counter()
            for _ in range(repeat):
                trial()
            best[i] = min(best[i], (time.perf_counter() - began) / repeat)
    return best


def dask_store():
    return SpillBuffer(tempfile.mkdtemp(dir=directory), HOST_LIMIT)


def our_store(nbytes=None):
    total = driver.free_memory()
    auto = AutoLimit(0.8, lambda: total, driver.free_memory)
    return DeviceStore(dask_store(), auto if nbytes is None else Limit(nbytes))


def their_store(nbytes=2**30):
    own = tempfile.mkdtemp(dir=directory)
    return DeviceHostFile(own, device_memory_limit=nbytes, memory_limit=HOST_LIMIT)


def seconds_per_spill():
    """One array is stored again and again, in a store with no room for it."""
    array = new_array()
    # As many as a store writes to: one alone would stay in the processor's cache.
    pinned = [copies.allocate_pinned(SIZE) for _ in range(COUNT)]

    def spilling(store):
        def trial():
            for key in range(COUNT):
                store[key] = array

        trial()
        return trial

    def bare():
        with driver.current_context():
            for buffer in pinned:
                driver.call("cuMemcpyDtoH", buffer.address, array.gpu_data.handle, SIZE)

    times = fastest(spilling(our_store(0)), spilling(their_store(1)), bare)
    return [seconds / COUNT for seconds in times]


def free_memory_as_under_a_nanny():
    """What ``MALLOC_TRIM_THRESHOLD_=65536`` does, which a nanny sets for its worker."""
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    assert libc.mallopt(trim_threshold, 2**16)
    assert libc.mallopt(mmap_threshold, 2**17)  # its default, which then stays fixed
    gc.collect()
    libc.malloc_trim(0)


def cycle(store, value):
    def trial():
        store["key"] = value
        assert "key" in store
        store["key"]
        del store["key"]

    return trial


def cost_per_key(count):
    """Seconds and bytes for each of ``count`` small arrays, half of them spilled."""
    arrays = [new_array(nbytes=256) for _ in range(count)]

    def fill():
        store = our_store(count * 128)
        for key, array in enumerate(arrays):
            store[key] = array
        return store

    def trial():
        store = fill()
        for key in range(count):
            del store[key]

    gc.collect()
    gc.freeze()  # the arrays are the caller's, not a cost of the store
    seconds = min(fastest(trial)) / count
    tracemalloc.start()
    store = fill()
    nbytes = tracemalloc.get_traced_memory()[0] / len(store)
    tracemalloc.stop()
    return seconds, nbytes


def at_most(what, ours, peer, unit, most, target):
    return Figure(what, ours, peer, unit, target, ours <= most)


def main():
    limit = ROOM * SIZE
    theirs, ours, immutable = (
        asyncio.run(count_copies(policy))
        for policy in (None, SpillPolicy(limit), SpillPolicy(limit, immutable=True))
    )
    rows = [
        at_most(what, found[step], theirs[step], "", most, f"{most} or fewer")
        for what, found, step, most in [
            ("copies to store all", ours, "store", 24),
            ("copies on the sender to send 8 spilled arrays", ours, "send", 0),
            ("copies to release all", ours, "release", 0),
            ("copies for a repeated read pass", ours, "pass", 52),
            ("the same with `immutable`", immutable, "pass", 32),
        ]
    ]
    for where, prepare in [
        ("without", gc.collect),
        ("under", free_memory_as_under_a_nanny),
    ]:
        prepare()
        spill, peer, bare = (1e3 * seconds for seconds in seconds_per_spill())
        what = f"host time to spill one, {where} a nanny"
        rows.append(at_most(what, spill, peer, "ms", peer / 2, "0.5"))
    small = new_array(nbytes=1024)
    trials = cycle(our_store(), small), cycle(their_store(), small)
    mine, peers = (1e6 * seconds for seconds in fastest(*trials, repeat=2000))
    what = "store, test, read and delete a small device array"
    rows.append(at_most(what, mine, peers, "µs", peers, "1"))
    title = f"{COUNT} arrays of {SIZE >> 20} MiB, with room for {ROOM}"
    show(title, rows, options, "dask-cuda")

    rates = [
        Figure(name, SIZE / ms / 1e6, SIZE / bare / 1e6, "GB/s")
        for name, ms in [("SpillPolicy", spill), ("dask-cuda, in place of ours", peer)]
    ]
    show("Rate of spilling", rates, options, "bare pinned copy")

    numbers = list(range(10_000))
    trials = cycle(our_store(), numbers), cycle(dask_store(), numbers)
    mine, own = (1e6 * seconds for seconds in fastest(*trials, repeat=500))
    peers = 1e6 * min(fastest(cycle(their_store(), numbers), repeat=3))
    what = "store, test, read and delete a list of 10,000 integers"
    rows = [
        at_most(what, mine, own, "µs", 1.5 * own, "1.5"),
        Figure("dask-cuda, in place of ours", peers, own, "µs"),
    ]
    show("Host values", rows, options, "Dask's own store")

    few, many = (500, 5_000) if options.quick else (5_000, 50_000)
    (t0, b0), (t1, b1) = cost_per_key(few), cost_per_key(many)
    rows = [
        at_most("time for each key", 1e6 * t1, 1e6 * t0, "µs", 1.25e6 * t0, "1.25"),
        at_most("memory for each key", b1, b0, "B", 1.25 * b0, "1.25"),
    ]
    show(f"{many:,} keys", rows, options, f"{few:,} keys")


logging.disable(logging.WARNING)
with tempfile.TemporaryDirectory() as directory:
    main()
