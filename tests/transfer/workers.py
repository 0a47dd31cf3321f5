"""A cluster of named workers, with and without a GPU, and without this package."""

import asyncio
from contextlib import contextmanager

import pytest
from distributed import Future, wait

from dask_gpusetup import DeviceAssignment, GPUSetup, SpillPolicy
from tests.harness import Cluster, MiB, wait_until
from tests.store.simulated import spill

# These workers can import only the modules of the tests that do not use the package.
WITHOUT_PACKAGE = "import sys; sys.modules['dask_gpusetup'] = None"


class Workers:
    """`gpu`, `peer` and `cpu` have the piece; `bare-gpu` and `bare-cpu` lack it."""

    def __init__(self, cluster, names):
        self.cluster, self.client = cluster, cluster.client
        self.client.amm.stop()  # which would drop the replicas that tests place
        self.pids = {name: self.start(name).process.pid for name in names}
        cluster.wait_for(len(names))
        self.addresses = dict(cluster.scheduler.aliases)

    def start(self, name, *more):
        if name.startswith("bare"):
            env = {"CUDA_VISIBLE_DEVICES": ""} if name == "bare-cpu" else {}
            flags = "--preload", WITHOUT_PACKAGE
        else:
            device = DeviceAssignment([] if name == "cpu" else None)
            env = GPUSetup(device, SpillPolicy(2 * MiB)).worker_options()["env"]
            flags = "--preload", "dask_gpusetup", "--memory-limit", "8GiB"
        return self.cluster.worker("--name", name, *flags, *more, env=env)

    def replace(self, name):
        """Start a killed worker anew, at the address that its tasks are tied to."""
        address = self.addresses[name]
        wait_until(lambda: address not in self.cluster.scheduler.workers)
        port = address.rpartition(":")[2]
        self.pids[name] = self.start(name, "--worker-port", port).process.pid
        self.cluster.wait_for(len(self.pids))

    def socket_bytes(self, name):
        """What a worker's replies have written to their sockets."""

        def written(dask_worker):
            return sum(r["compressed"] for r in dask_worker.transfer_outgoing_log)

        def is_idle(dask_worker):
            return not dask_worker.transfer_outgoing_count

        wait_until(lambda: self.run(name, is_idle))
        return self.run(name, written)

    def submit(self, name, function, *args):
        return self.client.submit(function, *args, workers=[name], pure=False)

    def result(self, name, function, *args):
        return self.submit(name, function, *args).result(120)

    def spilled(self, function, *args, to_disk=False, may_stay=False):
        """A future on `gpu` whose value has left the device."""

        def move(store, key):
            spill(store, key, may_stay)
            while to_disk and store.fast:
                assert store.evict() >= 0

        async def in_thread(key, dask_worker):  # the loop would only start the writes
            await asyncio.to_thread(move, dask_worker.data, key)

        future = self.submit("gpu", function, *args)
        wait(future)
        self.run("gpu", in_thread, future.key)
        return future

    def run(self, name, function, *args):
        address = self.addresses[name]
        return self.client.run(function, *args, workers=[address])[address]

    def release(self, future):
        """Drop a value, and wait until `gpu` has."""
        key = future.key
        future.release()
        wait_until(
            lambda: self.run("gpu", lambda dask_worker: key not in dask_worker.data)
        )

    def release_all(self):
        """Drop what earlier tests left: a value that cannot move stops a retirement."""
        client = self.client
        client.cancel([Future(key, client) for key in list(client.futures)])

    def drop_replica(self, future, name):
        scheduler, address = self.cluster.scheduler, self.addresses[name]
        wait_until(lambda: address in self.client.who_has([future])[future.key])
        self.client.sync(scheduler.delete_worker_data, address, [future.key], "test")

    def move(self, future, name):
        """Leave the only copy of a value on one worker."""
        scheduler, address = self.cluster.scheduler, self.addresses[name]
        holders = self.client.who_has([future])[future.key]
        self.client.sync(scheduler.gather_on_worker, address, {future.key: holders})
        for holder in set(holders) - {address}:
            self.client.sync(scheduler.delete_worker_data, holder, [future.key], "test")
        assert self.client.who_has([future])[future.key] == (address,)


@contextmanager
def started(names, directory, env):
    with pytest.MonkeyPatch.context() as patch, Cluster(directory) as cluster:
        patch.setenv("DASK_TEMPORARY_DIRECTORY", str(directory))
        patch.setenv("DASK_GPUSETUP__CLAIMS_DIRECTORY", str(directory / "claims"))
        for name, value in env.items():
            patch.delenv(name, False) if value is None else patch.setenv(name, value)
        yield Workers(cluster, names)
