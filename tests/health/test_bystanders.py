"""A worker that takes no tasks holds up neither a restart nor a shuffle."""

import dask
import dask.array as da
import pytest
from distributed import wait

from tests.harness import PRELOAD, wait_until
from tests.health import work
from tests.health.test_only_worker import FORK_SERVER, Counter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Worker .*")]


@pytest.fixture
def kept(simulate_gpus, cluster):
    """A value that a caretaker holds, beside the worker that is to take it back."""
    simulate_gpus(1)
    client, scheduler = cluster.client, cluster.scheduler
    cluster.worker(*PRELOAD, nanny=True, env=FORK_SERVER)
    (old,) = cluster.wait_for_plugins(1)
    kept = client.scatter(work.on_host(0))
    # The caretaker sees no worker to hand back to, and so stays beside the new one.
    scheduler.handlers["ncores_running"] = lambda: {}
    client.run(work.poison_and_return, None)
    wait_until(lambda: old not in scheduler.workers and scheduler.running)
    assert (len(scheduler.workers), kept.status) == (2, "finished")
    return kept


def test_a_restart_does_not_wait_for_a_caretaker_to_return(kept, cluster):
    cluster.client.restart(timeout=60)
    assert len(cluster.scheduler.workers) == 1
    assert cluster.client.submit(work.healthy, 0).result()


def test_a_shuffle_goes_around_a_caretaker(kept, cluster):
    rows = da.arange(32, chunks=8).reshape(4, 8)
    with dask.config.set({"array.chunk-size": "64B"}):  # or it joins the rows first
        shuffled = cluster.client.persist(rows.rechunk((4, 1), method="p2p"))
    wait(shuffled, timeout=40)
    assert shuffled.sum().compute() == sum(range(32))
    assert len(cluster.scheduler.workers) == 2


def held_up(block, path):
    if block.size and block.max() == 31:
        work.wait_for_file(path)
    return block


@pytest.mark.parametrize("is_under_way", [False, True])
def test_a_shuffle_goes_around_a_worker_that_stays_for_its_actor(
    simulate_gpus, cluster, tmp_path, is_under_way
):
    simulate_gpus(2)
    client, scheduler = cluster.client, cluster.scheduler
    for _ in "ab":
        cluster.worker(*PRELOAD, "--nthreads", 2)
    victim, _ = cluster.wait_for_plugins(2)
    actor = client.submit(Counter, actor=True, workers=[victim]).result()
    go = tmp_path / "go"
    rows = da.arange(32, chunks=8).reshape(4, 8).map_blocks(held_up, str(go), dtype=int)
    with dask.config.set({"array.chunk-size": "64B"}):  # or it joins the rows first
        shuffled = dask.optimize(rows.rechunk((4, 1), method="p2p"))[0]
    if is_under_way:
        shuffled = client.persist(shuffled)
        wait_until(lambda: scheduler.plugins["shuffle"].active_shuffles, timeout=30)
    client.run(work.poison_and_return, None, workers=[victim])
    wait_until(lambda: "stays for its actors" in str(client.get_events("warn")))
    go.touch()
    shuffled = client.persist(shuffled)
    wait(shuffled, timeout=40)
    assert shuffled.sum().compute() == sum(range(32))
    assert actor.add().result() == 1
