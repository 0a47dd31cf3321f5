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
from fractions import Fraction

NO_RMM = (
    "RMM is hidden from both sides, so both allocate through Numba: with RMM, "
    "dask-cuda copies inside the CUDA runtime, where copies cannot be counted."
)
sys.modules["rmm"] = None  # before distributed is imported, which looks for it

from harness import Figure, at_most, pinned_block, require, show, start  # noqa: E402

require("dask_cuda", "numba")
options = start(__doc__, gpus=1)

from cuda.bindings import driver as cuda_driver  # noqa: E402
from dask_cuda.device_host_file import DeviceHostFile  # noqa: E402
from distributed import Client, Scheduler, Worker, wait  # noqa: E402
from distributed.spill import SpillBuffer  # noqa: E402
from distributed.worker import get_data_from_worker  # noqa: E402

from dask_gpusetup import SpillPolicy  # noqa: E402
from dask_gpusetup.hardware.cuda import driver  # noqa: E402
from dask_gpusetup.runtime.device_memory import DeviceMemory  # noqa: E402
from dask_gpusetup.spill.device_store import DeviceStore  # noqa: E402
from dask_gpusetup.spill.limits import AutoLimit, Limit  # noqa: E402

COUNT, ROOM = 32, 8
# On a GPU, a smaller copy would show the cost of a call rather than the bus's rate.
SIZE = (4 if options.quick and options.simulated else 16) * 2**20
ROUNDS = 2 if options.quick else 7
HOST_LIMIT = 2**34
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
calls = collections.Counter()
scratch = tempfile.TemporaryDirectory()


def count_calls(name):
    real = getattr(cuda_driver, name)

    def counted(*args):
        # In arrays, since a copy to pageable memory is made in several parts.
        calls["copies"] += Fraction(args[2], SIZE)
        return real(*args)

    counted.__name__ = name
    setattr(cuda_driver, name, counted)


for function in ("cuMemcpyDtoH", "cuMemcpyHtoD"):
    count_calls(function)
    count_calls(f"{function}Async")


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
        found["store"] = float(calls.pop("copies", 0))
        assert found["store"] >= COUNT - ROOM, f"copies go uncounted: {found}"

        # The scheduler's connections do not deserialize: every copy is the sender's.
        oldest = sorted(
            worker.state.tasks.values(), key=lambda t: t.startstops[-1]["stop"]
        )
        for task in oldest[:ROOM]:
            await get_data_from_worker(scheduler.rpc, [task.key], worker.address)
        found["send"] = float(calls.pop("copies", 0))

        passes = []
        for _ in range(4):
            await wait(client.map(read, futures, pure=False))
            passes.append(float(calls.pop("copies", 0)))
        found["pass"] = max(passes[1:])

        del futures
        await until(lambda: not worker.state.tasks)
        found["release"] = float(calls.pop("copies", 0))
    return found


def fastest(*trials, repeat=1, before_each=int):
    """The best seconds of each trial. They take turns, so noise hits all alike."""
    best = [float("inf")] * len(trials)
    for _ in range(ROUNDS):
        for i, trial in enumerate(trials):
            before_each()
            began = time.perf_counter()
            for _ in range(repeat):
                trial()
            best[i] = min(best[i], (time.perf_counter() - began) / repeat)
    return best


def dask_store():
    return SpillBuffer(tempfile.mkdtemp(dir=scratch.name), HOST_LIMIT)


def our_store(nbytes=None, **options):
    total = driver.free_memory()
    auto = AutoLimit(0.8, total, DeviceMemory())
    limit = auto if nbytes is None else Limit(nbytes)
    return DeviceStore(dask_store(), limit, **options)


def their_store(nbytes=2**30):
    own = tempfile.mkdtemp(dir=scratch.name)
    return DeviceHostFile(own, device_memory_limit=nbytes, memory_limit=HOST_LIMIT)


