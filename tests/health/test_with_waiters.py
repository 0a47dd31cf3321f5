"""HealthCheck, where other workers wait for the same GPUs."""

import pytest

from dask_gpusetup import visible_devices
from dask_gpusetup.hardware.claims import claims_directory, shares_by_device
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from tests.harness import PRELOAD, wait_until
from tests.health.test_several_gpus import PAIR, poison, uuids
from tests.routes.test_waiting import WAIT, wait_for_message

pytestmark = pytest.mark.slow


def claims():
    return list(shares_by_device(visible_devices(), claims_directory()).values())


def start_listening(dask_worker):
    """The watch of the cards starts in a thread, and hears no Xid from before that."""
    WorkerRuntime.of(dask_worker).is_doomed.__self__._card.examine()


def names(cluster):
    # Unlike `workers`, this is copied in one step, while the scheduler's thread runs.
    return list(cluster.scheduler.aliases)


def test_a_replaced_worker_gets_its_gpu_back_before_a_waiter(simulate_gpus, cluster):
    sim, client = simulate_gpus(1), cluster.client
    cluster.worker("--name", "first", *PRELOAD, nanny=True)
    [old] = cluster.wait_for(1)
    wait_for_message(cluster.worker("--name", "waiter", *WAIT))

    client.run(poison, 0)
    wait_until(lambda: old not in cluster.scheduler.workers, "the worker to leave")
    wait_until(lambda: "first" in names(cluster), "its replacement")
    assert (names(cluster), sim.run(claims)) == (["first"], [[1]])

    # The GPU is not kept beyond the restart.
    client.retire_workers(cluster.wait_for(1))
    wait_until(lambda: names(cluster) == ["waiter"], "the waiter", timeout=60)


def test_a_pair_beside_waiters_through_a_dead_context_and_an_xid(
    simulate_gpus, cluster
):
    sim, client = simulate_gpus(3), cluster.client
    pair = cluster.worker("--name", "pair", *WAIT, *PAIR, nanny=True)
    [old] = cluster.wait_for(1)
    assert client.run(uuids)[old] == sim.uuids[:2]
    only_second = cluster.worker(*WAIT, "--devices", "1")
    later = cluster.worker("--name", "later", *WAIT, *PAIR)
    wait_for_message(only_second, later)

    client.run(poison, 1)
    wait_until(lambda: old not in cluster.scheduler.workers, "the worker to leave")
    [new] = cluster.wait_for(1)
    assert (names(cluster), client.run(uuids)[new]) == (["pair"], sim.uuids[:2])

    client.run(start_listening)
    sim.raise_xid(1, 74)
    for command in pair, only_second:
        assert f"{sim.uuids[1]}) has reported the hardware error" in command.failure()
    [last] = cluster.wait_for(1)
    assert (names(cluster), client.run(uuids)[last]) == (["later"], sim.uuids[::2])
