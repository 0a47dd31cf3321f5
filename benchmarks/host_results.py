"""Small host results, computed and gathered, with the default preload and without.

Each cluster has a scheduler and a worker in processes of their own. The two take turns,
and each figure is the median of the rounds. Bytes are all that the client, the
scheduler and the worker write to their connections, heartbeats included.
"""

import datetime
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed import Client
from distributed.comm.tcp import TCP
from harness import Figure, at_most, show, start

LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
ROLES = ("client", "scheduler", "worker")
# Each pickles as a name. A function of this script would travel whole with every task,
# and that cost, on both sides, would hide what the results cost.
WORK = {
    abs: lambda n: n,
    str: lambda n: n,
    list: lambda n: range(n, n + 100),
    datetime.date.fromordinal: lambda n: n + 1,
    dict.fromkeys: lambda n: (n, "id", 0.5),
}


def count_bytes():
    write, TCP.bytes_written = TCP.write, 0

    async def counted(self, *args, **kwargs):
        nbytes = await write(self, *args, **kwargs)
        TCP.bytes_written += nbytes
        return nbytes

    TCP.write = counted


def used():
    return time.process_time(), TCP.bytes_written


def in_each_process(client, function):
    (on_worker,) = client.run(function).values()
    return function(), client.run_on_scheduler(function), on_worker


@contextmanager
def cluster(*flags):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file = directory / "scheduler.json"
        for command in [
            ("scheduler", "--port", "0"),
            ("worker", "--no-nanny", "--nthreads", "1", *flags),
        ]:
            argv = [sys.executable, "-m", "dask", command[0], "--scheduler-file", file]
            argv += [*LOOPBACK, "--no-dashboard", *command[1:]]
            process = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        client = stack.enter_context(Client(scheduler_file=file, timeout=120))
        client.wait_for_workers(1, timeout=120)
        client.run(count_bytes)
        client.run_on_scheduler(count_bytes)
        yield client


def measure(client, count):
    """Seconds of CPU for each role, the bytes in all, and the bytes of gathering."""
    inputs = {f: list(map(WORK[f], range(count // len(WORK)))) for f in WORK}
    in_each_process(client, gc.collect)
    before = in_each_process(client, used)
    futures = [one for f in WORK for one in client.map(f, inputs[f], pure=False)]
    for index in range(count):  # `wait` serves only the default client
        while not futures[index].done():
            time.sleep(0.05)
    computed = in_each_process(client, used)
    results = client.gather(futures)
    after = in_each_process(client, used)

    assert results == [f(argument) for f in WORK for argument in inputs[f]]
    del futures
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)
    seconds = [end[0] - begin[0] for begin, end in zip(before, after, strict=True)]
    first, middle, last = (sum(n for _, n in at) for at in (before, computed, after))
    return {
        **dict(zip(ROLES, seconds, strict=True)),
        "all": sum(seconds),
        "MB": (last - first) / 1e6,
        "MB to gather": (last - middle) / 1e6,
    }


def in_turns(measure, count, rounds):
    """The results of ``measure`` in each round: on stock Dask, and with the preload."""
    with cluster() as stock, cluster("--preload", "dask_gpusetup") as ours:
        runs = {stock: [], ours: []}
        for client in runs:
            measure(client, 100)
        for turn in range(rounds):
            for client in reversed(runs) if turn % 2 else runs:
                runs[client].append(measure(client, count))
    return runs[stock], runs[ours]


def main():
    options = start(__doc__, gpus=1)
    count = 1_000 if options.quick else 10_000
    count_bytes()
    runs = in_turns(measure, count, rounds=3)
    stock, ours = (
        {name: statistics.median(run[name] for run in own) for name in own[0]}
        for own in runs
    )
    figures = [
        at_most(what, ours[name], stock[name], unit, most)
        for what, name, unit, most in [
            ("bytes on the wire", "MB", "MB", 1.02),
            ("the same, while gathering", "MB to gather", "MB", 1.02),
            ("CPU time of all processes", "all", "s", 1.05),
        ]
    ]
    figures += [Figure(f"of that, the {r}'s", ours[r], stock[r], "s") for r in ROLES]
    totals = [run["all"] for run in runs[0]]
    noise = f"Stock Dask's own rounds took {min(totals):.2f} to {max(totals):.2f} s."
    show(f"{count:,} small host results", figures, options, "stock Dask", noise)


if __name__ == "__main__":
    main()
