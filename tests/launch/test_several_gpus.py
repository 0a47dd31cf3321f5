"""The launchers, for workers with several GPUs and beside them."""

import asyncio
import os
import signal
import sys
from contextlib import closing

import pytest
from distributed import Client

from dask_gpusetup import (
    ConfigError,
    Device,
    DeviceAssignment,
    GPUSetup,
    SetupError,
    local_cluster,
)
from dask_gpusetup.hardware.claims import claimed_shares, claims_directory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.launch.host_options import HostOptions
from dask_gpusetup.settings.travel import SLOT_VARIABLE
from dask_gpusetup.testing import SimulatedGPU
from tests.hardware.test_sets import TWO_ISLANDS, Leases
from tests.harness import PRELOAD, wait_until
from tests.launch.observe import LOCAL, facts


def own_gpus(client):
    """By each worker's name, the UUIDs of its first devices, as its driver says."""

    def ask(dask_worker):
        driver.call("cuInit", 0)
        count = int(dask_worker.state.total_resources["GPU"])
        return dask_worker.name, [f"GPU-{uuid}" for uuid in driver.started_on()[:count]]

    return dict(client.run(ask).values())


def launcher(**arguments):
    return HostOptions(GPUSetup(DeviceAssignment(**arguments)), {"nthreads": 1})


def test_a_local_cluster_forms_its_sets_around_a_neighbour(simulate_gpus):
    cpus = sorted(os.sched_getaffinity(0))
    near = [[cpus[index % len(cpus)]] for index in (0, 0, 0, 0, 1, 0)]
    sim = simulate_gpus([SimulatedGPU(island=i % 2, cpus=near[i]) for i in range(6)])

    def check(uuids):
        options = {"gpus_per_worker": 2, "start_method": "forkserver", **LOCAL}
        expected = {"1+3": [uuids[1], uuids[3]], "2+4": [uuids[2], uuids[4]]}
        with closing(Leases()) as neighbour:
            assert neighbour.take() == [0]
            with local_cluster(**options) as cluster, Client(cluster) as client:
                assert own_gpus(client) == expected
                found = facts(client)["2+4"]
                assert found["cpus"] == {*near[2], *near[4]}
                assert found["resources"]["GPU-MEMORY"] == 2 * 2**30
                with pytest.raises(ConfigError, match=r"2 slots.*gpus_per_worker"):
                    cluster.scale(3)

                neighbour.close()
                os.kill(found["pid"], signal.SIGKILL)
                nanny, running = cluster.workers["2+4"], cluster.scheduler.running
                wait_until(lambda: nanny.pid not in (None, found["pid"]))
                wait_until(
                    lambda: (
                        {w.address for w in list(running)} - {found["address"]}
                        == {each.worker_address for each in cluster.workers.values()}
                    )
                )
                assert own_gpus(client) == expected
        with pytest.raises(SetupError, match="=7 is more than the 6"):
            local_cluster(**options | {"gpus_per_worker": 7})

    sim.run(check, sim.uuids)


def test_launchers_that_choose_at_once_get_different_gpus(simulate_gpus):
    def picks(count, **shape):
        picker, taken = launcher(**shape).picker, {}
        while len(taken) < count:
            pick = picker.pick(taken)
            taken[pick.name] = pick
        return taken

    def check():
        # No worker has started, and the picks alone hold the claims.
        got = [picks(2), picks(2, gpus_per_worker=2), picks(2, workers_per_gpu=2)]
        assert list(map(list, got)) == [[0, 1], ["2+4", "3+5"], ["6-0", "7-0"]]
        del got[0][1]
        assert list(again := picks(1)) == [1]
        got[2].clear()
        with closing(Leases()) as stock:
            assert stock.take() == [6]
            del got[1]["2+4"]
            assert stock.take(2) == [2, 4]
        assert again[1].claims

    simulate_gpus(TWO_ISLANDS).run(check)


def test_a_claim_outlasts_the_worker_and_the_launcher_alone(simulate_gpus, cluster):
    sim = simulate_gpus(1)
    command = cluster.run(
        *(sys.executable, "-m", "dask", "gpusetup", "worker", cluster.address),
        *("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"),
    )
    gpu = Device(0, sim.uuids[0], "", 0)
    (first,) = cluster.wait_for(1)
    os.kill(cluster.client.run(os.getpid)[first], signal.SIGKILL)
    wait_until(lambda: first not in cluster.scheduler.workers)
    assert claimed_shares(gpu, claims_directory()) == [1]
    (second,) = cluster.wait_for(1)
    pid = cluster.client.run(os.getpid)[second]
    os.kill(pid, signal.SIGSTOP)
    command.process.kill()
    command.process.wait()
    assert claimed_shares(gpu, claims_directory()) == [1]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not claimed_shares(gpu, claims_directory()))
    assert "shares" not in command.output


