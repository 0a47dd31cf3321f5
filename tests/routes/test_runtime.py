"""A change to a running worker is made whole, or not at all."""

import asyncio
import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import dask
import pytest
from distributed import Client, Scheduler, Worker, WorkerPlugin
from distributed.core import Status

from dask_gpusetup import (
    Applied,
    CPUAffinity,
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    Piece,
    Plan,
    PreImport,
    ResourceTags,
    RMMPool,
    SetupError,
    SpillPolicy,
    Stage,
    make_worker,
    on_import,
    parse_size,
    to_bytes,
)
from dask_gpusetup.hardware.claims import claimed_shares, claims_directory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.inventory import list_devices
from dask_gpusetup.testing import SimulatedGPU
from tests.hardware.test_claims import claim
from tests.harness import LOOPBACK, MiB, in_process
from tests.on_worker import UPSTREAM, current_uuid


def run(simulator, main):
    return simulator.run(lambda: asyncio.run(main()))


@pytest.fixture
def one_gpu(simulate_gpus):
    """For two workers in one process, which cannot start CUDA on different GPUs."""
    return simulate_gpus([SimulatedGPU()])


@dataclass(frozen=True)
class First(Piece):
    value: str
    needs_gpu = False

    def plan(self, slot):
        return Plan(env={"X": self.value}, config={"mine.x": self.value})


@dataclass(frozen=True)
class Second(First):
    section = "second"
    stage = 70


def test_pieces_are_undone_in_any_order(simulator):
    def x():
        return os.environ.get("X"), dask.config.get("mine.x", None)

    async def main():
        async with in_process() as (client, _):
            await client.register_plugin(First("a"), name="a")
            await client.register_plugin(Second("b"), name="b")
            await client.unregister_worker_plugin("a")
            assert x() == ("b", "b")
            await client.register_plugin(First("c"), name="c")
            assert x() == ("b", "b"), "the later stage wins"
            await client.unregister_worker_plugin("b")
            assert x() == ("c", "c")
            await client.unregister_worker_plugin("c")
            assert x() == (None, None)

    run(simulator, main)


