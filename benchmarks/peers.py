"""Reading what another worker on the same host holds, beside dask-cuda's store.

On the simulator, kernels and copies take its model's times. On a GPU they are real.
"""

# ruff: noqa: E402
import itertools
import statistics
import sys
import time
from pathlib import Path

sys.modules["rmm"] = None  # its allocators do not run on the simulator
sys.path.insert(0, str(Path(__file__).parents[1]))

import modelled
from harness import Figure, at_most, pinned_block, require, show, start

from dask_gpusetup.testing import SimulatedGPU

require("dask_cuda", "numba")
# CPU time is measured on the last two, where a copy costs only its `memmove`.
GPUS = [modelled.TIMED_GPU] * 2 + [SimulatedGPU("2GiB")] * 2
options = start(__doc__, gpus=GPUS, parts="pass, cost or job")

from distributed import wait
from modelled import bare_seconds, make, read, release, timed, workers

from dask_gpusetup.hardware.cuda import copies, driver

COUNT, ROOM, SIDE = 64, 16, 8
ROUNDS = 1 if options.quick else 3
SIZE = modelled.array_size(options, 2 * COUNT)
NOTE = modelled.note(options)


def made_on(client, worker, count, size=SIZE):
    arrays = client.map(
        make, range(count), size=size, seconds=0, workers=[worker], pure=False
    )
    wait(arrays)
    return arrays


def read_on(client, worker, arrays, seconds):
    return timed(
        lambda: client.map(read, arrays, seconds=seconds, workers=[worker], pure=False)
    )


def show_pass():
    seconds = 2 * max(bare_seconds(SIZE))

    def passes(is_ours):
        times = []
        with workers(is_ours, (COUNT + 2) * SIZE, (0, 1)) as client:
            for _ in range(2):
                arrays = made_on(client, 0, COUNT)
                took, results = read_on(client, 1, arrays, seconds)
                times.append(took / (COUNT * seconds))
                release(client, arrays + results)
        return times

    rows = [
        Figure(
            f"{what}, over its compute time", own, peer, "", "1.2 or less", own <= 1.2
        )
        for what, own, peer in zip(
            ["the first pass", "the next"], passes(True), passes(False), strict=True
        )
    ]
    title = f"A pass over {COUNT} arrays of {SIZE >> 20} MiB that a peer holds"
    show(title, rows, options, "dask-cuda", f"A copy takes half of a kernel. {NOTE}")


def cpu_seconds(client):
    return sum(client.run(time.process_time).values())


def socket_bytes(dask_worker):
    """What the worker's replies have written to their sockets."""
    return sum(reply["compressed"] for reply in dask_worker.transfer_outgoing_log)


def bare_cpu_seconds(count, size):
    """CPU time for the two copies that any way through the host needs."""
    host = pinned_block(size)
    with driver.current_context():
        sources = [copies.allocate_device(size) for _ in range(count)]
        driver.call("cuMemcpyDtoH", host.address, sources[0].address, size)
        began = time.process_time()
        targets = [copies.allocate_device(size) for _ in range(count)]
        for source, target in zip(sources, targets, strict=True):
            driver.call("cuMemcpyDtoH", host.address, source.address, size)
            driver.call("cuMemcpyHtoD", target.address, host.address, size)
        return time.process_time() - began


def show_cost():
    count, size = 16, max(SIZE, 64 * 2**20)

    def cost(is_ours):
        spent = []
        with workers(is_ours, (count + 2) * size, (2, 3)) as client:
            for _ in range(3 * ROUNDS + 1):
                arrays = made_on(client, 0, count, size)
                before = cpu_seconds(client)
                _, results = read_on(client, 1, arrays, 0)
                spent.append((cpu_seconds(client) - before) / (count * size / 1e9))
                release(client, arrays + results)
            sent = sum(client.run(socket_bytes).values())
            bare = min(
                client.submit(bare_cpu_seconds, count // 2, size, pure=False).result()
                for _ in range(ROUNDS)
            )
        part = sent / (len(spent) * count * size)
        return part, statistics.median(spent[ROUNDS:]), bare / (count // 2 * size / 1e9)

    (part, cpu, bare), (their_part, their_cpu, _) = cost(True), cost(False)
    what = "the part of the bytes that crosses a socket"
    rows = [
        Figure(what, part, their_part, "", "under 0.01", part < 0.01),
        at_most("CPU time for each GB, both sides, warm", cpu, their_cpu, "s", 0.2),
        Figure("of which the two bare copies to and from the GPU", bare, bare, "s"),
    ]
    note = "It includes the simulator's own copies." if options.simulated else ""
    show(
        f"Passing {count} arrays of {size >> 20} MiB", rows, options, "dask-cuda", note
    )


def show_job():
    seconds = 2 * max(bare_seconds(SIZE))
    places = list(itertools.product(range(SIDE), repeat=2))

    def transpose_and_add(is_ours):
        def new(place, *inputs):  # each worker has half of the rows
            where = {"workers": [2 * place[0] // SIDE], "pure": False}
            return client.submit(make, place, SIZE, seconds, *inputs, **where)

        def job():
            x = {place: new(place) for place in places}
            return [new((i, j), x[i, j], x[j, i]) for i, j in places]

        with workers(is_ours, ROOM * SIZE, (0, 1)) as client:
            took, results = timed(job)
            release(client, results)
        return took / (len(places) * seconds)

    what = "from cold, over its compute time on two GPUs"
    row = Figure(what, transpose_and_add(True), transpose_and_add(False))
    title = (
        f"`x + x.T` on two workers: {len(places)} blocks, with room for {ROOM} on each"
    )
    show(
        title, [row], options, "dask-cuda", f"Half of the blocks change worker. {NOTE}"
    )


if __name__ == "__main__":
    parts = {"pass": show_pass, "cost": show_cost, "job": show_job}
    for name in options.parts or parts:
        parts[name]()
