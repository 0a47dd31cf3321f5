"""What a report tells of faults that are past, and of GPUs that have no worker."""

import re
import subprocess
import sys

import pytest

from dask_gpusetup import report
from dask_gpusetup.diagnostics.dashboard_cards import as_html
from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.test_metrics import device_array
from tests.diagnostics.test_states import HOG, PATIENT, hold, only, problems, profile
from tests.harness import PRELOAD, MiB, wait_until
from tests.health import work

TIME = r"\d\d:\d\d:\d\d UTC on \d\d \w+"


def cards(cluster):
    return as_html(report(cluster.client, PATIENT), {}).split('<div class="gpu')[2:]


@pytest.mark.parametrize("nanny", [True, False])
def test_a_poisoned_context_is_told_after_its_worker_has_gone(
    simulate_gpus, cluster, nanny
):
    sim = simulate_gpus(2)
    cluster.worker(*PRELOAD, "--devices", "0", "--name", "other")
    cluster.worker(*PRELOAD, "--devices", "1", "--name", "w", nanny=nanny)
    before = set(cluster.wait_for(2))
    task = cluster.client.submit(work.poison, workers=["w"])
    wait_until(lambda: not before <= set(cluster.scheduler.workers))
    task.cancel()
    cluster.wait_for(1 + nanny)

    told = only(cluster, "replaced worker" if nanny else "lost worker").message
    outcome = "was replaced" if nanny else "left for good"
    assert re.match(f"worker w on .* {outcome}: at {TIME}", told)
    assert f"GPU 1 ({sim.uuids[1]}) has died of CUDA_ERROR_ILLEGAL_ADDRESS" in told
    assert [bool(re.search(f"died.* at {TIME}", c)) for c in cards(cluster)] == [0, 1]


@pytest.mark.parametrize(
    "flags", [profile("device-assignment"), ()], ids=["ours", "stock"]
)
def test_a_fault_of_a_gpu_without_a_worker(simulate_gpus, cluster, flags):
    sim = simulate_gpus(2)
    cluster.worker(*flags, env={"CUDA_VISIBLE_DEVICES": "0"})
    cluster.worker()
    cluster.wait_for(2)
    assert "idle GPU" in problems(cluster)

    sim.damage_memory(1)
    found = problems(cluster)
    assert "idle GPU" not in found
    told = found["faulty GPU"].message
    assert re.search(rf"GPU 1 .* ECC errors .* \(first seen at {TIME}\)", told)
    assert problems(cluster)["faulty GPU"].message == told
    assert re.match(f' faulty".*Faulty, first seen at {TIME}', cards(cluster)[1])

    sim.reset_gpu(1)
    assert "faulty GPU" not in problems(cluster)
    assert "(idle)" in cards(cluster)[1]


def test_an_idle_gpu_that_falls_off_the_bus_stays_in_the_report(simulate_gpus, cluster):
    sim = simulate_gpus(2)
    cluster.worker(*PRELOAD, "--devices", "0")
    cluster.wait_for_plugins(1)
    assert problems(cluster) == {}
    sim.lose_gpu(1)
    assert f"{sim.uuids[1]}) is lost" in only(cluster, "faulty GPU").message
    assert "Faulty" in cards(cluster)[1]


def test_a_repaired_gpu_stays_well_when_its_new_worker_retires(simulate_gpus, cluster):
    sim = simulate_gpus(1)
    first = cluster.worker(*PRELOAD)
    cluster.wait_for(1)
    sim.damage_memory(0)
    first.failure()
    assert re.search(f"at {TIME}", only(cluster, "faulty GPU").message)

    sim.reset_gpu(0)
    cluster.worker(*PRELOAD)
    cluster.wait_for_plugins(1)
    wait_until(lambda: not cluster.scheduler.tasks)
    cluster.client.retire_workers(list(cluster.scheduler.workers))
    cluster.wait_for(0)
    assert problems(cluster) == {}

    cluster.worker(*PRELOAD, "--gpu-profile", "cpu")
    cluster.wait_for(1)
    assert "(idle)" in cards(cluster)[0]


def start_child(dask_worker):
    """Like a forked child, it has the worker's lock on its directory open."""
    code = f"lock = open({dask_worker.local_directory + '.dirlock'!r}){HOG}"
    child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
    dask_worker.child = child
    child.stdout.readline()
    return child.pid


def test_a_workers_child_is_not_anothers_process(simulate_gpus, cluster):
    simulate_gpus(1)
    cluster.worker(*profile("device-assignment"), "--name", "w")
    cluster.wait_for(1)
    cluster.client.submit(hold, 10 * MiB).result()
    [pid] = cluster.client.run(start_child).values()
    found = report(cluster.client, PATIENT)
    assert (found.problems, found.workers[0]["held"]) == ([], 710 * MiB)
    parents = {p["pid"]: p["child-of"] for p in found.gpus[0]["processes"]}
    assert parents == {found.workers[0]["pid"]: None, pid: "w"}


def test_ucx_is_named_once_data_has_passed_by_an_nvlink(
    simulate_gpus, cluster, monkeypatch
):
    monkeypatch.setattr("dask_gpusetup.diagnostics.problems._MUCH_BYTES", 3 * MiB)
    simulate_gpus([SimulatedGPU(island=0), SimulatedGPU(island=0), SimulatedGPU()])
    for index, name in enumerate(["sender", "near", "far"]):
        cluster.worker(*PRELOAD, "--devices", str(index), "--name", name)
    cluster.wait_for(3)

    def send(to):
        array = cluster.client.submit(device_array, to, workers=["sender"])
        cluster.client.submit(len, array, workers=[to]).result()

    send("far")
    assert problems(cluster) == {}
    send("near")
    found = only(cluster, "unused NVLink")
    assert found.message.startswith("sender sent 4.00 MiB of device data")
    assert "UCX" in found.fix
