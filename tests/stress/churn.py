"""Deaths, restarts, joins and GPU faults under a job that spills to host and disk."""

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
from tests.health import work
from tests.on_worker import driver_uuid

_ARRAYS = 24
_EVENTS = ("kill", "restart", "replace", "poison", "xid")
_FLAGS = (*PRELOAD, "--when-full", "error", "--device-memory-limit", "3MiB")
_ENV = {
    "DASK_GPUSETUP__HEALTH_CHECK__MAX_RESTARTS": "1000",
    # Of a limit that is never reached, this leaves the host tier 4 MiB.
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
        self.deck, self.gpus = [], {}

    def join(self):
        name = f"worker-{len(self.commands)}"
        options = ("--name", name, "--local-directory", self.scratch)
        options += ("--memory-limit", "4GiB")
        command = self.cluster.worker(*options, *_FLAGS, nanny=True, env=_ENV)
        self.commands.append(command)
        self.by_name[name] = command

    def settle(self):
        self.cluster.wait_for(len(self.sim.uuids))
        self.gpus = self.cluster.client.run(driver_uuid)
        assert sorted(self.gpus.values()) == sorted(self.sim.uuids)

    def upset(self):
        workers, client = self.cluster.scheduler.workers, self.cluster.client
        victim = self.draw.choice(sorted(workers.values(), key=lambda w: w.name))
        # Drawn without putting back, so that a short run has every kind.
        self.deck = self.deck or self.draw.sample(_EVENTS, len(_EVENTS))
        event = self.deck.pop()
        if event == "kill":
            os.kill(victim.pid, signal.SIGKILL)
        elif event == "restart":
            client.restart_workers([victim.address], timeout=120)
        elif event == "poison":
            self.poison(victim)
        elif event == "xid":
            self.break_and_repair(victim)
        else:
            self.by_name[victim.name].kill()
            self.join()
        wait_until(lambda: victim.address not in workers, f"{event} to take effect")

    def poison(self, victim):
        client, workers = self.cluster.client, self.cluster.scheduler.workers
        guilty = client.submit(work.poison, workers=[victim.address], pure=False)
        (note,) = guilty.exception(timeout=300).__notes__
        assert "This task killed its worker" in note
        wait_until(lambda: not any(f"{w}:" in note for w in list(workers)), "its exit")

    def break_and_repair(self, victim):
        index = self.sim.uuids.index(self.gpus[victim.address])
        for other in range(len(self.sim.uuids)):
            self.sim.raise_xid(other, self.draw.choice([13, 31, 43]))  # harmless
        xid = self.draw.choice([48, 74, 95, 119])
        self.sim.raise_xid(index, xid, needs_reset=True)
        assert self.sim.uuids[index] in self.by_name[victim.name].failure()
        self.sim.reset_gpu(index)
        self.join()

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
