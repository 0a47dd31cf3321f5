import asyncio
import copy
import os
import socket
import subprocess
import sys
import traceback

import dask
import psutil
import pytest
from distributed import Client, Event, Nanny, SpecCluster, Worker
from distributed.deploy import Cluster
from distributed.process import AsyncProcess
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import (
    ConfigError,
    GPUSetup,
    LocalGPUCluster,
    RMMPool,
    SetupError,
    UCXConfig,
    local_cluster,
)
from dask_gpusetup.compat import launch
from dask_gpusetup.launch.nanny import FORK_SERVER_PRELOAD
from tests.harness import MiB, wait_until
from tests.launch.observe import LOCAL, facts, gpus, names, piece
from tests.on_worker import UPSTREAM

# For tests that start many workers, and are not about how they are started.
FAST = {**LOCAL, "start_method": "forkserver"}


class OwnWorker(Worker):
    pass


class OwnNanny(Nanny):
    async def instantiate(self):
        self.method = dask.config.get("distributed.worker.multiprocessing-method")
        return await super().instantiate()


def test_defaults_and_the_callers_environment(simulate_gpus):
    sim = simulate_gpus(2)

    def check():
        environment, config = dict(os.environ), copy.deepcopy(dask.config.config)
        with local_cluster(**LOCAL) as cluster:
            assert type(cluster) is LocalGPUCluster
            for server in (cluster, *cluster.workers.values()):
                assert not [
                    n for n in vars(server) if callable(getattr(type(server), n, 0))
                ]
            assert not os.environ.items() ^ environment.items()
            assert dask.config.get("distributed") == config["distributed"]
            with Client(cluster) as client:
                inherited = client.run(lambda: os.environ["RAPIDS_NO_INITIALIZE"])
                assert set(inherited.values()) == {"True"}
                return facts(client)

    # A nanny overwrites the first, and adds the second.
    env = dict.fromkeys(launch.PARENT_VARIABLES, "1") | {"OMP_NUM_THREADS": None}
    found = sim.run(check, env=env)
    assert {name: f["gpu"] for name, f in found.items()} == dict(enumerate(sim.uuids))
    assert [found[name]["visible"] for name in (0, 1)] == ["0,1", "1,0"]
    assert {(f["threads"], f["memory"]) for f in found.values()} == {
        (1, MEMORY_LIMIT // 2)
    }


def test_it_scales_over_the_gpus_that_are_free(simulator):
    def check():
        with (
            LocalGPUCluster(n_workers=1, **FAST) as neighbour,
            local_cluster(n_workers=2, **FAST) as cluster,
            Client(cluster) as client,
        ):
            assert (names(neighbour), names(cluster)) == ({0}, {1, 2})
            with pytest.raises(ConfigError, match=r"do not fit in .* 4 slots"):
                cluster.scale(5)
            assert len(cluster.worker_spec) == 2
            cluster.scale(1)
            wait_until(lambda: len(cluster.workers) == 1)
            neighbour.close()
            cluster.scale(4)
            client.wait_for_workers(4)
            return gpus(client)

    assert simulator.run(check) == dict(enumerate(simulator.uuids))


def test_it_adapts_asynchronously_within_its_slots(simulate_gpus):
    async def check():
        options = {"workers_per_gpu": 2, "asynchronous": True, **FAST}
        async with (
            local_cluster(n_workers=0, **options) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            adaptive = cluster.adapt(interval="50ms", target_duration="1ms")
            assert adaptive.maximum == 2
            tasks = client.map(lambda _: Event("go").wait(), range(20))
            await client.wait_for_workers(2)
            found = names(cluster)
            await Event("go").set()
            await client.gather(tasks)
            await client.cancel(tasks)
            while cluster.workers:
                await asyncio.sleep(0.02)
            return found

    assert simulate_gpus(1).run(lambda: asyncio.run(check())) == {"0-0", "0-1"}


def test_a_retired_worker_stays_away_until_one_is_wanted(simulate_gpus):
    def check():
        options = {"threads_per_worker": "2", **FAST}
        with local_cluster(**options) as cluster, Client(cluster) as client:
            client.retire_workers([cluster.workers[0].worker_address])
            wait_until(lambda: list(cluster.worker_spec) == [1])
            assert cluster.adapt(maximum=0, interval="1h").maximum == 0
            cluster.adapt(minimum=2, interval="50ms")
            client.wait_for_workers(2, timeout=90)
            return gpus(client), list(client.nthreads().values())

    sim = simulate_gpus(2)
    assert sim.run(check) == (dict(enumerate(sim.uuids)), [2, 2])


def test_a_workers_own_error_is_raised_and_nothing_is_left(simulate_gpus):
    options = {"rmm_pool_size": "2GiB", "silence_logs": 100, **FAST}

    async def start():
        await local_cluster(asynchronous=True, **options)

    def check():
        for attempt in (lambda: local_cluster(**options), lambda: asyncio.run(start())):
            with pytest.raises(SetupError, match=r"RMMPool.*asked for 2\.00 GiB"):
                attempt()
            assert {c.status.name for c in SpecCluster._instances} <= {"closed"}
            # The fork server's children are the workers.
            for helper in psutil.Process().children():
                wait_until(lambda helper=helper: not helper.children())

    simulate_gpus(2).run(check)


def test_a_failed_worker_may_end_before_its_nanny_has_noted_why(simulate_gpus):
    def check():
        stock = AsyncProcess.terminate

        async def terminate(process):
            """The order of events that a busy host brings about now and then."""
            await stock(process)
            while not process._closed:
                await asyncio.sleep(0)

        AsyncProcess.terminate = terminate
        with pytest.raises(SetupError, match="no_such_module"):
            local_cluster(pre_import="no_such_module", silence_logs=100, **FAST)

    simulate_gpus(1).run(check)


def test_a_first_worker_that_dies_is_not_started_again(simulate_gpus, tmp_path):
    starts = tmp_path / "starts"
    note = f"print(file=open({str(starts)!r}, 'a'), flush=True)"
    dying = f"import os\n{note}\nos._exit(3)"

    def check():
        with pytest.raises(RuntimeError, match="ended before the worker had started"):
            local_cluster(preload=[dying], silence_logs=100, **FAST)

    simulate_gpus(1).run(check)
    assert starts.read_text() == "\n"


def test_a_later_failure_is_raised_to_whoever_waits(simulate_gpus):
    def check():
        options = {"pre_import": "no_such_module", "silence_logs": 100, **FAST}
        with local_cluster(n_workers=0, **options) as cluster:
            cluster.scale(1)
            with pytest.raises(SetupError, match="no_such_module"):
                cluster.wait_for_workers(1)
            assert not cluster.workers

    simulate_gpus(1).run(check)


def test_the_fast_start_gives_each_cluster_the_present_environment(simulator):
    def seen():
        found = [os.environ.get(name) for name in ("FIRST", "SECOND")]
        return *found, dask.config.get("first", None), os.getppid()

    def check():
        os.environ.update(FIRST="1", DASK_FIRST="1")
        with local_cluster(n_workers=1, **FAST) as cluster, Client(cluster) as client:
            *first, server = client.submit(seen).result()
        del os.environ["FIRST"], os.environ["DASK_FIRST"]
        os.environ.update(SECOND="2", CUDA_VISIBLE_DEVICES="3")
        with local_cluster(**FAST) as cluster, Client(cluster) as client:
            *second, parent = client.submit(seen).result()
            assert parent == server != os.getpid()
            assert (
                dask.config.get("distributed.worker.multiprocessing-method") == "spawn"
            )
            return first, second, gpus(client)

    assert simulator.run(check) == (
        ["1", None, 1],
        [None, "2", None],
        {3: simulator.uuids[3]},
    )


def test_the_fork_server_has_all_of_this_package_that_a_worker_needs(simulate_gpus):
    def modules():
        return {name for name in sys.modules if name.startswith("dask_gpusetup.")}

    def needed():
        # Only a cluster's first worker imports the scheduler plugin.
        dask.config.set({"gpusetup.scheduler-plugin": False})
        with local_cluster(**LOCAL) as cluster, Client(cluster) as client:
            return client.submit(modules).result()

    sim = simulate_gpus(1)
    # Workers import the metrics only where prometheus-client is installed.
    names = [*FORK_SERVER_PRELOAD, "dask_gpusetup.diagnostics.metrics"]
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    shared = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sim.run(needed) - set(shared) == set()


@pytest.mark.parametrize("name", ["_correct_state_internal", "_update_worker_status"])
def test_a_changed_private_method_of_dask_is_named(monkeypatch, name):
    owner = SpecCluster if name == "_correct_state_internal" else Cluster
    monkeypatch.setattr(owner, name, lambda self, a, b, c: None)
    with pytest.raises(SetupError, match=f"has changed .*{name}.*Upgrade"):
        local_cluster(**LOCAL)
    monkeypatch.delattr(owner, name)
    with pytest.raises(SetupError, match=f"has no .*{name}.*Upgrade"):
        local_cluster(**LOCAL)


def test_keywords_for_gpus_classes_and_stores(simulator):
    def kinds(dask_worker):
        return type(dask_worker), type(dask_worker.data)

    def check(uuid):
        options = {"worker_class": OwnWorker, "data": dict, "memory_limit": "1GiB"}
        with (
            local_cluster(CUDA_VISIBLE_DEVICES=[3, 1], **options, **FAST) as cluster,
            Client(cluster) as client,
        ):
            assert set(client.run(kinds).values()) == {(OwnWorker, dict)}
            assert {f["memory"] for f in facts(client).values()} == {1024 * MiB}
            first = gpus(client)
        options = {"worker_class": OwnNanny, "n_workers": 2, "when_full": "cpu"}
        with (
            local_cluster(CUDA_VISIBLE_DEVICES=uuid, **options, **FAST) as cluster,
            Client(cluster) as client,
        ):
            assert isinstance(cluster.workers[uuid], OwnNanny)
            assert cluster.workers[uuid].method == "forkserver"
            second = gpus(client)
        with pytest.raises(SetupError, match="7"):
            local_cluster(CUDA_VISIBLE_DEVICES="0,7", **FAST)
        return first, second

    uuids = simulator.uuids
    assert simulator.run(check, uuids[2], env={"CUDA_VISIBLE_DEVICES": "0"}) == (
        {3: uuids[3], 1: uuids[1]},
        {uuids[2]: uuids[2], "cpu-0": None},
    )


def test_groups_alone_start_no_other_workers(simulate_gpus):
    def check():
        from dask_gpusetup import WorkerGroup

        groups = [
            WorkerGroup("gpu", GPUSetup.from_profile(), 1),
            WorkerGroup("cpu", count=1),
        ]
        with local_cluster(groups=groups, **FAST) as cluster, Client(cluster) as client:
            return list(gpus(client).values())

    sim = simulate_gpus(2)
    assert sorted(sim.run(check), key=bool) == [None, sim.uuids[0]]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_twenty_restarts_keep_every_worker_its_gpu_and_its_pool(simulate_gpus):
    sim = simulate_gpus(2)

    def check():
        # Dask's timer would now fire during every restart.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"})
        setup = GPUSetup.from_profile() | RMMPool(0.25, upstream=UPSTREAM)
        pids = set()
        with local_cluster(setup, **LOCAL) as cluster, Client(cluster) as client:
            first = gpus(client)
            for _ in range(20):
                client.restart(timeout=120)
                assert gpus(client) == first
                pools = client.run(piece, section="rmm-pool").values()
                assert [pool["status"]["reserved"] for pool in pools] == [256 * MiB] * 2
                pids |= {found["pid"] for found in facts(client).values()}
        return first, len(pids)

    assert sim.run(check, timeout=550) == (dict(enumerate(sim.uuids)), 40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"rmm_pol_size": 0.5},
            "no option 'rmm_pol_size'. Did you mean 'rmm_pool_size'",
        ),
        ({"rmm_pool_size": "1,5GB"}, "--rmm-pool-size.*has a comma"),
        ({"setup": "pool"}, "gpu_profile="),
        ({"cuda_visible_devices": "0"}, "Did you mean 'CUDA_VISIBLE_DEVICES'"),
        ({"gpu_devices_net": 1}, "no option 'gpu_devices_net'. Remove it"),
        ({"jit_unspill": False}, "dask-cuda dropped .*'jit_unspill'. Remove it"),
        ({"ucx_net_devices": "auto"}, "dask-cuda dropped .* UCX_NET_DEVICES"),
        ({"shared_filesystem": 1, "worker_class": OwnWorker}, "dask-cuda dropped"),
        ({"setup": GPUSetup(), "gpu_profile": "pool"}, "Keep one"),
        ({"n_workers": -1}, "n_workers=-1"),
        ({"threads_per_worker": 0}, "threads per worker=0"),
        ({"memory_limit": "lots"}, "memory_limit='lots'"),
        ({"memory_limit": "-1GB"}, "memory_limit='-1GB'"),
        ({"resources": "GPU"}, "resources='GPU'"),
        ({"worker_class": 3}, "is not a class"),
        ({"protocol": "tpc"}, "cannot talk tpc://"),
        ({"protocol": "inproc"}, "cannot talk inproc://"),
        ({"start_method": "fork"}, "Use 'forkserver'"),
        ({"processes": False}, "per process"),
        ({"start_method": "forksever"}, "Did you mean 'forkserver'"),
        ({"worker_class": "no.Such"}, "cannot be imported"),
        ({"security": "yes"}, "is no Security"),
        ({"groups": ["gpu"]}, "WorkerGroup"),
        ({"enable_nvlink": True, "protocol": "tcp"}, "the protocol is tcp://"),
        ({"setup": UCXConfig(tcp=True), "host": "tcp://127.0.0.1"}, "is tcp://"),
        ({"enable_rdmacm": True}, "RDMACM needs InfiniBand"),
        ({"enable_nvlink": True, "rmm_managed_memory": True}, "managed memory"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, message):
    with pytest.raises(ConfigError, match=message):
        local_cluster(**LOCAL | options)


def test_a_scheduler_that_cannot_start_raises_its_error(simulate_gpus):
    def main():
        with (
            socket.create_server(("127.0.0.1", 0)) as taken,
            pytest.raises(RuntimeError, match="failed to start") as caught,
        ):
            local_cluster(scheduler_port=taken.getsockname()[1], **LOCAL)
        assert "already in use" in "".join(traceback.format_exception(caught.value))
        with pytest.raises(RuntimeError, match="nope"):
            local_cluster(**{**LOCAL, "scheduler_kwargs": {"nope": 1}})

    simulate_gpus(1).run(main)


def test_gpus_that_are_listed_beyond_those_needed_may_be_absent(simulate_gpus):
    def main():
        listed = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", **LOCAL}
        with pytest.raises(SetupError, match="'1' is not one of this host's 1 GPUs"):
            local_cluster(n_workers=2, **listed)
        with local_cluster(n_workers=1, **listed) as cluster:
            return len(cluster.workers)

    assert simulate_gpus(1).run(main) == 1
