"""The demo itself: a scheduler, stock workers with the preload, and a few tasks."""

from __future__ import annotations

import logging
import random
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
from distributed import Client, LocalCluster

from dask_gpusetup.cli.output import one_line_errors, print_table
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.inventory import current_device, visible_devices

_BYTES = 2**20
_TASKS_PER_WORKER = 2


def round_trip(seed: int) -> bool:
    """Whether random bytes come back from the GPU as they went in."""
    sent, received = random.Random(seed).randbytes(_BYTES), bytearray(_BYTES)
    with driver.current_context():
        pointer = driver.call("cuMemAlloc", _BYTES)
        try:
            driver.call("cuMemcpyHtoD", pointer, sent, _BYTES)
            driver.call("cuMemcpyDtoH", received, pointer, _BYTES)
        finally:
            driver.call("cuMemFree", pointer)
    return sent == received


@contextmanager
def _workers(client: Client, address: str, count: int) -> Iterator[None]:
    arguments = ["worker", address, "--nworkers", str(count), "--nthreads", "1"]
    arguments += ["--preload", "dask_gpusetup"]
    click.echo(f"$ dask {shlex.join(arguments)}\n")
    arguments += ["--name", "demo", "--memory-limit", "0", "--host", "127.0.0.1"]
    arguments += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "dask", *arguments]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                while len(client.nthreads()) < count:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.1)
                        log.seek(0)
                        raise SystemExit(f"The workers failed:\n{log.read()}")
                yield
            finally:
                process.terminate()


def run() -> None:
    count = len(visible_devices())
    with (
        LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
        _workers(client, cluster.scheduler_address, count),
    ):
        workers = client.scheduler_info(n_workers=-1)["workers"]
        rows, intact = [], []
        for address, worker in sorted(workers.items(), key=lambda w: w[1]["name"]):
            where = {"workers": [address], "resources": {"GPU": 1}, "pure": False}
            device = client.submit(current_device, **where).result()
            trips = client.gather(
                client.map(round_trip, range(_TASKS_PER_WORKER), **where)
            )
            intact += trips
            tags = " ".join(worker["resources"])
            rows.append([worker["name"], device.index, device.name, device.uuid, tags])
        client.retire_workers(list(workers), close_workers=True)
    print_table(["Worker", "GPU", "Model", "UUID", "Tags"], rows)
    click.echo(f"\n{sum(intact)} of {len(intact)} tasks read back what they put there.")
    if not all(intact):
        raise SystemExit(1)


if __name__ == "__main__":
    with one_line_errors():
        run()
