"""Workers that die, restart and join under a job that spills to host and disk."""

import os
import random
import signal
import zlib
from pathlib import Path

import dask
import numpy as np
import psutil

from dask_gpusetup import Device
from dask_gpusetup.hardware.claims import claimed_shares
from tests.harness import PRELOAD, Cluster, MiB, wait_until
from tests.on_worker import driver_uuid

_ARRAYS = 24
_FLAGS = (*PRELOAD, "--when-full", "error", "--device-memory-limit", "3MiB")
# Of a limit that is never reached, this leaves the host tier 4 MiB.
_SMALL_HOST_TIER = {
    "DASK_DISTRIBUTED__WORKER__MEMORY__TARGET": "0.001",
    "DASK_DISTRIBUTED__WORKER__MEMORY__SPILL": "False",
}


def on_host(seed):
    return np.random.default_rng(seed).integers(256, size=MiB, dtype="u1")


def on_device(seed):
    from numba import cuda

    return cuda.to_device(on_host(seed))


def checksum(*arrays):
    return [zlib.crc32(array.copy_to_host()) for array in arrays]


def spilled_to_disk(dask_worker):
    return dask_worker.data.spilled_total.disk


def assert_nothing_is_left(sim, commands):
    groups = {command.process.pid for command in commands}

    def survivors():
        for process in psutil.process_iter(["status"]):
            try:
                if os.getpgid(process.pid) in groups:
                    yield process.info["status"] != psutil.STATUS_ZOMBIE
            except ProcessLookupError:
                continue

    wait_until(lambda: not any(survivors()), "every process to end")
    claims = Path(sim.env["DASK_GPUSETUP__CLAIMS_DIRECTORY"])
    for index, uuid in enumerate(sim.uuids):
        assert claimed_shares(Device(index, uuid, "", 0), claims) == []
        assert sim.used_memory(index) == 0


class _Churn:
    def __init__(self, sim, cluster, scratch, seed):
        self.sim, self.cluster, self.scratch = sim, cluster, scratch
        self.draw = random.Random(seed)
        self.commands, self.by_name = [], {}

    def join(self):
        name = f"worker-{len(self.commands)}"
        options = ("--name", name, "--local-directory", self.scratch)
        options += ("--memory-limit", "4GiB")
        command = self.cluster.worker(
            *options, *_FLAGS, nanny=True, env=_SMALL_HOST_TIER
        )
        self.commands.append(command)
        self.by_name[name] = command

    def settle(self):
        self.cluster.wait_for(len(self.sim.uuids))
        found = self.cluster.client.run(driver_uuid)
        assert sorted(found.values()) == sorted(self.sim.uuids)

    def upset(self):
        workers, client = self.cluster.scheduler.workers, self.cluster.client
        victim = self.draw.choice(sorted(workers.values(), key=lambda w: w.name))
        event = self.draw.choice(["kill", "restart", "replace"])
        if event == "kill":
            os.kill(victim.pid, signal.SIGKILL)
        elif event == "restart":
            client.restart_workers([victim.address], timeout=120)
        else:
            self.by_name[victim.name].kill()
            self.join()
        wait_until(lambda: victim.address not in workers, f"{event} to take effect")

    def job(self):
        client, seeds = self.cluster.client, range(_ARRAYS)
        arrays = client.map(on_device, seeds, pure=False)
        pairs = [self.draw.sample(seeds, 2) for _ in seeds]
        sums = [client.submit(checksum, *(arrays[i] for i in pair)) for pair in pairs]
        return arrays, pairs, sums


def churn(sim, directory, seed, events):
    """``sim`` must be the simulator that this process's children start on."""
    expected = [zlib.crc32(on_host(i)) for i in range(_ARRAYS)]
    scratch = directory / "scratch"
    patient = {"distributed.scheduler.allowed-failures": 10 * events}
    with dask.config.set(patient), Cluster(directory) as cluster:
        run, client = _Churn(sim, cluster, scratch, seed), cluster.client
        for _ in sim.uuids:
            run.join()
        run.settle()
        reached_disk = False
        for _ in range(events):
            arrays, pairs, sums = run.job()
            arrays[run.draw.randrange(_ARRAYS)].exception()
            run.upset()
            assert client.gather(sums) == [[expected[i] for i in p] for p in pairs]
            run.settle()
            reached_disk |= any(client.run(spilled_to_disk).values())
        assert reached_disk

        # Each worker clears what its dead predecessors left, and then its own.
        for command in run.commands:
            command.process.terminate()
        assert_nothing_is_left(sim, run.commands)
        assert not list(scratch.rglob("storage/*"))