def test_variables_from_the_early_route_go_with_their_piece(simulator):
    async def main():
        dask.config.set({"gpusetup.spill-policy.cudf": True})
        async with (
            Scheduler(dashboard=False, **LOOPBACK) as scheduler,
            make_worker(scheduler.address, dashboard=False, **LOOPBACK),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            assert os.environ["CUDF_SPILL"] == "on"
            await client.register_plugin(SpillPolicy())
            return [name for name in os.environ if name.startswith("CUDF")]

    assert run(simulator, main) == []


@dataclass(frozen=True)
class Cap(Piece):
    """What a third party might write: a size, applied when a library is imported."""

    size: object = None

    def __post_init__(self):
        self.normalise(size=parse_size)

    def apply(self, worker, slot):
        def cap():
            sys.modules["colorsys"].cap = to_bytes(self.size, slot.memory)

        undo = ExitStack()
        undo.enter_context(on_import("colorsys", cap))
        return Applied(undo=undo.close)


def test_a_piece_is_applied_anew_when_its_slot_changes(simulator):
    async def main():
        sys.modules.pop("colorsys", None)
        async with in_process() as (client, _):
            await client.register_plugin(Cap("50%"))
            import colorsys

            assert colorsys.cap == 512 * MiB
            await client.register_plugin(DeviceAssignment(workers_per_gpu=4))
            assert colorsys.cap == 128 * MiB

    run(simulator, main)


@dataclass(frozen=True)
class BeforeCUDA(Piece):
    stage = Stage.BEFORE_CUDA

    def plan(self, slot):
        return Plan(resources={"EARLY": 1})

    def apply(self, worker, slot):
        worker.cuda_had_started = bool(driver.started_on())


def test_a_piece_runs_before_cuda_starts_or_is_refused(simulator):
    async def early():
        section = f"{__name__}:BeforeCUDA"
        dask.config.set({"gpusetup": {"profile": False, section: True}})
        async with Scheduler(dashboard=False, **LOOPBACK) as scheduler:
            worker = make_worker(scheduler.address, dashboard=False, **LOOPBACK)
            driver.primary_context()  # as UCX does, when the worker starts to listen
            async with worker:
                assert scheduler.workers[worker.address].resources == {"EARLY": 1}
                return worker.cuda_had_started

    async def late():
        async with in_process(plugins=[CUDAContext()]) as (client, _):
            with pytest.raises(SetupError, match=r"before CUDA starts.*nanny_plugin"):
                await client.register_plugin(BeforeCUDA())

    assert run(simulator, early) is False
    run(simulator, late)


@pytest.mark.parametrize(
    "refused",
    [RMMPool("2GiB"), GPUSetup(CUDAContext(), PreImport("not_installed_here"))],
    ids=["by its plan", "when it is applied"],
)
def test_a_refused_plugin_does_not_move_the_worker(simulator, refused):
    async def main():
        devices = list_devices()
        neighbour = claim(devices[:1], 1, claims_directory())
        async with in_process() as (client, worker):
            driver.call("cuInit", 0)  # as Dask's RMM metric does
            before = (
                dict(os.environ),
                threading.getprofile(),
                set(vars(worker.executor)),
            )
            with pytest.raises(SetupError):
                await client.register_plugin(refused)
            now = dict(os.environ), threading.getprofile(), set(vars(worker.executor))
            assert now == before
            assert claimed_shares(devices[1], claims_directory()) == []
            assert driver.is_unused()
            stayed = await client.submit(current_uuid, pure=False), current_uuid()

            await client.register_plugin(RMMPool(0.5, upstream=UPSTREAM))
            assert "nanny_plugin()" in str(worker.get_logs())
            moved = await client.submit(current_uuid, pure=False), current_uuid()
        neighbour.release()
        return stayed, moved

    first, second = simulator.uuids[:2]
    assert run(simulator, main) == ((first, first), (second, second))


def test_a_scheduler_that_cannot_take_tags_refuses_them_cleanly(one_gpu):
    async def main():
        quiet = {"dashboard": False, **LOOPBACK}
        async with (
            Scheduler(blocked_handlers=["run_function"], **quiet) as scheduler,
            Worker(scheduler.address, **quiet) as worker,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            registered = set(scheduler.worker_plugins)
            with pytest.raises(SetupError, match="Allow its `run_function`"):
                await client.register_plugin(GPUSetup(First("a"), ResourceTags()))
            assert set(scheduler.worker_plugins) == registered
            assert (worker.state.total_resources, os.getenv("X")) == ({}, None)

            await client.register_plugin(CPUAffinity())
            async with Worker(scheduler.address, **quiet) as later:
                assert later.status == Status.running

    run(one_gpu, main)


def test_a_registration_that_fails_at_its_last_step_is_taken_back(simulator):
    async def main():
        quiet = {"dashboard": False, **LOOPBACK}
        async with (
            Scheduler(**quiet) as scheduler,
            Worker(scheduler.address, **quiet) as worker,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            scheduler.remove_resources = lambda address: 1 / 0
            with pytest.raises(ZeroDivisionError):
                await client.register_plugin(ResourceTags(), name="tags")
            del scheduler.remove_resources
            assert "tags" not in scheduler.worker_plugins
            assert worker.state.total_resources == {}

    run(simulator, main)


@dataclass(frozen=True)
class Once(Piece):
    label: str
    needs_gpu = False

    def apply(self, worker, slot):
        if hasattr(worker, "used"):
            raise OSError("not again")
        worker.used = True


def test_a_worker_that_cannot_get_its_old_piece_back_closes(simulator):
    async def main():
        async with in_process() as (client, worker):
            await client.register_plugin(Once("a"))
            with pytest.raises(SetupError, match="not again"):
                await client.register_plugin(Once("b"))
            await asyncio.wait_for(worker.finished(), 60)

    run(simulator, main)


def test_another_kind_of_plugin_takes_over_a_name(simulator):
    async def main():
        async with in_process() as (client, _):
            await client.register_plugin(First("a"), name="shared")
            await client.register_plugin(WorkerPlugin(), name="shared")
            await client.register_plugin(CPUAffinity())  # Changes are made in order.
            return os.getenv("X")

    assert run(simulator, main) is None


def test_a_heartbeat_that_is_under_way_survives_a_registration(simulator):
    async def main():
        held = asyncio.Queue()

        async def slow(worker):
            if worker.status == Status.running:
                held.put_nowait(release := asyncio.Event())
                await release.wait()

        async with in_process(metrics={"slow": slow}) as (client, worker):
            worker.metrics.pop("rmm", None)
            release = await held.get()
            for change in [
                lambda: client.register_plugin(ResourceTags()),
                lambda: client.register_plugin(RMMPool(upstream=UPSTREAM), name="pool"),
                lambda: client.unregister_worker_plugin("pool"),
            ]:
                await change()
                release.set()
                # A heartbeat that fails closes the worker, and no other follows.
                release = await asyncio.wait_for(held.get(), 30)
            release.set()

    run(simulator, main)


def test_the_event_loop_runs_while_a_slot_is_chosen(simulate_gpus):
    async def main():
        async with in_process() as (client, _):
            registration = asyncio.ensure_future(client.register_plugin(CPUAffinity()))
            while "gpusetup-nvml" not in {t.name for t in threading.enumerate()}:
                await asyncio.sleep(0.01)
            assert await client.submit(abs, -1) == 1
            os._exit(7 if not registration.done() else 1)

    with pytest.raises(ChildProcessError, match="status 7"):
        run(simulate_gpus(hanging=["nvmlDeviceGetCpuAffinity"]), main)


@dataclass(frozen=True)
class RefusedByOne(Piece):
    needs_gpu = False

    def plan(self, slot):
        return Plan(resources={"MINE": 1})

    def apply(self, worker, slot):
        if worker.name == "refusing":
            raise OSError("not here")


def test_a_withdrawal_reaches_a_worker_that_is_still_adding_the_plugin(one_gpu):
    async def main():
        quiet = {"dashboard": False, **LOOPBACK}
        async with (
            Scheduler(**quiet) as scheduler,
            Worker(scheduler.address, name="refusing", **quiet),
            Worker(scheduler.address, **quiet) as slow,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            withdrawn = asyncio.Event()
            remove, ask = slow.handlers["plugin-remove"], slow.get_startup_information

            async def note_removal(name):
                withdrawn.set()
                return await remove(name=name)

            async def after_the_withdrawal():
                await withdrawn.wait()
                return await ask()

            slow.handlers["plugin-remove"] = note_removal
            slow.get_startup_information = after_the_withdrawal
            with pytest.raises(SetupError, match="not here"):
                await client.register_plugin(RefusedByOne())
            await client.register_plugin(First("a"))  # Changes are made in order.
            return scheduler.workers[slow.address].resources

    assert run(one_gpu, main) == {}


class Wrapper(WorkerPlugin):
    name = "wrapper"

    def __init__(self):
        self.piece = ResourceTags({"MINE": 1})

    async def setup(self, worker):
        await self.piece.setup(worker)

    async def teardown(self, worker):
        await self.piece.teardown(worker)


def test_a_piece_inside_another_plugin_survives_its_replacement(simulator):
    async def main():
        async with in_process() as (client, worker):
            await client.register_plugin(Wrapper())
            await client.register_plugin(Wrapper())
            await client.register_plugin(First("a"))  # Changes are made in order.
            return worker.state.total_resources.get("MINE")

    assert run(simulator, main) == 1


def test_a_variable_that_is_not_text_is_refused_by_name(simulator):
    async def main():
        async with in_process() as (client, _):
            with pytest.raises(SetupError, match=r"First.*sets the variable 'X' to 4"):
                await client.register_plugin(First(4))

    run(simulator, main)
