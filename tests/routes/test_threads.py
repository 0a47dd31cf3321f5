"""Under ``deep-learning``, PyTorch gets its cores and a ``DataLoader`` works."""

import os
import sys

import pytest

from dask_gpusetup import ConfigError, CPUAffinity, GPUSetup, Slot, local_cluster
from dask_gpusetup.runtime import thread_count
from dask_gpusetup.runtime.thread_count import VARIABLES
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import LOOPBACK, PRELOAD
from tests.launch.observe import LOCAL

PROFILE = ("--gpu-profile", "deep-learning")
#: Of a job with two cores and one GPU.
TWO = {"MKL_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
ONE = dict.fromkeys(VARIABLES, "1")


@pytest.fixture(autouse=True)
def _job_of_two_cores(monkeypatch):
    if thread_count.cpu_count() < 2:
        pytest.skip("needs two cores")
    # An earlier test's nanny may have left these in this process.
    for name in (*VARIABLES, "__DASK_PARENT_PID", "DASK_PARENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NSLOTS", "2")


def variables():
    return {name: os.environ.get(name) for name in VARIABLES}


def start(cluster, route, before=lambda: None, env=None):
    setup = GPUSetup.from_profile("deep-learning")
    if route == "command":
        host = ("--host", LOOPBACK["host"], "--no-dashboard")
        words = (sys.executable, "-m", "dask", "gpusetup", "worker", cluster.address)
        cluster.run(
            *words, *host, "--dashboard-address", "127.0.0.1:0", *PROFILE, env=env
        )
    else:
        flags = () if "plugin" in route else (*PRELOAD, *PROFILE)
        cluster.worker(*flags, nanny=route != "no nanny", env=env)
    cluster.wait_for(1)
    if route == "plugin":
        cluster.client.submit(before).result()
        cluster.client.register_plugin(setup)
    elif route == "nanny plugin":
        cluster.client.register_plugin(setup.nanny_plugin())
    cluster.wait_for(1)


def torch_threads():
    import torch

    return torch.get_num_threads()


def load_data():
    import torch

    class Squares(torch.utils.data.Dataset):  # Plain pickle cannot send this.
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return index**2, os.getpid()

    loader = torch.utils.data.DataLoader(Squares(), batch_size=2, num_workers=2)
    squares, pids = (
        torch.cat(column).cuda().tolist() for column in zip(*loader, strict=True)
    )
    return squares, len(set(pids) - {os.getpid()}), torch.get_num_threads()


def expected():
    # MKL takes no more threads than there are physical cores.
    import psutil

    return [0, 1, 4, 9, 16, 25], 2, min(psutil.cpu_count(logical=False), 2)


@pytest.mark.torch
@pytest.mark.parametrize("route", ["preload", "command", "plugin", "nanny plugin"])
def test_pytorch_has_children_and_cores(simulate_gpus, cluster, route):
    simulate_gpus(1)
    start(cluster, route, before=torch_threads)
    assert cluster.client.submit(load_data).result() == expected()


@pytest.mark.parametrize(
    ("route", "given", "found"),
    [
        ("preload", {}, TWO),
        ("no nanny", {}, TWO),
        ("preload", {"OMP_NUM_THREADS": "1"}, ONE),
        # A nanny's MKL_NUM_THREADS=1 would override it in PyTorch.
        ("preload", {"OMP_NUM_THREADS": "3"}, dict.fromkeys(VARIABLES, "3")),
    ],
)
def test_the_users_value_wins(simulate_gpus, cluster, route, given, found):
    simulate_gpus(1)
    start(cluster, route, env=given)
    assert cluster.client.submit(variables).result() == found


def test_a_local_cluster_tells_the_users_one_thread_from_dasks(simulate_gpus):
    def found(**options):
        options |= {"gpu_profile": "deep-learning", "start_method": "forkserver"}
        with (
            local_cluster(**LOCAL, **options) as cluster,
            cluster.get_client() as client,
        ):
            return client.submit(variables).result()

    def main():
        answers = [found(), found(env={"OMP_NUM_THREADS": 1})]
        os.environ["OMP_NUM_THREADS"] = "1"
        return [*answers, found()]

    assert simulate_gpus(1).run(main) == [TWO, ONE, ONE]


def test_cores_are_divided_as_the_jobs_gpus_are(simulate_gpus):
    def parts():
        from dask_gpusetup import list_devices

        del os.environ["NSLOTS"]
        thread_count.cpu_count = lambda: 48  # more than a test's machine need have
        a, b, _, d = list_devices()
        cases = [
            (Slot(a), {}),
            (Slot(a, workers_per_gpu=2), {}),
            (Slot(a, other_devices=(b,)), {}),
            (Slot(a), {"CUDA_VISIBLE_DEVICES": "0,3"}),
            (Slot(a, cpus=a.cpus), {}),
            (Slot(d, cpus=d.cpus), {}),
        ]
        return [thread_count._cores_of(*case) for case in cases]

    gpus = [SimulatedGPU(cpus=range(24))] * 3 + [SimulatedGPU(cpus=range(24, 48))]
    assert simulate_gpus(gpus).run(parts) == [12, 6, 24, 24, 8, 12]


def test_a_number_is_refused():
    with pytest.raises(ConfigError, match="set_threads=8"):
        CPUAffinity(set_threads=8)
