"""A piece brings only what it needs, and one from a third party meets no trap."""

import asyncio
import os
import threading
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from distributed import Client, Scheduler, Worker, get_worker

from dask_gpusetup import (
    Applied,
    CPUAffinity,
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    HealthCheck,
    MemoryShare,
    Piece,
    PreImport,
    ResourceTags,
    RMMPool,
    SetupError,
    SpillPolicy,
    report,
)
from dask_gpusetup.hardware.claims import claimed_shares, claims_directory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.inventory import list_devices
from dask_gpusetup.runtime import gpu_watch
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.scheduling.plugin import NAME
from tests.harness import LOOPBACK, PRELOAD, in_process
from tests.on_worker import UPSTREAM
from tests.pieces.test_spill_policy import until
from tests.share.work import on_worker
from tests.simulator.calls import require


def observed(worker):
    """What a set-up could leave behind on a worker and on its host."""
    return {
        "environment": dict(os.environ),
        "affinity": os.sched_getaffinity(0),
        "claims": [claimed_shares(gpu, claims_directory()) for gpu in list_devices()],
        "resources": dict(worker.state.total_resources),
        "handlers": dict(worker.handlers),
        "timers": set(worker.periodic_callbacks),
        "extensions": set(worker.extensions),
        "metrics": set(worker.metrics) - {"gpu"},  # Dask's own, which it adds late
        "patches": ["execute" in vars(worker), "submit" in vars(worker.executor)],
        "store": type(worker.data),
    }


def of_scheduler(scheduler):
    return {
        "plugins": set(scheduler.plugins),
        "requests": set(scheduler.handlers),
        "scheduler's timers": set(scheduler.periodic_callbacks),
        "scheduler's attributes": set(vars(scheduler)),
        "metadata": dict(scheduler.task_metadata),
        "tags": [dict(worker.resources) for worker in scheduler.workers.values()],
    }


#: What any piece brings: the runtime, and the answers to `report`.
RUNTIME = {"handlers", "timers", "extensions", "metrics"}
GPU = {"environment", "claims"}
PLUGIN = {"plugins", "requests", "scheduler's timers"}
#: Each piece, what else it changes, and whether it starts CUDA.
ALONE = [
    (PreImport("json"), set(), False),
    (DeviceAssignment(), GPU, False),
    (CPUAffinity(), GPU, False),
    (ResourceTags(), GPU | PLUGIN | {"resources", "tags"}, False),
    (SpillPolicy(), GPU | {"patches", "store"}, False),
    (HealthCheck(), GPU | {"patches"}, False),
    (CUDAContext(), GPU | {"patches"}, True),
    (MemoryShare(), GPU | {"patches"}, True),
    (RMMPool("1MiB", upstream=UPSTREAM), GPU | {"patches"}, True),
]


@pytest.mark.parametrize(
    ("piece", "changes", "starts_cuda"), ALONE, ids=[type(a[0]).__name__ for a in ALONE]
)
def test_a_piece_alone_changes_only_its_own_and_leaves_a_stock_worker(
    simulate_gpus, piece, changes, starts_cuda
):
    async def scenario(client, worker):
        (scheduler,) = Scheduler._instances
        await report(client)  # which leaves a handler of its own on a stock worker
        before = observed(worker) | of_scheduler(scheduler)

        def changed():
            now = observed(worker) | of_scheduler(scheduler)
            return {name for name in now if now[name] != before[name]}

        await client.register_plugin(piece, name="piece")
        assert await client.submit(abs, -1) == 1
        assert repr(piece) in str(await report(client))
        await until(lambda: (NAME in scheduler.plugins) == ("plugins" in changes))
        assert changed() - {"affinity"} == RUNTIME | changes
        assert bool(driver.started_on()) == starts_cuda

        await client.unregister_worker_plugin("piece")
        await until(lambda: NAME not in scheduler.plugins)
        # A process cannot leave the GPU that CUDA has started on, and keeps its claim.
        assert changed() == (RUNTIME | GPU if starts_cuda else set())

        await client.register_plugin(piece)
        assert WorkerRuntime.of(worker).active.pieces == {piece.section: piece}

    def main():
        # Dask's RMM metric would start CUDA, which ties a process to its GPU.
        with mock.patch.dict("distributed.worker.DEFAULT_METRICS", clear=True):
            on_worker(lambda run: run(), scenario)

    if isinstance(piece, RMMPool):
        require("rmm")
    simulate_gpus(2).run(main)


@dataclass(frozen=True, repr=False)
class Awaiting(Piece):
    async def apply(self, worker, slot):
        pass