def seconds_per_copy():
    """To spill, then to unspill: by our store, by dask-cuda's, and by a bare copy."""
    array = new_array()
    address = array.__cuda_array_interface__["data"][0]
    # As many as a store writes to: one alone would stay in the processor's cache.
    pinned = [pinned_block(SIZE) for _ in range(COUNT)]

    fresh = []  # only an array that nothing else holds can spill

    def refill():
        fresh.extend(new_array() for _ in range(COUNT - len(fresh)))

    def trial_of(copy):
        def trial():
            calls.clear()
            with driver.current_context():
                for key in range(COUNT):
                    copy(key)
                driver.call("cuCtxSynchronize")  # a copy may only have been queued
            assert calls["copies"] == COUNT, f"a rate needs one copy a key: {calls}"

        refill()
        trial()  # the first round pins memory, and later ones reuse it
        return trial

    # Ours keeps the newest array, and dask-cuda's none. Each lets go of one that was
    # read with no copy back, which takes `immutable` in ours.
    stores = our_store(SIZE, immutable=True), their_store(1)
    stores[0][COUNT - 1] = new_array()
    spills = [lambda key, s=s: s.__setitem__(key, fresh.pop()) for s in stores]
    spills.append(
        lambda k: driver.call("cuMemcpyDtoH", pinned[k].address, address, SIZE)
    )
    to_host = fastest(*map(trial_of, spills), before_each=refill)

    stores[0].spill_on_demand(SIZE)
    reads = [store.__getitem__ for store in stores]
    reads.append(
        lambda k: driver.call("cuMemcpyHtoD", address, pinned[k].address, SIZE)
    )
    to_device = fastest(*map(trial_of, reads))
    return [seconds / COUNT for seconds in to_host + to_device]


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
    arrays = []

    def refill():
        arrays.extend(new_array(nbytes=256) for _ in range(count))
        gc.collect()
        gc.freeze()  # the arrays are the caller's, not a cost of the store

    def fill():
        store = our_store(count * 128)
        for key in range(count):
            store[key] = arrays.pop()
        assert store.statistics().spill_count == count // 2
        return store

    def trial():
        store = fill()
        for key in range(count):
            del store[key]

    seconds = min(fastest(trial, before_each=refill)) / count
    refill()
    tracemalloc.start()
    store = fill()
    nbytes = tracemalloc.get_traced_memory()[0] / len(store)
    tracemalloc.stop()
    return seconds, nbytes


def show_copies():
    limit = ROOM * SIZE
    theirs, ours, immutable = (
        asyncio.run(count_copies(policy))
        for policy in (None, SpillPolicy(limit), SpillPolicy(limit, immutable=True))
    )
    rows = [
        Figure(what, own[step], theirs[step], "", f"{most} or fewer", own[step] <= most)
        for what, own, step, most in [
            ("copies to store all", ours, "store", 24),
            ("copies on the sender to send 8 spilled arrays", ours, "send", 0),
            ("copies to release all", ours, "release", 0),
            ("copies for a repeated read pass, submitted at once", ours, "pass", 52),
            ("the same with `immutable`", immutable, "pass", 32),
        ]
    ]
    title = f"{COUNT} arrays of {SIZE >> 20} MiB, with room for {ROOM}"
    show(title, rows, options, "dask-cuda", NO_RMM)


def show_speed():
    gc.collect()
    alone = [1e3 * seconds for seconds in seconds_per_copy()]
    free_memory_as_under_a_nanny()
    nanny = [1e3 * seconds for seconds in seconds_per_copy()]
    small = new_array(nbytes=1024)
    trials = cycle(our_store(), small), cycle(their_store(), small)
    cycles = [1e6 * seconds for seconds in fastest(*trials, repeat=2000)]
    rows = [
        at_most("time to spill one, without a nanny", *alone[:2], "ms", 0.5),
        at_most("time to spill one, under a nanny", *nanny[:2], "ms", 0.5),
        Figure("time to allocate and unspill one, under a nanny", *nanny[3:5], "ms"),
        at_most("store, test, read and delete a small device array", *cycles, "µs", 1),
    ]
    note = f"Host buffers are in use already, so first pinning is left out. {NO_RMM}"
    show(f"Moving {SIZE >> 20} MiB", rows, options, "dask-cuda", note)

    rates = [SIZE / 1e9 / (ms / 1e3) for ms in nanny]
    rows = [
        Figure(f"{way}, {who}", rate, bare, "GB/s")
        for way, (*stores, bare) in [("spill", rates[:3]), ("unspill", rates[3:])]
        for who, rate in zip(["ours", "dask-cuda in its place"], stores, strict=True)
    ]
    show("The times under a nanny, as rates", rows, options, "bare pinned copy")


def show_host_values():
    numbers = list(range(10_000))
    trials = cycle(our_store(), numbers), cycle(dask_store(), numbers)
    mine, own = (1e6 * seconds for seconds in fastest(*trials, repeat=500))
    peers = 1e6 * min(fastest(cycle(their_store(), numbers), repeat=3))
    what = "store, test, read and delete a list of 10,000 integers"
    rows = [
        at_most(what, mine, own, "µs", 1.5),
        Figure("dask-cuda, in place of ours", peers, own, "µs"),
    ]
    show("Host values", rows, options, "Dask's own store")


def show_cost_per_key():
    few, many = (500, 5_000) if options.quick else (5_000, 50_000)
    (t0, b0), (t1, b1) = cost_per_key(few), cost_per_key(many)
    rows = [
        at_most("time for each key", 1e6 * t1, 1e6 * t0, "µs", 1.25),
        at_most("memory for each key", b1, b0, "B", 1.25),
    ]
    show(f"{many:,} keys", rows, options, f"{few:,} keys")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with scratch:
        show_copies()
        show_speed()
        show_host_values()
        show_cost_per_key()
