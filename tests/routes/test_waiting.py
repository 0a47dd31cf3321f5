"""``when_full="wait"``, by every route."""

import asyncio
import atexit
import os
import signal
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from distributed import Client, NannyPlugin, Scheduler, Worker

from dask_gpusetup import (
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    ResourceTags,
    RMMPool,
    SetupError,
    local_cluster,
    make_worker,
    visible_devices,
)
from dask_gpusetup.hardware.claims import claimed_shares, claims_directory
from dask_gpusetup.hardware.lock_file import LockFile
from dask_gpusetup.model.slot_request import SlotsFull
from dask_gpusetup.runtime import slot_queue
from dask_gpusetup.runtime.slot_lease import SlotLease
from dask_gpusetup.runtime.slot_queue import QueuePlace, must_hold_back
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK, PRELOAD, wait_until
from tests.on_worker import driver_uuid

WAIT = (*PRELOAD, "--when-full", "wait")
WAITING = GPUSetup(DeviceAssignment(when_full="wait"), CUDAContext(), ResourceTags())
MESSAGE = "waits for a slot: "
GPU = {"GPU": 1}


def occupy(uuid):
    """Claim a whole GPU as another launch would, until the result is closed."""
    file = LockFile(claims_directory(), f"{uuid}.lock")
    assert file.try_lock(range(720720 * 1024))
    return file


def wait_for_message(*commands):
    for command in commands:
        wait_until(
            lambda c=command: MESSAGE in c.output or c.process.poll() is not None
        )
        assert MESSAGE in command.output


def test_workers_join_by_each_route_once_a_slot_is_free(
    simulate_gpus, cluster, tmp_path
):
    sim = simulate_gpus([SimulatedGPU()] * 2)
    held = list(map(occupy, sim.uuids))
    # A preload that ran during the wait would put both workers on the first GPU.
    (tmp_path / "later.py").write_text(
        "import ctypes, os\n"
        "def dask_setup(worker):\n"
        "    ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
        "    os.environ['RUNS'] = os.getenv('RUNS', '') + 'x'"
    )
    later = "--preload", "later.py"
    commands = [
        cluster.worker(*WAIT[:2], *later, *WAIT[2:]),
        cluster.worker("--preload-nanny", "dask_gpusetup", *later, *WAIT, nanny=True),
    ]
    wait_for_message(*commands)
    task = cluster.client.submit(driver_uuid, resources=GPU)

    class Mark(NannyPlugin):
        def setup(self, nanny):
            nanny.mark = "set"

    # Dask makes this call wait for every nanny that is still starting.
    cluster.client.register_plugin(Mark())
    assert not cluster.scheduler.workers
    assert [sim.used_memory(i) for i in range(2)] == [0, 0]

    held[1].close()
    assert task.result() == sim.uuids[1]
    assert len(cluster.scheduler.workers) == 1
    held[0].close()
    cluster.wait_for(2)
    assert sorted(cluster.client.run(driver_uuid).values()) == sorted(sim.uuids)
    assert set(cluster.client.run(os.getenv, "RUNS").values()) == {"x"}
    assert [command.output.count(MESSAGE) for command in commands] == [1, 1]
    with_nanny = [a for a, w in cluster.scheduler.workers.items() if w.nanny]
    marks = cluster.client.run(
        lambda dask_worker: dask_worker.mark, workers=with_nanny, nanny=True
    )
    assert list(marks.values()) == ["set"]