@pytest.mark.slow
def test_two_local_clusters_that_start_together_get_different_gpus(simulator):
    async def both():
        options = {"asynchronous": True, "start_method": "forkserver", **LOCAL}
        clusters = [local_cluster(n_workers=1, **options) for _ in range(2)]
        await asyncio.gather(*clusters)
        names = [name for cluster in clusters for name in cluster.workers]
        await asyncio.gather(*(cluster.close() for cluster in clusters))
        return sorted(names)

    assert simulator.run(lambda: asyncio.run(both())) == [0, 1]


@pytest.mark.slow
def test_a_waiting_set_joins_when_it_can_and_a_late_failure_is_raised(simulate_gpus):
    def check():
        options = {"gpus_per_worker": 2, "when_full": "wait", **LOCAL}
        options |= {"start_method": "forkserver"}
        with closing(Leases()) as neighbour:
            neighbour.take(workers_per_gpu=2)
            with local_cluster(**options) as cluster, Client(cluster) as client:
                assert not cluster.scheduler.workers
                neighbour.close()
                cluster.wait_for_workers(1)
                found = own_gpus(client)
            neighbour.take()
            with local_cluster(pre_import="no_such_module", **options) as cluster:
                neighbour.close()
                with pytest.raises(SetupError, match="no_such_module"):
                    cluster.wait_for_workers(1)
        return found

    sim = simulate_gpus(2)
    assert sim.run(check) == {"worker-0": sim.uuids}


def test_a_launch_leaves_out_what_cannot_be_shared_and_pins_no_waiter(simulator):
    def names(**arguments):
        return [pick.name for pick in launcher(**arguments).picker.pick_all()]

    def check():
        with closing(Leases()) as others:
            assert others.take(2, devices="0,2") == [0, 2]
            assert names() == [1, 3]
            assert names(gpus_per_worker=2) == ["1+3"]
            assert names(when_full="error") == [0, 1, 2, 3]
            others.take()
            assert names() == [1, 3]
            assert names(gpus_per_worker=2) == ["0+1"]  # whose worker says why not
            assert names(gpus_per_worker=2, when_full="wait") == [
                "worker-0",
                "worker-1",
            ]
            host = launcher(when_full="wait")
            pick = host.picker.pick(["worker-0"])
            assert pick.name == "worker-1"
            assert SLOT_VARIABLE not in host.for_pick(pick)["env"]

    simulator.run(check)


def test_a_launch_takes_the_free_set_before_it_makes_cpu_workers(simulator):
    def check():
        with closing(Leases()) as others:
            assert [others.take(devices=index) for index in (0, 2)] == [[0], [2]]
            picker = launcher(gpus_per_worker=2, when_full="cpu").picker
            return [(pick.name, len(pick.claims)) for pick in picker.pick_all()]

    assert simulator.run(check) == [("0+2", 0), ("1+3", 2)]


def test_the_command_and_the_preload_share_out_the_islands(simulate_gpus, cluster):
    sim = simulate_gpus(TWO_ISLANDS)
    cluster.worker("--name", "stock", *PRELOAD, "--gpus-per-worker", "2")
    cluster.wait_for(1)
    command = cluster.run(
        *(sys.executable, "-m", "dask", "gpusetup", "worker", cluster.address),
        *("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"),
        *("--no-dashboard", "--name", "ours", "--gpus-per-worker", "4"),
    )
    cluster.wait_for(2)
    assert own_gpus(cluster.client) == {
        "stock": sim.uuids[0:4:2],
        "ours": sim.uuids[1::2],
    }
    assert "Only 1 of 2 workers start" in command.output


@pytest.mark.slow
def test_the_nanny_plugin_turns_a_launchers_workers_into_sets(simulator):
    def check():
        options = {"n_workers": 2, "start_method": "forkserver", **LOCAL}
        with local_cluster(**options) as cluster, Client(cluster) as client:
            pairs = GPUSetup(DeviceAssignment(gpus_per_worker=2))
            client.register_plugin(pairs.nanny_plugin())
            client.wait_for_workers(2)
            return [uuid for own in own_gpus(client).values() for uuid in own]

    assert sorted(simulator.run(check)) == sorted(simulator.uuids)
