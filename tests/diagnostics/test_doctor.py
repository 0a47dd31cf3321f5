import json
import os
import re
import sys
from importlib.util import find_spec

import pytest

from dask_gpusetup.diagnostics.doctor.versions import (
    check_libraries,
    installed_libraries,
)
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.commands import as_json, gpusetup
from tests.hardware.test_claims import claim
from tests.harness import wait_until
from tests.on_worker import UPSTREAM
from tests.simulator.netns import loopback_only

POOL = json.dumps({"rmm-pool": {"size": 0.5, "upstream": UPSTREAM}})


def doctor(*arguments, status, **options):
    """The messages by level and topic. UCX opens ports, so it gets a namespace."""
    done = gpusetup("doctor", "--json", *arguments, wrap=loopback_only, **options)
    messages = {}
    for finding in as_json(done, status)["findings"]:
        assert bool(finding["fix"]) == (finding["level"] in ("warning", "fault"))
        key = finding["level"], finding["topic"]
        messages[key] = messages.get(key, "") + finding["message"]
    return messages


def hiding(directory, *modules):
    """The environment of a Python in which these cannot be imported."""
    (directory / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    )
    return {"PYTHONPATH": f"{directory}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_a_healthy_host(simulate_gpus):
    sim = simulate_gpus(2)
    found = doctor("--gpu-profile", POOL, "--nthreads", 1, "--timeout", 150, status=0)
    assert {level for level, _ in found} <= {"ok", "note"}, found
    assert found["ok", "context"] == "bytes went to GPU 0-1 and back"
    assert sim.uuids[0] in found["ok", "pool"]
    if find_spec("distributed_ucxx"):
        assert "carried a message" in found["ok", "UCX"]
    assert found["ok", "GPU health"].endswith("counts against GPU 0-1")
    assert "for CUDA up to 1" in found["ok", "driver"]
    assert sim.copies().to_device >= 3
    assert not os.listdir(sim.env["DASK_GPUSETUP__CLAIMS_DIRECTORY"])


def test_an_unhealthy_host(simulate_gpus, tmp_path):
    sim = simulate_gpus(
        [
            SimulatedGPU(compute_mode="exclusive-process", cpus=[0]),
            SimulatedGPU(compute_mode="prohibited"),
            SimulatedGPU(mig=["256MiB"]),
        ]
    )
    held = claim([Device(0, sim.uuids[0], "", 0)], 2, tmp_path / "held")
    env = hiding(tmp_path, "rmm", "distributed_ucxx", "ucp") | {
        "CUDA_VISIBLE_DEVICES": "0,1,9",
        "DASK_GPUSETUP__CLAIMS_DIRECTORY": str(tmp_path / "held"),
    }
    flags = ("--workers-per-gpu", 2, "--nthreads", 32, "--rmm-pool-size", 0.5)
    found = doctor(*flags, "--timeout", 150, status=1, env=env)
    held.release()
    assert "CUDA drops '9'" in found["fault", "visible GPUs"]
    assert found["fault", "compute mode"] == (
        "GPU 1 admits no process" + "GPU 0 admits one process, but would get 2 workers"
    )
    assert found["note", "MIG"].startswith("GPU 2 has 1 MIG instances")
    assert found["note", "claims"] == "GPU 0 is 50% claimed, by 1 worker(s)"
    assert "1 of 4 new workers would share a GPU" in found["warning", "claims"]
    assert "32 task(s)" in found["warning", "threads"]
    assert found["fault", "context"].startswith("on GPU 1, cuDevicePrimaryCtxRetain")
    assert "ModuleNotFoundError" in found["fault", "pool"]


def test_missing_optional_libraries_and_far_cpus_are_no_fault(simulate_gpus, tmp_path):
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    simulate_gpus([SimulatedGPU(cpus=allowed[1:])])
    done = gpusetup(
        *("doctor", "--timeout", 150),
        env=hiding(tmp_path, "rmm", "distributed_ucxx", "ucp"),
        wrap=lambda command: loopback_only(
            ["taskset", "-c", str(allowed[0]), *command]
        ),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"warning  CPUs: this process may use CPUs {allowed[0]}, and" in done.stdout
    assert "\n         Fix: Ask for CPUs among" in done.stdout
    assert done.stdout.endswith("Faults: 0. Warnings: 1.\n")


def test_a_broken_driver_and_bad_settings_are_both_found(simulate_gpus):
    simulate_gpus(broken=True)
    found = doctor("--rmm-pool-size", "lots", status=1)
    assert "'lots' is not a size" in found["fault", "settings"]
    assert "driver is broken" in found["fault", "driver"]


RECORDER = """
import signal
from dask_gpusetup import list_devices
from dask_gpusetup.hardware import faults
from dask_gpusetup.hardware.cuda import health, nvml
from tests.simulator.calls import use_gpu
device = list_devices()[2]
nvml.ask(lambda: faults.record_xid(device, health.Xid(74, True)))
use_gpu(3), print("ready", flush=True), signal.pause()
"""


def test_faulty_cards_and_one_that_is_taken(simulate_gpus, cluster):
    sim = simulate_gpus(
        [*[SimulatedGPU()] * 3, SimulatedGPU(compute_mode="exclusive-process")]
    )
    sim.damage_memory(0)
    sim.damage_memory(1, remap_fails=True)
    other = cluster.run(sys.executable, "-c", RECORDER)
    wait_until(lambda: "ready" in other.output)
    found = doctor("--no-trials", status=1)
    causes = ("uncorrectable ECC errors", "failed to remap", "hardware error Xid 74")
    messages = re.split(r"GPU \d \(", found["fault", "GPU health"])[1:]
    for uuid, cause, message in zip(sim.uuids[:3], causes, messages, strict=True):
        assert message.startswith(uuid)
        assert cause in message
    assert found["ok", "GPU health"].endswith("counts against GPU 3")
    assert found["fault", "compute mode"].endswith(f"already (PID {other.process.pid})")


def test_a_required_gpu_and_an_unusable_claims_directory(simulator):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    found = doctor("--no-trials", "--require-gpu", status=1, env=env)
    assert "a GPU is required" in found["fault", "set-up"]
    env = {"DASK_GPUSETUP__CLAIMS_DIRECTORY": f"{__file__}/claims"}
    assert (
        "not a directory" in doctor("--no-trials", status=1, env=env)["fault", "claims"]
    )


@pytest.mark.parametrize(
    ("code", "timeout", "error"),
    [
        ("import time; time.sleep(600)", 0.5, "it took more than 0.5 s"),
        ("import os; os.abort()", 150, "its process ended with Aborted"),
    ],
)
def test_a_trial_that_hangs_or_crashes(simulate_gpus, tmp_path, code, timeout, error):
    simulate_gpus(1)
    env = hiding(tmp_path, "distributed_ucxx", "ucp")
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write(f"\nif sys.orig_argv[-1] == 'context': {code}")
    found = doctor("--timeout", timeout, status=1, env=env, cwd=tmp_path)
    assert found["fault", "context"] == f"on GPU 0, {error}"


@pytest.mark.parametrize(
    ("installed", "driver", "level", "message"),
    [
        (
            "rmm_cu12-25.10 cupy_cuda12x-13.0",
            "13.0",
            "ok",
            "12: cupy-cuda12x, rmm-cu12",
        ),
        ("rmm_cu13-26.2 torch-2.9+cu130", "12.8", "fault", "old for rmm-cu13, torch"),
        # What `pip install .` brings works on a CUDA 12 driver, until Numba needs it.
        ("cuda_bindings-13.0.1", "12.8", None, None),
        ("cuda_bindings-13.0.1 cupy_cuda12x-13.0", "12.8", "ok", "12: cupy-cuda12x"),
        (
            "cuda_bindings-13.0 numba_cuda-0.30",
            "12.8",
            "fault",
            "old for cuda-bindings",
        ),
        ("rmm_cu13-26.2 torch-2.9", "13.0", "warning", "CUDA 12: torch; CUDA 13: rmm"),
        ("rmm_cu12-26.2 rmm_cu13-26.2", "13.0", "fault", "installed over each other"),
    ],
)
def test_cuda_majors(tmp_path, monkeypatch, installed, driver, level, message):
    for wheel in installed.split():
        name, version = wheel.split("-")
        (tmp_path / f"{wheel}.dist-info").mkdir()
        (tmp_path / f"{wheel}.dist-info/METADATA").write_text(
            f"Name: {name}\nVersion: {version}\n"
            "Requires-Dist: nvidia-cuda-runtime-cu12==12.8.90\n"
        )
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        libraries = installed_libraries()
    findings = list(check_libraries(libraries, driver))
    verdicts = [finding for finding in findings if finding.topic == "CUDA versions"]
    assert [verdict.level for verdict in verdicts] == [level] * bool(level)
    assert all(message in verdict.message for verdict in verdicts)
    [absent] = [finding for finding in findings if "not installed" in finding.message]
    assert absent.level == "note"