@pytest.mark.slow
def test_a_wait_ends_with_a_signal_or_with_the_scheduler(simulate_gpus, cluster):
    sim = simulate_gpus(1)
    launcher = sys.executable, "-m", "dask", "gpusetup", "worker", cluster.address
    with closing(occupy(sim.uuids[0])):
        commands = [
            cluster.worker(*WAIT, nanny=True),
            cluster.worker("--worker-class", "dask_gpusetup.make_worker", *WAIT),
            cluster.run(*launcher, "--host", "127.0.0.1", "--no-dashboard", *WAIT[2:]),
        ]
        wait_for_message(*commands)
        for command, signum in zip(
            commands, [signal.SIGTERM, signal.SIGINT], strict=False
        ):
            command.process.send_signal(signum)
            assert command.process.wait(90) == 0, command.output
        assert commands[2].process.poll() is None
        local = cluster.client.cluster
        cluster.client.close()
        local.close()
        assert commands[2].process.wait(90) == 0, commands[2].output
    assert not any("Traceback" in command.output for command in commands)


HANGS_UP_ONCE = """
def dask_setup(nanny):
    stock = nanny.handlers["run"]

    def hang_up(comm, **request):
        nanny.handlers["run"] = stock
        comm.abort()
        open("hung up", "w").close()

    nanny.handlers["run"] = hang_up
"""


@pytest.mark.slow
def test_a_wait_outlasts_a_broken_connection_to_the_nanny(
    simulate_gpus, cluster, tmp_path
):
    sim = simulate_gpus(1)
    (tmp_path / "hangs_up.py").write_text(HANGS_UP_ONCE)
    with closing(occupy(sim.uuids[0])):
        cluster.worker(*WAIT, "--preload-nanny", "hangs_up.py", nanny=True)
        wait_until((tmp_path / "hung up").exists)
    cluster.wait_for(1)
    assert cluster.client.submit(driver_uuid, resources=GPU).result() == sim.uuids[0]


@pytest.mark.slow
def test_a_setup_that_fails_after_the_wait_fails_the_command(simulate_gpus, cluster):
    with closing(occupy(simulate_gpus(1).uuids[0])):
        command = cluster.worker(*WAIT, "--pre-import", "not_here", nanny=True)
        wait_for_message(command)
    assert command.failure().startswith("SetupError: PreImport(")
    assert not cluster.scheduler.workers


@pytest.mark.slow
def test_death_timeout_is_named_when_a_later_preload_hangs(
    simulate_gpus, cluster, tmp_path
):
    (tmp_path / "hangs.py").write_text(
        "import asyncio\nasync def dask_setup(w): await asyncio.Event().wait()"
    )
    (tmp_path / "hasty.py").write_text("def dask_setup(w): w.death_timeout = 3")
    with closing(occupy(simulate_gpus(1).uuids[0])):
        preloads = "--preload", "hasty.py", *PRELOAD, "--preload", "hangs.py"
        wait_for_message(command := cluster.worker(*preloads, *WAIT[2:]))
    assert "has taken longer than its death_timeout" in command.failure()


def test_workers_that_have_joined_take_no_task_while_they_wait(simulate_gpus, cluster):
    sim, client = simulate_gpus(1), cluster.client
    held = occupy(sim.uuids[0])
    cluster.worker()
    (first,) = cluster.wait_for(1)
    kept = client.scatter("kept")
    with pytest.raises(SetupError, match=r"asked for 2\.00 GiB"):
        client.register_plugin(WAITING | RMMPool("2GiB"))

    client.register_plugin(WAITING, name="gpus")
    wait_until(lambda: not cluster.scheduler.running)
    client.unregister_worker_plugin("gpus")
    assert client.submit(len, kept).result() == 4

    client.register_plugin(WAITING, name="gpus")
    wait_until(lambda: not cluster.scheduler.running)
    # The scheduler gives this task to the next worker before that has its plugins.
    task = client.submit(driver_uuid)
    wait_for_message(cluster.worker())
    wait_until(lambda: len(cluster.scheduler.workers) == 2)
    state = cluster.scheduler.tasks[task.key]
    wait_until(lambda: not cluster.scheduler.running and not state.processing_on)
    assert (task.status, state.suspicious, sim.used_memory(0)) == ("pending", 0, 0)
    assert client.who_has()[kept.key] == (first,)

    held.close()
    assert task.result() == sim.uuids[0]
    assert [w.resources.get("GPU") for w in cluster.scheduler.running] == [1]


