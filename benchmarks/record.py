"""What the record of a job adds to 10,000 trivial tasks.

Whole runs differ by far more than the 1% that is to be resolved. So tasks go through
the record's hooks or past them at random, and the processor time of each is taken, on
the event loop and on its thread. Tasks whose memory is measured cost more, so they are
timed apart, and weighed by their number in an ordinary run. All that and the record's
part of a heartbeat are added as if tasks waited for it.
"""

import importlib
import math
import random
import statistics
import time

from harness import Figure, show, start
from health_check import hooks_of, median_with_error, on_worker, one_worker, run, timed

from dask_gpusetup import GPUSetup

HEARTBEATS_A_SECOND = 2


def start_libraries(names):
    for name in names:
        library = importlib.import_module(name)
        if name == "torch":
            library.empty(1, device="cuda")


def recorder_of(hooks):
    owner = getattr(hooks.on_thread, "__self__", None)
    return owner if type(owner).__name__ == "Recorder" else None


def count_measured(dask_worker):
    """Note from now on the tasks whose memory is measured. Return the last count."""
    recorder = next(filter(None, map(recorder_of, hooks_of(dask_worker).inner_first)))
    runs, dask_worker.runs = getattr(dask_worker, "runs", set()), set()

    def new_run(key, *args):
        dask_worker.runs.add(key)
        return type(recorder)._new_run(recorder, key, *args)

    recorder._new_run = new_run
    return len(runs)


def alternate(dask_worker):
    from dask_gpusetup.diagnostics.record import recorder

    # A task that follows a pause is measured, and is slow on either way. Left so, only
    # one way's median would lose such tasks. Now every fiftieth is measured.
    assert recorder._FLOOD_SECONDS
    recorder._FLOOD_SECONDS = math.inf
    hooks, stock = hooks_of(dask_worker), dask_worker.execute
    ways = [[h for h in hooks.inner_first if not recorder_of(h)], hooks.inner_first]
    assert ways[0] != ways[1], "the record no longer hooks into the gate"
    dask_worker.samples = samples = [[], [], []]
    on_thread = []

    def time_thread(call, ticket):
        began = time.thread_time()
        try:
            return call()
        finally:
            on_thread.append(time.thread_time() - began)

    async def execute(key, **options):
        way, on_loop = random.getrandbits(1), []
        outermost = type(ways[1][0])(on_thread=time_thread)
        hooks.inner_first = [*ways[way], outermost]
        event = await timed(stock(key, **options), on_loop)
        samples[way + (key in dask_worker.runs)].append(on_loop.pop() + on_thread.pop())
        return event

    dask_worker.execute = execute


def heartbeat_seconds(dask_worker):
    recorder = next(filter(None, map(recorder_of, hooks_of(dask_worker).inner_first)))
    began = time.thread_time()
    for _ in range(1000):
        recorder.count_time()
    return (time.thread_time() - began) / 1000


def main():
    options = start(__doc__, gpus=1, libraries="start these first, such as torch")
    count = 500 if options.quick else 10_000
    with (
        one_worker(GPUSetup.from_profile()) as cluster,
        cluster.get_client() as client,
    ):
        client.run(start_libraries, options.libraries)
        run(client, 100)
        heartbeat = on_worker(client, heartbeat_seconds)
        client.run(count_measured)
        whole = run(client, count)
        measured = on_worker(client, count_measured)
        client.run(alternate)
        run(client, count)
        samples = on_worker(client, lambda dask_worker: dask_worker.samples)

    (past, past_error), (through, error) = map(median_with_error, samples[:2])
    measuring = statistics.median(samples[2])
    seconds = (through - past) * (count - measured) + (measuring - past) * measured
    added = seconds / (whole - seconds) + heartbeat * HEARTBEATS_A_SECOND
    margin = math.hypot(past_error, error) * count / whole
    target = f"adds {added:.2%} ± {margin:.2%}; under 1%"
    figures = [
        Figure("a task, on the loop and its thread", 1e6 * through, 1e6 * past, "µs"),
        Figure("one whose memory is measured", 1e6 * measuring, 1e6 * past, "µs"),
        Figure("a heartbeat", 1e6 * heartbeat, 0, "µs"),
        Figure("all tasks", whole, whole / (1 + added), "s", target, added < 0.01),
    ]
    title = f"The record of {count:,} trivial tasks"
    show(title, figures, options, "without", "± is a 95% interval.")


if __name__ == "__main__":
    main()
