"""The same options through dask-cuda and through this package; and the two mixed."""

import asyncio
import inspect
import os
import sys

import pytest
from click.testing import CliRunner
from distributed import Client, Scheduler, SpecCluster
from distributed.utils import import_term

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    GPUWorkers,
    LocalGPUCluster,
    ResourceTags,
    RMMPool,
    SetupError,
    SpillPolicy,
    local_cluster,
)
from dask_gpusetup.cli import gpusetup
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB
from tests.launch.observe import LOCAL, facts, gpus, piece
from tests.on_worker import UPSTREAM
from tests.simulator.calls import require
from tests.simulator.netns import run_loopback_only

DASK = (sys.executable, "-m", "dask")
QUIET = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(autouse=True)
def _dask_cuda():
    """It is not imported here, since this package's workers import this module."""
    require("dask_cuda")


@pytest.fixture
def unlike_gpus(simulate_gpus):
    """Four GPUs of 1 to 4 GiB, the last two of them near another CPU."""
    cpus = sorted(os.sched_getaffinity(0))
    near = [cpus[0], cpus[0], cpus[-1], cpus[-1]]
    return simulate_gpus(
        [SimulatedGPU(f"{n + 1}GiB", cpus=[cpu]) for n, cpu in enumerate(near)]
    )


def _store_and_comms(dask_worker):
    if "gpusetup" in dask_worker.extensions:
        limit = piece(dask_worker, "spill-policy")["status"]["limit"]
    else:
        limit = getattr(dask_worker.data.device_buffer, "n", None)
    ucxx = sys.modules.get("ucxx")
    return {
        "device-limit": limit,
        "pre-imported": "colorsys" in sys.modules,
        "protocol": dask_worker.address.partition(":")[0],
        "transports": ucxx and ucxx.get_config()["TLS"],
        "directory": dask_worker.local_directory.rpartition("/dask-scratch")[0],
    }


def really_got(client):
    found, more = facts(client), client.run(_store_and_comms)
    for worker in found.values():
        worker.update(more[worker.pop("address")])
        del worker["pid"]
        # Tags are this package's addition.
        tags = worker["resources"]
        worker["resources"] = {k: v for k, v in tags.items() if "GPU" not in k}
    return found


def through_both(sim, options):
    def start(name):
        function = import_term(name)
        with function(**options, **LOCAL) as cluster, Client(cluster) as client:
            return really_got(client)

    both = ("dask_cuda.LocalCUDACluster", "dask_gpusetup.local_cluster")
    return [run_loopback_only(sim, start, name) for name in both]


def test_the_same_keywords_give_the_same_workers(unlike_gpus, tmp_path):
    options = {
        "CUDA_VISIBLE_DEVICES": "3,0,1",
        "n_workers": 2,
        "threads_per_worker": 2,
        "device_memory_limit": "300MB",
        "pre_import": "colorsys",
        "local_directory": str(tmp_path / "scratch"),
        "resources": {"A": 2},
        "log_spilling": True,
    }
    theirs, ours = through_both(unlike_gpus, options)
    # dask-cuda says that it takes the first n_workers GPUs, but takes the lowest.
    assert (sorted(theirs), sorted(ours)) == ([0, 1], [0, 3])
    assert ours[0] == theirs[0]
    assert ours[0]["device-limit"] == 300_000_000
    assert ours[0]["pre-imported"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"device_memory_limit": "auto", "memory_limit": "1GiB"},
        {"device_memory_limit": None, "memory_limit": 0.1, "protocol": "ucx"},
        {"device_memory_limit": 0.25, "enable_nvlink": True},
        {"device_memory_limit": 0, "protocol": "ucx", "enable_nvlink": False},
    ],
    ids=str,
)
def test_defaults_special_sizes_and_ucx_flags(unlike_gpus, options):
    theirs, ours = through_both(unlike_gpus, {"CUDA_VISIBLE_DEVICES": [0, 2]} | options)
    if options.get("device_memory_limit", "default") in ("default", "auto", 0.25):
        # Its fault: a fraction is of the first GPU, whichever GPU the worker has.
        assert theirs[2]["device-limit"] == theirs[0]["device-limit"]
        assert ours[2]["device-limit"] // 3 == ours[0]["device-limit"]
        theirs[2]["device-limit"] = ours[2]["device-limit"]
    assert ours == theirs


@pytest.mark.slow
def test_the_same_flags_give_the_same_workers(unlike_gpus, cluster):
    flags = ("--name", "w", "--nthreads", "2", "--resources", "A=1", *QUIET)
    flags += ("--device-memory-limit", "0.5", "--pre-import", "colorsys")
    results = []
    for group in ("cuda", "gpusetup"):
        command = cluster.run(*DASK, group, "worker", cluster.address, *flags)
        cluster.wait_for(4)
        found = really_got(cluster.client)
        results.append([found[f"w-{number}"] for number in range(4)])
        command.kill()
        cluster.wait_for(0)
    theirs, ours = results

    # Its fault: worker i takes its limit and its CPUs from GPU 2i.
    for key in ("device-limit", "cpus"):
        own = [worker.pop(key) for worker in ours]
        assert [worker.pop(key) for worker in theirs] == own[::2] * 2
    assert ours == theirs