def test_starts_and_closes_that_return_and_waits_that_are_refused(simulate_gpus):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.02)

    async def main(uuid):
        options = {"nthreads": 1, "dashboard": False, **LOOPBACK}
        os.environ.update(WAITING.worker_options()["env"])
        async with (
            Scheduler(dashboard=False, **LOOPBACK) as s,
            Client(s.address, asynchronous=True) as client,
        ):
            with closing(occupy(uuid)):
                async with (
                    make_worker(s.address, **options),
                    Worker(s.address, plugins=[WAITING], **options),
                ):
                    assert not s.workers
                async with Scheduler(dashboard=False, **LOOPBACK) as gone:
                    address = gone.address
                with pytest.raises(TimeoutError, match="start timed out"):
                    await make_worker(address, death_timeout=0.1, **options)
            # Neither has kept a claim, or its place in the queue.
            queue = LockFile(claims_directory(), f"{uuid[4:]}.queue")
            await until(lambda: not queue.locked_by_others())

            other = SlotLease()
            other.acquire(DeviceAssignment(workers_per_gpu=2))
            half = WAITING | DeviceAssignment(workers_per_gpu=2)
            async with Worker(s.address, plugins=[half], **options):
                with pytest.raises(SetupError, match=r"since it has a slot.*restarts"):
                    await client.register_plugin(WAITING)
                assert await client.submit(abs, -1, resources=GPU) == 1
            with pytest.raises(SetupError, match="since it has a CUDA context"):
                make_worker(s.address, **options)

    sim = simulate_gpus(1)
    sim.run(lambda uuid: asyncio.run(main(uuid)), sim.uuids[0])


@pytest.mark.slow
def test_the_nanny_plugin_can_be_withdrawn_from_a_waiting_worker(
    simulate_gpus, cluster
):
    sim, client = simulate_gpus(1), cluster.client
    cluster.worker(nanny=True)
    cluster.wait_for(1)
    with closing(occupy(sim.uuids[0])):
        client.register_plugin(WAITING.nanny_plugin(), name="gpus")
        assert not cluster.scheduler.workers
        client.unregister_worker_plugin("gpus", nanny=True)
        (address,) = cluster.wait_for(1)
        assert cluster.scheduler.workers[address].resources == {}
        client.register_plugin(WAITING.nanny_plugin())
    assert client.submit(driver_uuid, resources=GPU).result() == sim.uuids[0]


@pytest.mark.slow
def test_a_restart_gives_the_slot_back_to_the_worker_that_had_it(
    simulate_gpus, cluster
):
    simulate_gpus(1)
    cluster.worker("--name", "first", *WAIT, nanny=True)
    cluster.wait_for(1)
    wait_for_message(cluster.worker("--name", "second", *WAIT))
    cluster.client.restart(timeout=90)
    assert [w.name for w in cluster.scheduler.workers.values()] == ["first"]
    cluster.client.retire_workers(list(cluster.scheduler.workers))
    wait_until(lambda: "second" in cluster.scheduler.aliases)


@pytest.mark.slow
def test_a_claim_lasts_as_long_as_the_context(simulate_gpus, cluster, tmp_path):
    def at_exit(path):
        (device,) = visible_devices()
        path.write_text(str(claimed_shares(device, claims_directory())))

    simulate_gpus(1)
    command = cluster.worker(*PRELOAD)
    workers = cluster.wait_for(1)
    cluster.client.run(lambda: bool(atexit.register(at_exit, tmp_path / "seen")))
    cluster.client.retire_workers(workers)
    assert command.process.wait(90) == 0
    assert (tmp_path / "seen").read_text() == "[1.0]"


