"""How much of spilling hides behind compute, beside dask-cuda's store.

On the simulator, kernels and copies take its model's times. On a GPU they are real.
"""

# ruff: noqa: E402
import asyncio
import itertools
import statistics
import sys
import time
from pathlib import Path

sys.modules["rmm"] = None  # its allocators do not run on the simulator
sys.path.insert(0, str(Path(__file__).parents[1]))

import modelled
from harness import Figure, require, show, start

require("dask_cuda", "numba")
options = start(__doc__, gpus=[modelled.TIMED_GPU], parts="rates, warm, cold or short")

import dask
from distributed import Event, get_worker, wait
from modelled import bare_seconds, read, release, timed, workers

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit

COUNT, COLD_COUNT, ROOM, SIDE = 32, 40, 8, 6
ROUNDS = 1 if options.quick else 3
SIZE = modelled.array_size(options, COLD_COUNT)
LONG_KERNEL = 1 if options.quick else 4
NOTE = modelled.note(options)


def make(name, seconds, *inputs, size=SIZE):
    return modelled.make(name, size, seconds)


def moves(client):
    """How many copies our store has made each way; None for dask-cuda's."""

    def count(dask_worker):
        if isinstance(dask_worker.data, DeviceStore):
            now = dask_worker.data.statistics()
            return now.spill_count, now.unspill_count

    return next(iter(client.run(count).values()))


def passes(client, seconds):
    """Seconds to produce, to read, and to read with no compute; and the copies."""
    found = {"produce": [], "read": [], "copy": []}
    copied = []
    for _ in range(ROUNDS + 1):  # the first round is cold, and is left out
        took, arrays = timed(
            lambda: client.map(make, range(COUNT), seconds=seconds, pure=False)
        )
        found["produce"].append(took)
        for name, each in [("read", seconds), ("copy", 0)]:
            before = moves(client)
            took, _ = timed(lambda: client.map(read, arrays, seconds=each, pure=False))  # noqa: B023
            found[name].append(took)
            if before:
                copied.append(
                    [b - a for a, b in zip(before, moves(client), strict=True)]
                )
        release(client, arrays)
    medians = {k: statistics.median(v[1:]) for k, v in found.items()}
    most = max(map(sum, copied[2:]), default=0)
    return medians | {"copies": most, "one way": min(map(max, copied[2:]), default=0)}


async def longest_stall(seconds):
    ticks = [time.perf_counter()]
    while ticks[-1] < ticks[0] + seconds:
        await asyncio.sleep(0.001)
        ticks.append(time.perf_counter())
    return max(b - a for a, b in itertools.pairwise(ticks))


def long_kernel():
    from tests.gpu.kernels import queue_kernel

    with driver.current_context():
        queue_kernel(LONG_KERNEL)
        Event("launched").set()
        driver.call("cuStreamSynchronize", 0)


def fetch_beside_a_kernel(client):
    """The event loop's longest stall, and how long the fetch took."""
    from distributed.worker import get_data_from_worker

    async def fetch():
        # The scheduler's connections do not deserialize, so this needs no GPU.
        began = time.perf_counter()
        reply = await get_data_from_worker(scheduler.rpc, [value.key], address)
        assert value.key in reply["data"]
        return time.perf_counter() - began

    async def both():
        watching = client.run(longest_stall, LONG_KERNEL, asynchronous=True)
        watching = asyncio.ensure_future(watching)
        await asyncio.sleep(0.1)
        return await fetch(), (await watching)[address]

    scheduler = client.cluster.scheduler
    (address,) = scheduler.workers
    wait(value := client.submit(make, 0, 0))
    client.sync(fetch)  # imports what sending needs
    running = client.submit(long_kernel)
    Event("launched").wait()
    took, stall = client.sync(both)
    wait(running)
    release(client, [value, running])
    return stall, took


def leave_room_for(blocks):
    """Fill the rest of the GPU, which then is as small as the job needs it to be."""
    from numba import cuda

    cuda.current_context().memory_manager.deallocations.clear()
    nbytes = driver.free_memory() - int((blocks + 0.5) * SIZE)
    get_worker().ballast = copies.allocate_device(nbytes)


