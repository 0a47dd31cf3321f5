"""Hosts on which Dask's own GPU monitor crashes every server that is not ours."""

import sys

import pytest
from distributed import Client

from dask_gpusetup import report
from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.commands import as_json, gpusetup
from tests.harness import PRELOAD, MiB

CONTAINER = [SimulatedGPU(mig=["256MiB", "256MiB"], instances_only=True)]


def monitor_findings(env):
    done = gpusetup("doctor", "--json", "--no-trials", "--nthreads", 1, env=env)
    findings = as_json(done, done.returncode)["findings"]
    return [finding for finding in findings if finding["topic"] == "GPU monitor"]


@pytest.mark.parametrize(
    "visible",
    [
        None,
        *(
            pytest.param(v, marks=pytest.mark.slow)
            for v in ("-1", "NoDevFiles", "GPU-")
        ),
    ],
)
def test_the_doctor_foresees_the_crash_and_its_fix_works(
    simulate_gpus, cluster, visible
):
    sim = simulate_gpus(1 if visible else CONTAINER)
    visible = sim.uuids[0][:12] if visible == "GPU-" else visible
    env = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    [finding] = monitor_findings(env)
    assert finding["level"] == "fault"
    assert "stock `dask scheduler` or `dask worker` will crash" in finding["message"]
    stock = cluster.worker(env=env)
    stock.failure()
    assert "nvml" in stock.output

    name, value = finding["fix"].split()[-1].split("=")
    assert monitor_findings(env | {name: value}) == []
    cluster.worker(env=env | {name: value})
    cluster.wait_for(1)


def test_status_in_a_container_that_sees_only_mig_instances(
    simulate_gpus, cluster, tmp_path
):
    simulate_gpus(CONTAINER)
    file = tmp_path / "scheduler.json"
    cluster.run(
        *(sys.executable, "-m", "dask", "scheduler", *PRELOAD, "--no-dashboard"),
        *("--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"),
        *("--scheduler-file", file),
    )
    cluster.worker(*PRELOAD, "--scheduler-file", file, address=False)
    with Client(scheduler_file=file, timeout=120) as client:
        client.wait_for_workers(1, timeout=120)
        reported = report(client, 120).to_dict()
        printed = gpusetup(
            "status", "--scheduler-file", file, "--json", "--timeout", 120
        )
    for found in (reported, as_json(printed)):
        assert found["problems"] == []
        assert [gpu["total"] for gpu in found["gpus"]] == [256 * MiB] * 2
        assert [len(gpu["workers"]) for gpu in found["gpus"]] == [1, 0]
        assert found["workers"][0]["gpu"]["uuid"].startswith("MIG-")