def test_pool_sizes_come_out_the_same(simulator):
    """dask-cuda's pool needs a real GPU, so this stops at the bytes it asks for."""

    def both(sizes):
        slot = GPUSetup().slots()[0]
        parse = import_term("dask_cuda.utils.parse_device_bytes")
        theirs = [parse(size, alignment_size=256) for size in sizes]
        return theirs, [RMMPool(size).plan(slot).figures["size"] for size in sizes]

    sizes = [0.5, "0.3", 1.0, "300MB", "0.5 GiB", 123456789, 3e8, 2**30 * 0.7, "1e6 B"]
    theirs, ours = simulator.run(both, sizes)
    assert ours == theirs


def test_every_keyword_and_flag_of_the_installed_dask_cuda_is_taken():
    from dask_cuda import LocalCUDACluster
    from dask_cuda.cli import worker as their_command

    parameters = inspect.signature(LocalCUDACluster).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD}
    assert len(defaults) > 20
    with local_cluster(**defaults | LOCAL | {"n_workers": 0}) as cluster:
        ours = cluster.new_spec["options"]
    with local_cluster(n_workers=0, **LOCAL) as cluster:
        for key in ("env", "nthreads", "memory_limit", "protocol"):
            assert ours[key] == cluster.new_spec["options"][key]

    listed = CliRunner().invoke(gpusetup, ["worker", "--help"]).output.split()
    flags = {name for p in their_command.params for name in p.opts + p.secondary_opts}
    assert {flag for flag in flags if flag.startswith("--")} <= set(listed)


def test_every_keyword_of_cuda_worker_is_taken(tmp_path):
    from dask_cuda import CUDAWorker

    parameters = inspect.signature(CUDAWorker).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD}
    options |= {"scheduler": "tcp://127.0.0.1:1", "host": "127.0.0.1"}
    options |= {"pid_file": (pid := tmp_path / "pid"), "dashboard_prefix": "gpu"}

    async def build():
        workers = GPUWorkers(**options)
        written = pid.read_text()
        await workers.close()
        return written, workers.nannies[0].worker_kwargs["http_prefix"]

    assert asyncio.run(build()) == (str(os.getpid()), "gpu")
    assert not pid.exists()


def test_a_subclass_has_the_attributes_of_a_local_cuda_cluster(unlike_gpus):
    def attributes(cls, **options):
        class Empty(cls):
            def scale(self, n):
                """dask-cuda cannot be asked for no workers."""

        with Empty(iter([2, 1]), **options, **LOCAL) as cluster:
            assert isinstance(cluster, cls)
            return {k: v for k, v in vars(cluster).items() if not k.startswith("_")}

    def check():
        from dask_cuda import LocalCUDACluster

        given = {
            "device_memory_limit": 2**30 * 0.7,
            "memory_limit": "1GB",
            "rmm_pool_size": "0.5GB",
            "rmm_allocator_external_lib_list": "cupy",
            "pre_import": "colorsys",
            "threads_per_worker": 2.0,
        }
        for options in ({"memory_limit": 0}, given):
            theirs = attributes(LocalCUDACluster, **options)
            ours = attributes(LocalGPUCluster, n_workers=0.0, **options)
            stock = attributes_of_spec_cluster()
            own = sorted(theirs.keys() - stock - {"data"})
            assert len(own) > 15
            assert [(k, ours[k]) for k in own] == [(k, theirs[k]) for k in own]

    def attributes_of_spec_cluster():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        scheduler = {"cls": Scheduler, "options": options | {"dashboard": False}}
        with SpecCluster(scheduler=scheduler) as cluster:
            return set(vars(cluster))

    unlike_gpus.run(check)


def test_pieces_on_a_local_cuda_cluster(simulate_gpus):
    sim = simulate_gpus(2)

    def check():
        from dask_cuda import LocalCUDACluster

        with LocalCUDACluster(**LOCAL) as cluster, Client(cluster) as client:
            client.register_plugin(
                GPUSetup(ResourceTags(), RMMPool(0.5, upstream=UPSTREAM))
            )
            with pytest.raises(SetupError, match="cannot change GPUs"):
                client.register_plugin(DeviceAssignment(devices=[0]))
            with pytest.raises(SetupError, match="dask-cuda"):
                client.register_plugin(SpillPolicy(0.5))
            assert client.submit(abs, -1, resources={"GPU": 1}).result() == 1
            pools = client.run(piece, section="rmm-pool").values()
            assert [pool["status"]["reserved"] for pool in pools] == [512 * MiB] * 2
            return gpus(client)

    assert sim.run(check) == dict(enumerate(sim.uuids))


def test_the_preload_under_dask_cuda_worker(simulate_gpus, cluster):
    sim = simulate_gpus(2)
    flags = ("--name", "w", *QUIET, *PRELOAD)
    cluster.run(*DASK, "cuda", "worker", cluster.address, *flags)
    cluster.wait_for(2)
    assert gpus(cluster.client) == {"w-0": sim.uuids[0], "w-1": sim.uuids[1]}
    assert [f["resources"]["GPU"] for f in facts(cluster.client).values()] == [1, 1]
