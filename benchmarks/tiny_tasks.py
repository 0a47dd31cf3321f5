"""Tiny GPU tasks, with the default preload and without.

Each task takes the array of an earlier one, and returns a new array of 1 KiB. The two
clusters take turns, and each figure is the median of the rounds.
"""

import gc
import statistics
import time

import cloudpickle
import host_results
from harness import Figure, at_most, require, show, start
from host_results import in_each_process, in_turns

CHAINS = 20


def measure(client, count):
    """Microseconds for each task: of the worker's CPU, of all CPU, and on the clock."""
    # These pickle as names. A function of this script would travel with every task.
    from numba.cuda import device_array, device_array_like

    graph = {("step", n): (device_array, 1024, "u1") for n in range(CHAINS)}
    for n in range(CHAINS, count):
        graph["step", n] = device_array_like, ("step", n - CHAINS)
    graph["end"] = len, [("step", n) for n in range(count - CHAINS, count)]
    in_each_process(client, gc.collect)
    before, began = in_each_process(client, time.process_time), time.perf_counter()
    assert client.get(graph, "end") == CHAINS
    seconds = time.perf_counter() - began
    after = in_each_process(client, time.process_time)
    used = [end - begin for begin, end in zip(before, after, strict=True)]
    return [1e6 * each / count for each in (used[-1], sum(used), seconds)]


def main():
    require("numba")
    options = start(__doc__, gpus=1)
    count, rounds = (200, 3) if options.quick else (500, 41)
    cloudpickle.register_pickle_by_value(host_results)
    runs = in_turns(measure, count, rounds)
    stock, ours = (
        [statistics.median(column) for column in zip(*own, strict=True)] for own in runs
    )
    figures = [
        at_most("time for each task", ours[2], stock[2], "µs", 1.05),
        Figure("CPU time of all processes", ours[1], stock[1], "µs"),
        Figure("of that, the worker's", ours[0], stock[0], "µs"),
    ]
    times = [run[2] for run in runs[0]]
    noise = f"Stock Dask's own rounds took {min(times):.0f} to {max(times):.0f} µs."
    show(f"{count:,} tiny GPU tasks", figures, options, "stock Dask", noise)


if __name__ == "__main__":
    main()