@pytest.mark.slow
def test_a_local_cluster_returns_scales_and_closes_while_workers_wait(simulate_gpus):
    def main(uuids):
        held = list(map(occupy, uuids))
        with (
            local_cluster(when_full="wait", **LOOPBACK) as cluster,
            cluster.get_client() as client,
        ):
            assert (len(cluster.workers), len(cluster.scheduler.workers)) == (2, 0)
            held[1].close()
            found = client.submit(driver_uuid).result()
            cluster.scale(1)
            wait_until(lambda: len(cluster.workers) == 1)
            assert len(cluster.scheduler.workers) == 1
            return found

    sim = simulate_gpus(2)
    assert sim.run(main, sim.uuids) == sim.uuids[1]


def test_a_free_half_is_left_to_a_whole_worker_that_came_first(simulate_gpus):
    def main():
        half = DeviceAssignment(workers_per_gpu=2, when_full="wait")
        whole = DeviceAssignment(when_full="wait")
        holder, large, small = SlotLease(), SlotLease(), SlotLease()
        holder.acquire(half)
        early, late = QueuePlace(), QueuePlace()
        early._arrival = 1  # as the host started
        with pytest.raises(SlotsFull, match="every slot is claimed"):
            early.acquire(large, whole)
        with pytest.raises(SlotsFull):
            late.acquire(small, half)
        holder.release()
        assert early.acquire(large, whole).workers_per_gpu == 1
        large.release()
        assert late.acquire(small, half).workers_per_gpu == 2

    simulate_gpus(1).run(main)


def test_a_worker_holds_back_anew_when_the_claims_change(simulate_gpus):
    def main():
        half = DeviceAssignment(workers_per_gpu=2, when_full="wait")
        holders, early, late = [SlotLease(), SlotLease()], QueuePlace(), QueuePlace()
        for holder in holders:
            holder.acquire(half)
        hours = iter(range(10**13, 10**18, 10**13))
        slot_queue.time = SimpleNamespace(monotonic_ns=hours.__next__)
        for place, request in (early, DeviceAssignment(when_full="wait")), (late, half):
            with pytest.raises(SlotsFull):
                place.acquire(SlotLease(), request)
        holders[0].release()
        with pytest.raises(SlotsFull):
            late.acquire(SlotLease(), half)
        # The other half stays claimed, so the whole GPU is not coming.
        assert late.acquire(SlotLease(), half).device

    simulate_gpus(1).run(main)


@pytest.mark.slow
def test_a_waiter_whose_gpu_is_lost_does_not_become_a_cpu_worker(
    simulate_gpus, cluster
):
    sim = simulate_gpus(2)
    sim.lose_gpu(1)
    with closing(occupy(sim.uuids[0])):
        wait_for_message(command := cluster.worker(*WAIT))
        sim.lose_gpu(0)
        assert "the GPUs that this worker waited for are gone" in command.failure()
    assert command.output.count("GPU 1 is left out") == 1


def test_a_worker_that_holds_back_on_one_gpu_takes_another(simulate_gpus):
    def main():
        half = DeviceAssignment(workers_per_gpu=2, when_full="wait")
        holder, early = SlotLease(), QueuePlace()
        assert holder.acquire(half).device.index == 0
        early._arrival = 1
        with pytest.raises(SlotsFull):
            early.acquire(SlotLease(), DeviceAssignment([0], when_full="wait"))
        return QueuePlace().acquire(SlotLease(), half).device.index

    assert simulate_gpus(2).run(main) == 1


@pytest.mark.parametrize(
    ("others", "seconds"), [([], 0), ([9010], 0), ([8990, 8960], 40), ([1], 60)]
)
def test_a_worker_holds_back_as_long_as_the_first_had_waited(others, seconds):
    others, arrival, held = [t * 10**9 for t in others], 9000 * 10**9, seconds * 10**9
    assert not must_hold_back(others, arrival, held)
    assert not held or must_hold_back(others, arrival, held - 1)