@dataclass(frozen=True, repr=False)
class FixedStatus(Piece):
    def apply(self, worker, slot):
        return Applied(status={"a": 1})


@dataclass(frozen=True, repr=False)
class BareUndo(Piece):
    def apply(self, worker, slot):
        return print


SEEN = []


@dataclass(frozen=True, repr=False)
class Listening(Piece):
    def transition(self, key, start, finish, **kwargs):
        SEEN.append((key, finish))


def test_a_third_partys_piece_works_or_is_refused(simulate_gpus):
    async def scenario(client, worker):
        for piece, cause in [
            (Awaiting(), "not async def"),
            (FixedStatus(), r"status=\{'a': 1\}\) needs a plain function"),
            (BareUndo(), r"Applied\(undo=function\)"),
        ]:
            with pytest.raises(SetupError, match=cause):
                await client.register_plugin(piece)
        await client.register_plugin(GPUSetup(Listening(), PreImport("json")))
        await client.submit(abs, -1, key="task")
        from tests.routes.test_standing_alone import SEEN

        assert SEEN.count(("task", "memory")) == 1

    on_worker(simulate_gpus(1), scenario)


class Passing(Worker):
    async def get_data(self, comm, *args, **kwargs):
        return await super().get_data(comm, *args, **kwargs)


def test_a_worker_class_that_passes_arguments_on_starts(simulate_gpus):
    async def main():
        async with (
            Scheduler(dashboard=False, **LOOPBACK) as scheduler,
            Passing(scheduler.address, plugins=[SpillPolicy()], **LOOPBACK),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            return await client.submit(abs, -1)

    assert simulate_gpus(1).run(lambda: asyncio.run(main())) == 1


def test_a_hanging_driver_is_reported_and_takes_one_thread(simulate_gpus):
    async def main():
        answers = threading.Event()

        def hang(devices):
            answers.wait(120)

        with (
            mock.patch.object(gpu_watch, "TIMEOUT_SECONDS", 0.01),
            mock.patch.object(gpu_watch, "examine_context", hang),
        ):
            async with in_process(plugins=[CUDAContext()]) as (client, worker):
                watch = WorkerRuntime.of(worker).watch
                for _ in range(5):
                    await watch.look()
                names = [thread.name for thread in threading.enumerate()]
                assert names.count("gpusetup-health") == 1
                assert "driver does not answer" in str(await report(client))
                answers.set()
                await until(lambda: watch.problem is None)

    simulate_gpus(1).run(lambda: asyncio.run(main()))


def test_a_worker_of_another_version_says_so(simulate_gpus, cluster):
    def pretend(version):
        import dask_gpusetup

        dask_gpusetup.__version__ = version

    def on_device():
        from numba import cuda

        return cuda.to_device(np.zeros(8, "u1"))

    pytest.importorskip("numba_cuda")
    simulate_gpus(2)
    client = cluster.client
    for _ in "ab":
        cluster.worker(*PRELOAD)
    same, other = cluster.wait_for(2)
    client.run(pretend, "0.0.9", workers=[other])
    error = r"from dask-gpusetup \d.* this process has 0\.0\.9\. Install one version"
    with pytest.raises(Exception, match=error):
        client.register_plugin(PreImport("json"))
    array = client.submit(on_device, workers=[same])
    with pytest.raises(Exception, match=error):
        client.submit(len, array, workers=[other]).result(timeout=60)


@pytest.mark.parametrize("piece", [CUDAContext(), RMMPool("1MiB", upstream=UPSTREAM)])
def test_a_running_worker_answers_while_a_piece_waits_for_the_gpu(simulate_gpus, piece):
    async def scenario(client, worker):
        entered, answered, stock = threading.Event(), threading.Event(), driver.call

        def slow_to_start(function, *args):
            if function == "cuDevicePrimaryCtxRetain":
                entered.set()
                assert answered.wait(30), "the event loop is blocked"
            return stock(function, *args)

        with mock.patch.object(driver, "call", slow_to_start):
            registering = asyncio.ensure_future(client.register_plugin(piece))
            await until(entered.is_set)
            task = client.submit(
                lambda: list(WorkerRuntime.of(get_worker()).describe()["pieces"])
            )
            await until(lambda: task.key in WorkerRuntime.of(worker).gate.tickets)
            answered.set()
            await registering
        assert await task == [piece.section]

    if isinstance(piece, RMMPool):
        require("rmm")
    on_worker(simulate_gpus(1), scenario)
