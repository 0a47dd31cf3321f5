"""A worker whose set-up fails takes no task, and its command says why."""

import os
import sys

import pytest

from dask_gpusetup import PreImport, RMMPool, SetupError
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB
from tests.on_worker import UPSTREAM, allocate, driver_uuid

EARLY_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
FAILURES = {
    "CUDA started too early": (
        ["--preload", "early.py", *PRELOAD, "--devices", "1"],
        {},
        ["CUDA has already started on GPU 0", "Choose the GPU earlier"],
    ),
    "RMM missing": (
        [*PRELOAD, "--rmm-pool-size", "0.5"],
        {"PYTHONPATH": "without-rmm"},
        ["RMMPool(size=0.5)", "RMM cannot be imported", "Install"],
    ),
    "pool too large": (
        [*PRELOAD, "--rmm-pool-size", "2GiB"],
        {},
        ["asked for 2.00 GiB", "1.00 GiB", "Lower the size"],
    ),
    "GPU required": (
        [*PRELOAD, "--require-gpu"],
        {"CUDA_VISIBLE_DEVICES": ""},
        ["CUDA_VISIBLE_DEVICES is ''", "drop --require-gpu"],
    ),
    "misspelt key": (
        PRELOAD,
        {"DASK_GPUSETUP__RMM_POOL__SIZ": "0.5"},
        ["ConfigError", "rmm-pool.siz", "Did you mean 'size'"],
    ),
    "GPU outside the inherited list": (
        [*PRELOAD, "--devices", "2"],
        {"CUDA_VISIBLE_DEVICES": "0,1"},
        ["GPU 2", "is not among this process's GPUs", "Name only"],
    ),
}


def assert_no_worker_ran(cluster, task):
    assert not cluster.scheduler.workers
    assert task.status == "pending"
    assert cluster.scheduler.tasks[task.key].suspicious == 0


@pytest.mark.parametrize(
    "nanny",
    [pytest.param(False, marks=pytest.mark.slow), True],
    ids=["alone", "nanny"],
)
@pytest.mark.parametrize("case", FAILURES)
def test_the_last_line_has_cause_and_fix(simulator, cluster, tmp_path, case, nanny):
    (tmp_path / "early.py").write_text(EARLY_CUDA)
    (tmp_path / "without-rmm").mkdir()
    (tmp_path / "without-rmm/sitecustomize.py").write_text(
        "import sys; sys.modules['rmm'] = None"
    )
    flags, env, expected = FAILURES[case]
    task = cluster.client.submit(os.getpid)
    last_line = cluster.worker(*flags, env=env, nanny=nanny).failure()
    assert [words for words in expected if words not in last_line] == [], last_line
    assert_no_worker_ran(cluster, task)


def test_so_has_that_of_a_batch_jobs_command(simulator, cluster):
    command = cluster.run(
        *(sys.executable, "-m", "distributed.cli.dask_worker", cluster.address),
        *("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"),
        *(*PRELOAD, "--pre-import", "not_installed_here"),
    )
    assert "not_installed_here" in command.failure()


def test_a_bad_visible_list_is_quoted_as_it_was_written(simulator, cluster):
    env = {"CUDA_VISIBLE_DEVICES": "all"}
    command = cluster.worker(*PRELOAD, "--require-gpu", env=env)
    assert "CUDA_VISIBLE_DEVICES is 'all'" in command.failure()


def test_a_broken_driver_is_a_failure(simulate_gpus, cluster):
    simulate_gpus(broken=True)
    assert "driver is broken" in cluster.worker(*PRELOAD).failure()


def test_one_failing_worker_ends_the_whole_command(simulate_gpus, cluster):
    simulate_gpus([SimulatedGPU(), SimulatedGPU(compute_mode="prohibited")])
    command = cluster.worker("--nworkers", "2", *PRELOAD, nanny=True)
    assert "compute mode" in command.failure()
    cluster.wait_for(0)


@pytest.mark.parametrize("nanny", [False, True], ids=["alone", "nanny"])
def test_a_late_joiner_that_cannot_take_a_plugin_leaves(simulator, cluster, nanny):
    cluster.client.register_plugin(PreImport("not_installed_here"))
    task = cluster.client.submit(os.getpid)
    assert "not_installed_here" in cluster.worker(*PRELOAD, nanny=nanny).failure()
    assert_no_worker_ran(cluster, task)


def test_a_refused_plugin_costs_nothing(simulate_gpus, cluster):
    sim, client = simulate_gpus(2), cluster.client
    cluster.worker("--nworkers", "2", *PRELOAD, nanny=True)
    cluster.wait_for(2)
    client.register_plugin(RMMPool(0.25, upstream=UPSTREAM), name="pool")
    data = client.scatter([b"a", b"b"])

    with pytest.raises(SetupError, match=r"asked for 2\.00 GiB"):
        client.register_plugin(RMMPool("2GiB", upstream=UPSTREAM))
    client.run(allocate, MiB)
    with pytest.raises(SetupError, match="still in use"):
        client.register_plugin(RMMPool(0.5, upstream=UPSTREAM), name="pool")
    assert client.gather(data) == [b"a", b"b"]
    assert [sim.used_memory(i) for i in range(2)] == [256 * MiB] * 2

    client.restart(timeout=120)
    cluster.wait_for_plugins(2)
    assert sorted(client.run(driver_uuid).values()) == sorted(sim.uuids)
    assert [sim.used_memory(i) for i in range(2)] == [256 * MiB] * 2


@pytest.mark.parametrize(
    ("flags", "nanny"),
    [
        (["--preload-nanny", "dask_gpusetup"], True),
        ([*PRELOAD, "--require-gpu"], False),
        ([], False),
    ],
    ids=["preload-nanny", "preload", "config"],
)
def test_a_preload_that_cannot_be_imported(simulator, cluster, tmp_path, flags, nanny):
    # An AttributeError, which Dask's `getattr` would swallow without a word.
    (tmp_path / "drift").mkdir()
    (tmp_path / "drift/sitecustomize.py").write_text(
        "import pynvml; del pynvml.NVMLError_IrqIssue"
    )
    env = {"PYTHONPATH": "drift"}
    if not flags:
        env["DASK_DISTRIBUTED__WORKER__PRELOAD"] = "['dask_gpusetup']"
    task = cluster.client.submit(os.getpid)
    last_line = cluster.worker(*flags, nanny=nanny, env=env).failure()
    assert "dask_gpusetup cannot be imported (AttributeError" in last_line
    assert_no_worker_ran(cluster, task)
