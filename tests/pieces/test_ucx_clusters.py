"""Real ucx:// clusters, on the UCXX wheel, in a namespace with only loopback."""

import json
import os
import sys
from contextlib import ExitStack

import dask
import pytest
from distributed import Client

from dask_gpusetup import SetupError, UCXConfig, local_cluster
from dask_gpusetup.pieces.ucx_config.ucx_library import DEFAULT_VARIABLES
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, Command, wait_until
from tests.launch.observe import LOCAL, facts, gpus, piece
from tests.simulator.calls import require
from tests.simulator.netns import run_loopback_only

DASK = (sys.executable, "-m", "dask")
QUIET = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
EARLY = ("--worker-class", "dask_gpusetup.make_worker")


@pytest.fixture(autouse=True)
def _ucxx():
    require("distributed_ucxx")


def allowed():
    import ucxx

    return ucxx.get_config()["TLS"]


def statuses(client):
    entries = client.run(piece, section="ucx-config")
    names = {found["address"]: name for name, found in facts(client).items()}
    return {names[address]: entry["status"] for address, entry in entries.items()}


def transfer(client, source, target):
    sent = client.submit(bytes, 2**20, workers=[source], pure=False)
    return client.submit(len, sent, workers=[target]).result()


class Commands(ExitStack):
    """A ``dask scheduler`` on ucx://, and commands that join it."""

    def __init__(self, directory, *flags):
        super().__init__()
        self.directory, self.count = directory, 0
        file = directory / "scheduler.json"
        self.joining = ("--scheduler-file", file, *QUIET)
        self.run("scheduler", "--protocol", "ucx", "--port", "0", *flags)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def run(self, *words, env=None):
        self.count += 1
        log = self.directory / f"{self.count}.log"
        command = Command([*DASK, *words, *self.joining], log, env)
        self.callback(command.kill)
        return command


def test_flags_imply_ucx_and_the_report_says_what_is_absent(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(nvlink=True), SimulatedGPU()])

    def check():
        with (
            local_cluster(
                enable_nvlink=True, enable_infiniband=True, **LOCAL
            ) as cluster,
            Client(cluster) as client,
        ):
            assert cluster.scheduler_address.startswith("ucx://")
            assert transfer(client, 0, 1) == 2**20
            lists = {allowed(), *client.run(allowed).values()}
            assert not dask.config.get("distributed-ucxx.nvlink", None)
            with pytest.raises(SetupError, match="UCX has already started"):
                client.register_plugin(UCXConfig(tcp=True))
            with (
                pytest.warns(UserWarning, match="too late"),
                UCXConfig(True).configure(),
            ):
                pass
            return lists, gpus(client), statuses(client)

    lists, found, status = run_loopback_only(sim, check)
    assert lists == {"rc,tcp,cuda_copy,cuda_ipc"}
    assert found == dict(enumerate(sim.uuids))
    assert status[0]["library"] == "ucxx"
    assert status[0]["transports"] == ["cuda_copy", "cuda_ipc", "tcp"]
    absent = [[text.split()[0] for text in status[n]["warnings"]] for n in (0, 1)]
    assert absent == [["InfiniBand"], ["NVLink", "InfiniBand"]]


def test_one_object_for_scheduler_workers_and_client(simulate_gpus, tmp_path):
    sim = simulate_gpus(2)
    profile = ("--gpu-profile", "{ucx-config: {shared-memory: yes}}")

    def check():
        with (
            Commands(tmp_path, *PRELOAD, *profile) as commands,
            UCXConfig(shared_memory=True).configure(),
            Client(commands.address) as client,
        ):
            worker = ("worker", *EARLY, *PRELOAD, *profile)
            commands.run(*worker, "--name", "nanny")
            commands.run(*worker, "--name", "bare", "--no-nanny")
            client.wait_for_workers(2)
            assert transfer(client, "nanny", "bare") == 2**20
            lists = {allowed(), client.run_on_scheduler(allowed)}
            return (
                lists | {*client.run(allowed).values()},
                gpus(client),
                statuses(client),
            )

    lists, found, status = run_loopback_only(sim, check)
    assert lists == {"tcp,sm,cuda_copy"}
    assert sorted(found.values()) == sorted(sim.uuids)
    assert {"posix", "sysv"} & set(status["bare"]["transports"])


def test_the_preload_alone_needs_one_gpu_and_the_launcher_does_not(
    simulate_gpus, tmp_path
):
    sim = simulate_gpus(3)

    def check():
        with Commands(tmp_path) as commands, Client(commands.address) as client:
            refusal = commands.run("worker", "--no-nanny", *PRELOAD).failure()
            alone = ("--name", "alone", "--no-nanny", *PRELOAD, "--enable-tcp-over-ucx")
            commands.run("worker", *alone, env={"CUDA_VISIBLE_DEVICES": "2"})
            commands.run("gpusetup", "worker", "--name", "w", "--devices", "0,1")
            client.wait_for_workers(3)
            assert transfer(client, "w-1", "alone") == 2**20
            return refusal, gpus(client), statuses(client)

    refusal, found, status = run_loopback_only(sim, check)
    assert "among 3 GPUs. Add --worker-class dask_gpusetup.make_worker" in refusal
    assert found == dict(zip(["w-0", "w-1", "alone"], sim.uuids, strict=True))
    assert status["alone"]["transports"] == ["cuda_copy", "tcp"]
    assert {"cuda_ipc", "tcp"} <= set(status["w-0"]["transports"])


def test_transports_on_a_tcp_worker(simulator, cluster):
    refused = cluster.worker(*PRELOAD, "--enable-nvlink")
    cluster.worker(*PRELOAD, "--gpu-profile", "{ucx-config: true}")
    assert "the protocol is tcp://" in refused.failure()
    cluster.wait_for(1)
    (status,) = statuses(cluster.client).values()
    assert status["warnings"] == ["UCX is not in use: this worker talks tcp://"]


def test_the_environment_argument_beats_the_defaults_of_ucxx(
    simulate_gpus, monkeypatch
):
    def in_use():
        import ucxx

        config = ucxx.get_config()
        return config["RNDV_THRESH"], config["MAX_RNDV_RAILS"]

    def check():
        import ucxx  # noqa: F401 (It writes its defaults, which workers inherit.)

        written = {k: v for k, v in os.environ.items() if k.startswith("UCX_")}
        os.environ["UCX_MAX_RNDV_RAILS"] = "3"  # the user's own
        ucx = UCXConfig(environment={"UCX_RNDV_THRESH": "1024", "max-rndv-rails": 2})
        with local_cluster(ucx, **LOCAL) as cluster, Client(cluster) as client:
            return written, {in_use(), *client.run(in_use).values()}, statuses(client)

    for name in DEFAULT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    written, found, status = run_loopback_only(simulate_gpus(1), check)
    assert written.items() <= DEFAULT_VARIABLES.items()
    assert found == {("intra:1K,inter:1K", "3")}
    assert status[0]["warnings"] == ["the variable UCX_MAX_RNDV_RAILS=3 overrides '2'"]
