import asyncio
import json
import os
import signal
import socket
import sys
import threading
from html.parser import HTMLParser

import pytest
from distributed import Client, LocalCluster

from dask_gpusetup import ConfigError, GPUSetup, report
from tests.diagnostics.commands import AWKWARD, AWKWARD_SHOWN, as_json, gpusetup
from tests.harness import LOOPBACK, PRELOAD, MiB, in_process, missing, wait_until
from tests.on_worker import UPSTREAM, driver_uuid
from tests.simulator.calls import use_gpu

PATIENT = 120


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def topics(found):
    return [problem.topic for problem in found.problems]


def test_it_shows_what_each_worker_got_and_marks_one_that_stops(simulator, cluster):
    pool = {"rmm-pool": {"size": 0.25, "upstream": UPSTREAM, "libraries": []}}
    common = (*PRELOAD, "--gpu-profile", json.dumps(pool), "--workers-per-gpu", "2")
    common += ("--devices", "2", "--device-memory-limit", "100MiB")
    env = {"GPUSETUP_GROUP": "big"}
    cluster.worker(*common, "--name", AWKWARD, env=env)
    second = cluster.worker(*common, "--name", "second", env=env)
    cluster.worker(*PRELOAD, "--gpu-profile", "cpu", "--name", "third")
    cluster.wait_for(3)

    found = report(cluster.client, PATIENT)
    first, other, cpu = found.workers
    really = cluster.client.run(driver_uuid)
    assert first["name"] == AWKWARD
    assert first["gpu"]["uuid"] == really[first["address"]] == simulator.uuids[2]
    assert (first["gpu"]["index"], first["gpu"]["model"][:11]) == (2, "NVIDIA H100")
    assert (first["shared-with"], other["shared-with"]) == (["second"], [AWKWARD])
    assert (first["host"], first["group"]) == (socket.gethostname(), "big")
    assert first["cpus"] == sorted(os.sched_getaffinity(0))
    assert first["pieces"]["rmm-pool"]["asked"].startswith("RMMPool(size=0.25")
    assert (first["pool"]["reserved"], first["pool"]["allocated"]) == (128 * MiB, 0)
    assert first["memory"] == {"device": 0, "host": 0, "disk": 0}
    assert first["spill"]["unspill"] == {"count": 0, "bytes": 0, "seconds": 0}
    assert (first["transports"], first["tags"]["GPU-MEMORY"]) == (["tcp"], 512 * MiB)
    assert (cpu["gpu"], cpu["group"], cpu["spill"]) == (None, None, None)
    assert [gpu["workers"] for gpu in found.gpus] == [[], [], [AWKWARD, "second"], []]
    assert found.problems == []

    page = Page(found._repr_html_())
    assert "img" not in page.tags
    for text in (page.text, repr(found)):
        for part in (AWKWARD_SHOWN, simulator.uuids[2], "limit=100.00 MiB", "GPU-H100"):
            assert part in text
        assert "\x1b" not in text

    states = cluster.scheduler.workers.values()
    wait_until(lambda: all("gpusetup" in state.metrics for state in states))
    second.process.send_signal(signal.SIGSTOP)

    def only_that_one_is_marked():
        found = report(cluster.client, "1s")
        return [bool(w["error"]) for w in found.workers] == [
            False,
            True,
            False,
        ] and found

    stopped = wait_until(only_that_one_is_marked)
    assert stopped.workers[1]["state"] == "not answering"
    assert stopped.workers[1]["gpu"] == first["gpu"]
    assert topics(stopped) == ["not answering"]
    assert "no answer within 1 s" in repr(stopped)
    # No connection is left waiting for it.
    wait_until(lambda: not cluster.scheduler.rpc.active)
    assert not cluster.scheduler.rpc._connecting


def test_a_cluster_that_lacks_the_package(simulator, cluster, tmp_path):
    (tmp_path / "lacking").mkdir()
    (tmp_path / "lacking/sitecustomize.py").write_text(
        "import sys; sys.modules['dask_gpusetup'] = None"
    )
    env = {"PYTHONPATH": str(tmp_path / "lacking")}
    file = tmp_path / "scheduler.json"
    cluster.run(
        *(sys.executable, "-m", "distributed.cli.dask_scheduler", "--no-dashboard"),
        *("--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"),
        *("--scheduler-file", file),
        env=env,
    )
    for name in "ab":
        cluster.worker("--scheduler-file", file, "--name", name, address=False, env=env)
    with Client(scheduler_file=str(file), timeout=PATIENT) as client:
        client.wait_for_workers(2, timeout=PATIENT)
        with pytest.raises(ImportError):
            client.run_on_scheduler(__import__, "dask_gpusetup")
        with pytest.raises(ImportError):
            client.run(__import__, "dask_gpusetup")

    done = gpusetup("status", "--scheduler-file", file, "--json", "--timeout", PATIENT)
    found = as_json(done)
    assert [w["gpu"]["uuid"] for w in found["workers"]] == [simulator.uuids[0]] * 2
    crowded, bare = found["problems"]
    assert crowded["message"].startswith("a, b share GPU 0 on ")
    assert crowded["message"].endswith("while GPUs 1, 2, 3 are idle")
    assert bare["message"] == "there is no set-up on a, b"


