import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from dask_gpusetup.testing import SimulatedGPU, Simulator


def test_the_environment_reaches_only_children():
    before = dict(os.environ)
    with Simulator(1) as sim, Simulator(1) as other:
        assert dict(os.environ) == before
        assert sim.uuids != other.uuids
        claims = Path(sim.env["DASK_GPUSETUP__CLAIMS_DIRECTORY"])
        assert claims.is_dir()
        assert sum(name.startswith("DASK_") for name in sim.env) == 1
        seen = sim.run(lambda: dict(os.environ), env={"ADDED": "1", "PATH": None})
        assert seen.items() >= {**sim.env, "ADDED": "1"}.items()
        assert "PATH" not in seen
    assert not claims.parent.exists()
    with pytest.raises(RuntimeError, match="has ended"):
        sim.run(print)


def test_run_raises_with_the_remote_traceback(simulator):
    def look_up():
        return {}["missing"]

    with pytest.raises(KeyError, match="missing") as caught:
        simulator.run(look_up)
    assert "in look_up" in str(caught.value.__cause__)


def test_run_reports_an_exception_that_cannot_travel(simulator):
    def fail():
        raise ValueError("held", threading.Lock())

    with pytest.raises(RuntimeError, match=r"ValueError: .*held"):
        simulator.run(fail)


def test_run_reports_a_crash(simulator):
    with pytest.raises(ChildProcessError, match="SIGKILL"):
        simulator.run(signal.raise_signal, signal.SIGKILL)


def test_run_gives_up(simulator):
    with pytest.raises(TimeoutError, match="pause did not finish"):
        simulator.run(signal.pause, timeout=0.1)


@pytest.fixture
def on_a_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")


def test_the_fixture_hides_the_real_host(on_a_cluster, simulator):
    assert os.environ.items() >= simulator.env.items()
    assert not {"SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES"} & set(os.environ)


def test_pytest_is_not_needed():
    code = "import sys; sys.modules['pytest'] = None; import dask_gpusetup.testing"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "memory='lots' is not a size"),
        ({"memory": ""}, "memory='' is not a size"),
        ({"memory": 0.5}, "memory=0.5 is not a size"),
        ({"name": "x" * 64}, "1 to 63 bytes"),
        ({"uuid": "aa1"}, "not the start of a GPU's UUID"),
        ({"uuid": "GPU-123456789"}, "not the start of a GPU's UUID"),
        ({"speed": "fast"}, "must be a number"),
        ({"cpus": [-1]}, "numbers from 0"),
        ({"mig": "1GiB"}, "must list the memory"),
        ({"mig": [1] * 8}, "up to 7"),
        ({"mig": ["1GiB", 1]}, "adds up to more"),
        ({"compute_mode": "exclusive"}, "Choose from .*exclusive-process"),
    ],
)
def test_bad_gpus(options, message):
    with pytest.raises(ValueError, match=message):
        SimulatedGPU(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 65}, "a count from 0 to 64"),
        ({"gpus": ["1GiB"]}, "SimulatedGPU"),
        (
            {"gpus": [SimulatedGPU(uuid=f"GPU-{'0' * 8}{'-0000' * 4}{'0' * 8}")] * 2},
            "Two",
        ),
        ({"hanging": ["nvmlInit_v2"]}, "Did you mean 'nvmlInit'"),
        ({"pinned_limit": -1}, "pinned_limit=-1"),
    ],
)
def test_bad_machines(options, message):
    with pytest.raises(ValueError, match=message):
        Simulator(**options)


def test_bad_index(simulator):
    with pytest.raises(IndexError, match="no GPU 4"):
        simulator.lose_gpu(4)