def whole_job(client, seconds):
    """Seconds for ``(x + x.T - x.mean()).sum()``, and its compute time alone."""
    client.submit(leave_room_for, SIDE * SIDE // 3).result()
    places = list(itertools.product(range(SIDE), repeat=2))
    times = []
    for _ in range(ROUNDS):
        new, total = dask.delayed(make), dask.delayed(read)
        x = {place: new(place, seconds) for place in places}
        mean = dask.delayed(sum)([total(block, seconds) for block in x.values()])
        y = [new(0, seconds, x[i, j], x[j, i], mean) for i, j in places]
        result = dask.delayed(sum)([total(block, seconds) for block in y])
        took, futures = timed(lambda: [client.compute(result)])  # noqa: B023
        times.append(took)
        release(client, futures)
    return statistics.median(times), 4 * len(places) * seconds


def show_overlap():
    bare = max(bare_seconds(SIZE))
    seconds, found = 2 * bare, []
    for is_ours in (True, False):
        with workers(is_ours, ROOM * SIZE) as client:
            own = passes(client, seconds)
            own["stall"], own["fetch"] = fetch_beside_a_kernel(client)
            own["job"], job_alone = whole_job(client, seconds)
            found.append(own)
    ours, theirs = found

    def row(what, name, over, most=None, unit=""):
        own = ours[name] / over
        target = (f"{most} or less", own <= most) if most else ()
        return Figure(what, own, theirs[name] / over, unit, *target)

    alone = COUNT * seconds
    rows = [
        row("a repeated read pass, over its compute time alone", "read", alone, 1.15),
        row(
            f"the same with no compute, over {ours['one way']} bare copies one way",
            *("copy", ours["one way"] * bare, 1.15),
        ),
        row("producing the arrays, over its compute time", "produce", alone, 1.1),
        row(
            f"the loop's longest stall, in a fetch beside a {LONG_KERNEL} s kernel",
            *("stall", 1e-3, 50, "ms"),
        ),
        row("that fetch", "fetch", 1e-3, unit="ms"),
        row(
            "a blocked job three times the GPU's size, over its compute time",
            *("job", job_alone),
        ),
    ]
    title = f"{COUNT} arrays of {SIZE >> 20} MiB, with room for {ROOM}"
    times = f"A copy takes {bare * 1e3:.1f} ms, and a task {seconds * 1e3:.1f} ms."
    counts = f"A read pass of ours makes at most {ours['copies']} copies."
    show(title, rows, options, "dask-cuda", f"{times} {counts} {NOTE}")


def show_cold():
    seconds = 3 * max(bare_seconds(SIZE))

    def produce(is_ours, room):
        with workers(is_ours, room * SIZE) as client:
            took, arrays = timed(
                lambda: client.map(make, range(COLD_COUNT), seconds=seconds)
            )
            release(client, arrays)
        return took

    ours, theirs = (
        produce(o, ROOM) / produce(o, COLD_COUNT + 2) for o in (True, False)
    )
    what = "producing them, over the same with no spilling"
    row = Figure(what, ours, theirs, "", "1.15 or less", ours <= 1.15)
    title = f"From cold: {COLD_COUNT} arrays of {SIZE >> 20} MiB, with room for {ROOM}"
    show(
        title, [row], options, "dask-cuda", f"A copy takes a third of a kernel. {NOTE}"
    )


def show_short():
    seconds = 0.02
    size = int(SIZE * seconds / 2 / max(bare_seconds(SIZE))) >> 12 << 12

    def warm_pass(is_ours, room):
        with workers(is_ours, room * size) as client:
            wait(arrays := client.map(make, range(2 * COUNT), seconds=0, size=size))
            times = [
                timed(lambda: client.map(read, arrays, seconds=seconds, pure=False))[0]
                for _ in range(5 + 2 * ROUNDS)
            ]
            release(client, arrays)
        return statistics.median(times[4:])

    ours, theirs = (warm_pass(o, ROOM) / warm_pass(o, 3 * COUNT) for o in (True, False))
    what = "a warm pass, over the same with no spilling"
    row = Figure(what, ours, theirs, "", "1.05 or less", ours <= 1.05)
    title = (
        f"Tasks of 20 ms: {2 * COUNT} arrays of {size >> 10} KiB, with room for {ROOM}"
    )
    show(title, [row], options, "dask-cuda", f"A copy takes half of a kernel. {NOTE}")


def show_rates():
    from numba import cuda

    nbytes = SIZE if options.simulated else 256 * 2**20
    rows = []
    bare = bare_seconds(nbytes)
    for how, pinned in [("pinned", 8 * nbytes), ("in chunks", nbytes // 2)]:
        store = DeviceStore({}, Limit(None), pinned_limit=pinned)
        store["x"] = cuda.device_array(nbytes, "u1")
        out, back = [], []
        for _ in range(5):
            began = time.perf_counter()
            store.spill_on_demand(nbytes)
            out.append(time.perf_counter() - began)
            began = time.perf_counter()
            store["x"]
            back.append(time.perf_counter() - began)
        for way, own, peer in zip(["spill", "unspill"], [out, back], bare, strict=True):
            rates = nbytes / 1e9 / min(own), nbytes / 1e9 / peer
            is_target = how == "pinned" and not options.simulated
            target = ("0.9 or more", rates[0] >= 0.9 * rates[1]) if is_target else ()
            rows.append(Figure(f"{way}, {how}", *rates, "GB/s", *target))
    show(f"Moving {nbytes >> 20} MiB", rows, options, "bare pinned copy", NOTE)


if __name__ == "__main__":
    parts = {
        "rates": show_rates,
        "warm": show_overlap,
        "cold": show_cold,
        "short": show_short,
    }
    for name in options.parts or parts:
        parts[name]()
