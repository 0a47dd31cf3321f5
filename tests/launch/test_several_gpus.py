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
    DeviceAssignment,
    GPUSetup,
    SetupError,
    local_cluster,
)
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.launch.host_options import HostOptions
from dask_gpusetup.launch.slot_picker import name_of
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
    def picks(picker, count):
        picker.refresh()
        taken = []
        with picker.reserving():
            while len(taken) < count:
                taken.append(picker.pick(taken)[0])
        return taken

    def check():
        shapes = [{}, {"gpus_per_worker": 2}, {"workers_per_gpu": 2}, {}]
        pickers = [launcher(**shape).picker for shape in shapes]
        # No worker has started, so there is no claim to go by.
        got = [picks(picker, 2) for picker in pickers[:3]]
        assert got == [[0, 1], ["2+4", "3+5"], ["6-0", "7-0"]]
        pickers[0].keep_only([0])
        assert picks(pickers[3], 1) == [1]
        pickers[2].keep_only([])
        with closing(Leases()) as stock:
            assert stock.take() == [6]
            pickers[1].keep_only(["3+5"])
            assert stock.take(2) == [2, 4]
        for picker in pickers:
            picker.keep_only([])

    simulate_gpus(TWO_ISLANDS).run(check)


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
        picker = launcher(**arguments).picker
        found = [slot and name_of(slot) for slot in picker.all_slots()]
        picker.keep_only([])
        return found

    def check():
        with closing(Leases()) as others:
            assert others.take(2, devices="0,2") == [0, 2]
            assert names() == [1, 3]
            assert names(gpus_per_worker=2) == ["1+3"]
            assert names(when_full="error") == [0, 1, 2, 3]
            others.take()
            assert names() == [1, 3]
            assert names(gpus_per_worker=2) == ["0+1"]  # whose worker says why not
            assert names(gpus_per_worker=2, when_full="wait") == [None, None]
            host = launcher(when_full="wait")
            name, slot = host.picker.pick(["worker-0"])
            assert name == "worker-1"
            assert SLOT_VARIABLE not in host.for_slot(slot)["env"]

    simulator.run(check)


def test_a_launch_takes_the_free_set_before_it_makes_cpu_workers(simulator):
    def check():
        with closing(Leases()) as others:
            assert [others.take(devices=index) for index in (0, 2)] == [[0], [2]]
            picker = launcher(gpus_per_worker=2, when_full="cpu").picker
            given = [[d.uuid for d in slot.devices] for slot in picker.all_slots()]
            picker.keep_only([])
            return [others.take(2, uuids, when_full="cpu") for uuids in given]

    assert simulator.run(check) == [[1, 3], []]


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
