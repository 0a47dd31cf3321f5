"""Every view of a worker shows all of its GPUs."""

import json
import re
from contextlib import closing

import pytest

from dask_gpusetup import DeviceAssignment, GPUSetup, report
from dask_gpusetup.diagnostics.dashboard_cards import as_html
from dask_gpusetup.diagnostics.doctor.host_checks import check_claims
from tests.diagnostics.commands import as_json, gpusetup
from tests.diagnostics.test_metrics import scrape
from tests.diagnostics.test_states import profile
from tests.hardware.test_sets import TWO_ISLANDS, Leases
from tests.harness import PRELOAD, MiB, wait_until
from tests.health.test_several_gpus import PAIR, hold_on
from tests.on_worker import UPSTREAM

GiB = 2**30


def stored_on(ordinal):
    from numba import cuda

    with cuda.gpus[ordinal]:
        return cuda.device_array(4 * MiB, dtype="u1")


def test_the_report_metrics_page_and_dasks_monitor(simulator, cluster):
    pool = {"rmm-pool": {"size": "64MiB", "upstream": UPSTREAM, "libraries": []}}
    flags = ("--devices", "2,3", "--device-memory-limit", "9MiB", "--name", "w")
    cluster.worker(*PRELOAD, *PAIR, *flags, "--gpu-profile", json.dumps(pool))
    [address], client = cluster.wait_for(1), cluster.client
    arrays = [client.submit(stored_on, at, pure=False) for at in (0, 1, 1)]
    assert [array.exception() for array in arrays] == [None] * 3

    found = report(client, 120)
    [worker] = found.workers
    assert found.problems == []
    assert [gpu["workers"] for gpu in found.gpus] == [[], [], ["w"], ["w"]]
    keys = ("uuid", "context", "held", "pool-reserved", "data", "limit", "claims")
    assert [[gpu[key] for key in keys] for gpu in worker["gpus"]] == [
        [simulator.uuids[2], "alive", 68 * MiB, 64 * MiB, 4 * MiB, 9 * MiB, [1]],
        [simulator.uuids[3], "alive", 72 * MiB, 64 * MiB, 8 * MiB, 9 * MiB, [1]],
    ]
    assert (worker["gpu"]["index"], worker["held"]) == (2, 140 * MiB)
    assert (worker["memory"]["device"], worker["pool"]["reserved"]) == (
        12 * MiB,
        128 * MiB,
    )
    assert re.search(r"running +2,3 ", repr(found))
    assert re.search(
        r"\nw +1 +3 +72.00 MiB +64.00 MiB +8.00 MiB +9.00 MiB", repr(found)
    )
    assert "by-device" not in repr(found)

    cards = as_html(found, {}).split('<div class="gpu')[-2:]
    assert "its device 1, of 2 GPUs" in cards[1]
    assert [re.findall("on device<td>([^<]+)", c) for c in cards] == [
        ["4.00 MiB"],
        ["8.00 MiB"],
    ]

    metrics = scrape(cluster, address)
    assert len(metrics["dask_gpusetup_worker_info"]) == 1
    assert metrics["dask_gpusetup_slot_bytes"] == [({}, 2 * GiB)]
    data = metrics["dask_gpusetup_gpu_data_bytes"]
    assert {labels["gpu"]: n for labels, n in data} == {"2": 4 * MiB, "3": 8 * MiB}

    state = cluster.scheduler.workers[address]
    wait_until(lambda: state.metrics.get("gpu_memory_used") == 140 * MiB)
    wait_until(lambda: state.metrics.get("gpu", {}).get("memory-used") == 140 * MiB)
    assert (
        state.metrics["gpu-memory-total"]
        == state.extra["gpu"]["memory-total"]
        == 2 * GiB
    )


def test_a_context_on_only_the_second_gpu_is_no_problem(simulator, cluster):
    cluster.worker(*profile("device-assignment"), *PAIR)
    cluster.wait_for(1)
    cluster.client.submit(hold_on, 1, 600).result()
    found = report(cluster.client, 120)
    assert found.problems == []
    assert [gpu["held"] for gpu in found.workers[0]["gpus"]][1] == 600 * MiB


def test_doctor_counts_the_sets_that_workers_would_get(simulate_gpus):
    def shortage(count, nworkers, **arguments):
        assignment = DeviceAssignment(gpus_per_worker=count, **arguments)
        devices = [d for slot in GPUSetup(assignment).slots() for d in slot.devices]
        _, *found = check_claims(devices, assignment, nworkers)
        return [(finding.level, finding.message) for finding in found]

    def check():
        none = [("fault", "0 slots are free, so 1 of 1 new workers would fail")]
        with closing(Leases()) as others:
            others.take(devices=0)
            assert shortage(3, 2) == []  # One has a GPU that is otherwise left over.
            others.take(devices=1)
            assert shortage(4, 1) == none
            assert others.take(2, devices="2,4") == [2, 4]
            assert shortage(1, 1, devices="2,4") == none
            [(level, message)] = shortage(1, 1, devices="0,2")
            assert (level, message[-11:]) == ("warning", "share a GPU")

    simulate_gpus(TWO_ISLANDS).run(check)


@pytest.mark.slow
def test_plan_and_doctor(simulator):
    found = as_json(gpusetup("plan", "--json", "--gpus-per-worker", 3))
    [worker] = found["workers"]
    assert [gpu["index"] for gpu in worker["gpus"]] == [0, 1, 2]
    assert worker["gpu"] == worker["gpus"][0]
    assert found["warnings"] == [f"GPU 3 ({simulator.uuids[3]}) is in no set of 3"]
    row = rf"\n1 +2,3 .*{simulator.uuids[3][:12]}"
    assert re.search(row, gpusetup("plan", *PAIR).stdout)

    flags = (
        "--devices",
        "2,3",
        "--nworkers",
        2,
        "--nthreads",
        8,
        "--when-full",
        "wait",
    )
    findings = as_json(gpusetup("doctor", "--json", *PAIR, *flags))["findings"]
    said = {(f["level"], f["topic"]): f["message"] for f in findings}
    assert said["ok", "context"] == "bytes went to GPU 2-3 and back"
    assert said["warning", "claims"].endswith(
        "1 of 2 new workers would wait for a slot"
    )
    assert ("ok", "threads") in said
