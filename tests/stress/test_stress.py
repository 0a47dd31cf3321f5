"""The quick form of benchmarks/stress.py, and the hardships that need no repeating."""

import os
import shutil
import signal
import time

import pytest

from dask_gpusetup import DeviceAssignment, SetupError
from dask_gpusetup.cli.demo_cluster import round_trip
from dask_gpusetup.runtime.slot_lease import SlotLease
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, missing, wait_until
from tests.on_worker import driver_uuid
from tests.simulator.calls import in_fork
from tests.stress.churn import assert_nothing_is_left, churn
from tests.stress.race import race, race_shapes


def test_64_claimants_race_for_8_gpus(simulate_gpus):
    simulate_gpus(8).run(race, 1, 2)


def test_workers_of_every_shape_race_with_kills_on_two_islands(simulate_gpus):
    gpus = [SimulatedGPU(island=index % 2) for index in range(8)]
    simulate_gpus(gpus).run(race_shapes, 1, 8, [0, 1] * 4)


def test_kills_restarts_joins_poison_and_xids_under_a_spilling_job(
    simulate_gpus, tmp_path
):
    churn(simulate_gpus(2), tmp_path, seed=1, events=5)


def test_a_forked_child_does_not_keep_its_workers_gpu(simulate_gpus, cluster):
    def fork_an_orphan():
        if os.fork() == 0:
            time.sleep(600)
        return os.getpid()

    sim = simulate_gpus(1)
    first = cluster.worker(*PRELOAD)
    cluster.wait_for(1)
    os.kill(cluster.client.submit(fork_an_orphan).result(), signal.SIGKILL)
    first.process.wait()
    os.killpg(first.process.pid, 0)  # The orphan lives.

    # It holds the dead worker's connection open, so the scheduler counts two.
    cluster.worker("--name", "second", *PRELOAD, "--when-full", "error")
    aliases = cluster.scheduler.aliases
    address = wait_until(lambda: aliases.get("second"), "the second worker")
    assert cluster.client.run(driver_uuid, workers=[address]) == {address: sim.uuids[0]}


def claim_as(uid):
    # In a fork, since the other user may not be able to read this Python.
    def claim():
        os.setuid(uid)
        return SlotLease().acquire(DeviceAssignment(when_full="error")).device.index

    return in_fork(claim)


@pytest.fixture
def as_root():
    if os.geteuid():
        missing("only root can act as a second user")


def test_two_users_see_each_others_claims(simulate_gpus, as_root):
    def both():
        os.umask(0o077)
        mine = SlotLease()
        mine.acquire(DeviceAssignment())
        return mine.slot.device.index, claim_as(65534)

    assert simulate_gpus(2, all_users=True).run(both) == (0, 1)


def test_a_read_only_claims_directory_is_refused(simulate_gpus, as_root):
    def refused():
        from dask_gpusetup.hardware import claims  # noqa: F401 (while it can be read)

        os.chmod(os.environ["DASK_GPUSETUP__CLAIMS_DIRECTORY"], 0o555)
        claim_as(65534)

    with pytest.raises(SetupError, match=r"Permission denied.*claims-directory"):
        simulate_gpus(all_users=True).run(refused)


def test_a_wiped_claims_directory_gives_no_gpu_twice(simulate_gpus, cluster):
    def wipe_and_claim():
        shutil.rmtree(os.environ["DASK_GPUSETUP__CLAIMS_DIRECTORY"])
        return SlotLease().acquire(DeviceAssignment()).device.index

    sim = simulate_gpus(2)
    cluster.worker(*PRELOAD)
    cluster.wait_for(1)
    assert sim.run(wipe_and_claim) == 1


@pytest.mark.parametrize("nanny", [False, True], ids=["alone", "nanny"])
@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
def test_a_worker_whose_gpu_is_lost_leaves_and_fails_no_task(
    simulate_gpus, cluster, busy, nanny
):
    sim, client = simulate_gpus(2), cluster.client
    # Two of the four cases are left to the watch of CUDAContext.
    env = {"DASK_GPUSETUP__HEALTH_CHECK": str(busy == nanny)}
    healthy, doomed = (
        cluster.worker(*PRELOAD, "--devices", i, nanny=nanny, env=env) for i in "01"
    )
    cluster.wait_for(2)
    by_gpu = {uuid: address for address, uuid in client.run(driver_uuid).items()}
    tasks = client.map(round_trip, range(200 * busy), resources={"GPU": 1})
    if busy:
        state = cluster.scheduler.workers[by_gpu[sim.uuids[1]]]
        wait_until(lambda: state.processing, "a task on the doomed worker")
    sim.lose_gpu(1)
    assert all(client.gather(tasks))
    assert f"{sim.uuids[1]}) is lost" in doomed.failure()
    assert healthy.process.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize("where", ["the command", "the worker"])
def test_a_hanging_nvml_call_ends_the_worker(simulate_gpus, cluster, where):
    sim = simulate_gpus(hanging=["nvmlDeviceGetCpuAffinity"])
    # A preload on the command line looks at the host before any worker starts.
    flags = PRELOAD if where == "the command" else ()
    env = {"DASK_DISTRIBUTED__WORKER__PRELOAD": "['dask_gpusetup']"}
    command = cluster.worker(*flags, nanny=True, env=env)
    assert "NVML did not answer" in command.failure()
    assert_nothing_is_left(sim, [command])


@pytest.mark.parametrize("nanny", [False, True], ids=["alone", "nanny"])
def test_sigterm_during_set_up_leaves_nothing(simulator, cluster, tmp_path, nanny):
    (tmp_path / "slow_import.py").write_text(
        "import os, time\n"
        "open('importing', 'w').close()\n"
        "while os.path.exists('importing'): time.sleep(0.01)\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    command = cluster.worker(
        *PRELOAD, "--pre-import", "slow_import", nanny=nanny, env=env
    )
    marker = tmp_path / "importing"
    wait_until(marker.exists, "the set-up to begin")
    command.process.terminate()
    marker.unlink()
    assert_nothing_is_left(simulator, [command])
    wait_until(lambda: not cluster.scheduler.workers, "the scheduler to forget it")
