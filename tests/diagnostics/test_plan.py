import os
from pathlib import Path

import pytest

from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.commands import AWKWARD, AWKWARD_SHOWN, as_json, gpusetup
from tests.harness import MiB


def test_each_setting_names_its_source(simulate_gpus, tmp_path):
    cpu = min(os.sched_getaffinity(0))
    sim = simulate_gpus([SimulatedGPU(cpus=[cpu]), SimulatedGPU("2GiB")])
    file = tmp_path / "site.yaml"
    file.write_text(
        "gpusetup:\n  profile: pool\n  cuda-context: false\n"
        "  rmm-pool: {maximum: 0.9, statistics: false}\n"
    )
    env = {"DASK_CONFIG": str(file), "DASK_GPUSETUP__RMM_POOL__STATISTICS": "true"}
    found = as_json(gpusetup("plan", "--json", "--workers-per-gpu", 2, env=env))

    sources = {s["setting"]: (s["value"], s["source"]) for s in found["settings"]}
    assert sources["profile"] == ("pool", str(file))
    assert sources["rmm-pool.size"] == (0.8, "profile pool")
    assert sources["rmm-pool.maximum"] == (0.9, str(file))
    assert sources["rmm-pool.statistics"][1] == "DASK_GPUSETUP__RMM_POOL__STATISTICS"
    assert sources["device-assignment.workers-per-gpu"][1] == "--workers-per-gpu"
    assert sources["cuda-context"] == (False, str(file))
    assert sources["cpu-affinity"] == (True, "profile default")

    workers = found["workers"]
    assert [worker["gpu"]["uuid"] for worker in workers] == sim.uuids * 2
    assert [w["tags"]["GPU-MEMORY"] for w in workers] == [512 * MiB, 1024 * MiB] * 2
    size = workers[1]["pieces"]["rmm-pool"]["figures"]["size"]
    assert size == pytest.approx(0.8 * 1024 * MiB, abs=256)
    assert workers[0]["cpus"] == [cpu]


def _plan_and_look():
    from click.testing import CliRunner

    from dask_gpusetup.cli import gpusetup
    from dask_gpusetup.hardware.cuda import driver

    arguments = ["plan", "--rmm-pool-size", "0.5", "--gpu-profile", AWKWARD + ".yaml"]
    Path(arguments[-1]).write_text("device-assignment: {hide-peers: true}")
    result = CliRunner().invoke(gpusetup, arguments, color=True)
    return result.output, driver.started_on()


def test_it_starts_no_cuda_and_takes_no_claim(simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, started = simulator.run(_plan_and_look, env={"CUDA_VISIBLE_DEVICES": "2,7,1"})
    assert started is None
    assert not os.listdir(simulator.env["DASK_GPUSETUP__CLAIMS_DIRECTORY"])
    assert "CUDA drops '7,1'" in text
    assert [uuid in text for uuid in simulator.uuids] == [False, False, True, False]
    assert "size=536870912 (512.00 MiB)" in text
    assert "GPU-H100=1" in text
    assert f"{AWKWARD_SHOWN}.yaml" in text
    assert "\x1b" not in text


def test_a_host_without_a_gpu_and_a_pool_that_cannot_fit(simulator):
    done = gpusetup("plan", "--rmm-pool-size", "2GiB", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stderr[:26]) == (0, "Warning: no GPU is visible")
    assert "no: the worker has no GPU" in done.stdout
    done = gpusetup("plan", "--rmm-pool-size", "2GiB")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "asked for 2.00 GiB" in line


def _warnings_with(*flags):
    from dask_gpusetup.diagnostics.plan import dry_run

    return [dry_run(given)["warnings"] for given in flags]


def test_its_warnings_go_by_the_gpus_that_the_workers_would_get(simulator):
    flags = [{}, {"devices": "0,1"}, {"devices": "0", "exclude_devices": "0"}]
    env = {"SLURM_JOB_ID": "1"}
    [unnamed], named, [excluded] = simulator.run(_warnings_with, *flags, env=env)
    assert "this Slurm job was given no GPU" in unnamed
    assert named == []
    assert "leaves none" in excluded


def test_for_a_cluster_manager():
    done = gpusetup(
        "plan", "--for", "slurm", "--gpus", 2, "--cores", 2, "--memory", "8GB"
    )
    assert done.returncode == 0, done.stderr
    assert "#SBATCH" in done.stdout
    assert "Drop --json" in gpusetup("plan", "--for", "slurm", "--json").stderr