def _report_in_process():
    async def main():
        async with in_process() as (client, _):
            before = await report(client, PATIENT)
            await client.register_plugin(GPUSetup.from_profile())
            return before, await report(client, PATIENT)

    return asyncio.run(main())


def test_an_asynchronous_client_and_a_mig_instance(simulate_gpus):
    from dask_gpusetup.testing import SimulatedGPU

    sim = simulate_gpus([SimulatedGPU(mig=["256MiB", "256MiB"])])
    instances = sim.mig_uuids(0)
    before, after = sim.run(
        _report_in_process, env={"CUDA_VISIBLE_DEVICES": instances[1]}
    )
    assert (topics(before), topics(after)) == (["no set-up"], [])
    assert [gpu["uuid"] for gpu in after.gpus] == instances
    assert before.workers[0]["gpu"]["uuid"] == instances[1]
    assert after.workers[0]["gpu"] == before.workers[0]["gpu"]


def test_workers_in_threads_on_a_host_without_a_gpu():
    with (
        LocalCluster(
            n_workers=2,
            processes=False,
            protocol="inproc://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            worker_dashboard_address="127.0.0.1:0",
        ) as local,
        Client(local) as client,
    ):
        found = report(client, PATIENT)
    assert [w["transports"] for w in found.workers] == [["inproc"]] * 2
    assert "no set-up" in topics(found)


def test_misuse(cluster):
    assert "workers=0" in repr(report(cluster.client))
    with pytest.raises(ConfigError, match="takes a connected Client"):
        report(cluster.address)
    for timeout in (0, -1, "soon", "", None):
        with pytest.raises(ConfigError, match="not a length of time"):
            report(cluster.client, timeout)


def _report_on_dask_cuda():
    from dask_cuda import LocalCUDACluster

    with (
        LocalCUDACluster(
            n_workers=2,
            device_memory_limit="200MiB",
            memory_limit="3GiB",
            pre_import="fractions",
            scheduler_kwargs={"dashboard": False},
            **LOOPBACK,
        ) as local,
        Client(local) as client,
    ):
        return report(client, PATIENT)


@pytest.mark.slow
def test_it_covers_dask_cuda_config(simulator):
    from importlib.util import find_spec

    if not find_spec("dask_cuda"):
        missing("install dask-cuda")
    found = simulator.run(_report_on_dask_cuda)
    assert [w["gpu"]["uuid"] for w in found.workers] == simulator.uuids[:2]
    text = " ".join(repr(found).split())
    for part in [
        *("workers=2 threads=2", "worker-ttl=300", "Extensions: ", "transports tcp"),
        *(
            "device-memory-limit 200.00 MiB",
            "memory-limit 3.00 GiB",
            "memory-pause 0.8",
        ),
        *("comm-timeouts connect=30s", "PreImport libraries=fractions", "RMMSetup "),
    ]:
        assert part in text


@pytest.mark.parametrize("flags", [PRELOAD, ()], ids=["set up", "stock"])
def test_a_wedged_gpu_blocks_neither_the_report_nor_the_worker(
    simulate_gpus, cluster, flags
):
    def surveys():
        return sum(thread.name == "gpusetup-survey" for thread in threading.enumerate())

    simulate_gpus(1, hanging=["nvmlDeviceGetComputeRunningProcesses"])
    cluster.worker(*flags)
    [address] = cluster.wait_for(1)

    def ask():
        assert topics(report(cluster.client, "200ms")) == ["not answering"]
        return cluster.client.run(surveys)[address]

    wait_until(ask)
    assert [ask(), ask()] == [1, 1]
    assert cluster.client.submit(abs, -1).result(PATIENT) == 1


def test_a_stock_worker_whose_own_code_picks_a_device(simulator, cluster):
    cluster.worker()
    cluster.wait_for(1)
    cluster.client.run(lambda: use_gpu(2) and None)
    found = report(cluster.client, PATIENT)
    assert found.workers[0]["gpu"]["uuid"] == simulator.uuids[2]
    assert topics(found) == ["no set-up"]
