"""Groups of different shapes on the same GPUs."""

import multiprocessing
import re
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from distributed import Event, get_worker, worker_client
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import (
    DeviceAssignment,
    GPUSetup,
    PreImport,
    WorkerGroup,
    local_cluster,
    restrict,
    visible_devices,
    worker_groups,
)
from dask_gpusetup.hardware.claims import claims_directory, shares_by_device
from dask_gpusetup.scheduling.groups import cluster_groups, rota
from dask_gpusetup.scheduling.groups.turns import (
    Contender,
    Holder,
    can_come,
    decide_turns,
)
from tests.groups.work import decisions, group_name, hold, jobs
from tests.harness import LOOPBACK, wait_until
from tests.health.work import wait_for_file
from tests.on_worker import driver_uuid
from tests.routes.test_waiting import occupy
from tests.simulator.calls import require
from tests.simulator.netns import run_loopback_only

WHOLE = GPUSetup.from_profile("default")
HALF = WHOLE | DeviceAssignment(workers_per_gpu=2)


@contextmanager
def taking_turns(**setups):
    """Yield a client and adapting groups. No GPU may be overcommitted meanwhile."""
    groups = [WorkerGroup(n, setup, resources={n: 1}) for n, setup in setups.items()]
    devices, loads, done = visible_devices(), [], threading.Event()

    def load():
        return max(map(sum, shares_by_device(devices, claims_directory()).values()))

    def watch():
        while not done.wait(0.02):
            # One look is not atomic, and can see both sides of a change of turn.
            loads.append(min(load(), load()))

    # On a slow host, a worker that has its slot can take longer than this to join.
    rota._FREEING_SECONDS = 1e9

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with (
        local_cluster(groups=groups, **LOOPBACK) as cluster,
        cluster.get_client() as client,
    ):
        for group in worker_groups(cluster).values():
            group.adapt(interval=0.1, wait_count=5)
        yield client, worker_groups(cluster)
        assert [group.error for group in worker_groups(cluster).values()] == [None] * 2
    done.set()
    watcher.join()
    assert max(loads) == 1


def _unique_on_device():
    """A result that no second run could give."""
    import numpy as np
    from numba import cuda

    text = uuid.uuid4().bytes
    return text, cuda.to_device(np.frombuffer(text, "u1").copy())


def _read(made):
    text, array = made
    assert array.copy_to_host().tobytes() == text
    return group_name(), text, get_worker().memory_manager.memory_limit / MEMORY_LIMIT


def _from_half_to_whole():
    cluster_groups._KEEPER_SECONDS = 0
    with (
        warnings.catch_warnings(record=True) as caught,
        taking_turns(half=HALF, whole=WHOLE) as (client, groups),
    ):
        made = client.submit(_unique_on_device, resources={"half": 1})
        first = client.submit(_read, made, resources={"half": 1}, pure=False).result()
        scattered = client.scatter("only here")
        second = client.submit(_read, made, resources={"whole": 1}, pure=False).result()
        assert (first[0], second[0], first[1]) == ("half", "whole", second[1])
        assert (first[2], second[2]) == pytest.approx((1 / 3, 2 / 3))
        assert not groups["half"].workers

        names = list(groups._cluster.scheduler.aliases)
        assert any(name.startswith("keeper-") for name in names)
        anywhere = client.map(group_name, range(20))
        assert "keeper" not in client.gather(anywhere)
        assert scattered.result() == "only here"
        client.cancel([made, scattered, *anywhere])
        wait_until(lambda: not client.nthreads(), "all workers to go")
    assert [str(w.message) for w in caught if "worker" in str(w.message)] == []


def test_the_last_worker_leaves_its_results_and_its_gpu(simulate_gpus):
    pytest.importorskip("numba.cuda")
    simulate_gpus(1).run(_from_half_to_whole, timeout=300)


def _busy_groups():
    with taking_turns(half=HALF, whole=WHOLE) as (client, groups):
        whole = groups["whole"]
        rota._TURN_SECONDS = 1e9
        small = client.map(hold, range(2), resources={"half": 1})
        workers = groups._cluster.scheduler.workers
        wait_until(lambda: sum(len(w.executing) for w in workers.values()) == 2)
        backlog = client.map(hold, range(2), event="later", resources={"half": 1})

        # A worker that waits is no failure, and goes with its demand.
        large = client.submit(group_name, resources={"whole": 1})
        wait_until(lambda: "1 waiting for a slot" in repr(whole))
        large.cancel()
        wait_until(lambda: not jobs(whole))

        large = client.submit(group_name, 1, resources={"whole": 1})
        wait_until(lambda: whole._scaler.waiting)
        rota._TURN_SECONDS = 0
        wait_until(lambda: not groups._cluster.scheduler.running)
        wait_until(lambda: set(client.run(_is_running).values()) == {False})
        # No task is interrupted, and the whole GPU's task does not wait for the rest.
        assert (len(workers), large.status) == (2, "pending")
        Event("go").set()
        assert large.result() == "whole"
        Event("later").set()
        assert client.gather([*small, *backlog]) == ["half"] * 4


def _is_running(dask_worker):
    return dask_worker.status.name == "running"


@pytest.mark.slow
def test_busy_workers_give_way_after_their_turn(simulate_gpus):
    simulate_gpus(1).run(_busy_groups, timeout=300)


def _beside_a_faulty_card(directory):
    with taking_turns(half=HALF, whole=WHOLE) as (client, _):
        rota._TURN_SECONDS = 0
        (directory / "added").touch()
        wait_for_file(directory / "damaged")
        busy = client.submit(hold, resources={"whole": 1})
        workers = client.cluster.scheduler.workers
        wait_until(lambda: any(w.executing for w in list(workers.values())))
        small = client.submit(driver_uuid, resources={"half": 1})
        wait_until(lambda: not client.cluster.scheduler.running, "the turn to end")
        Event("go").set()
        return busy.result(), small.result()


@pytest.mark.slow
def test_a_faulty_card_is_not_taken_for_a_free_one(simulate_gpus, tmp_path):
    sim = simulate_gpus(2)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(sim.run, _beside_a_faulty_card, tmp_path, timeout=170)
        wait_until(lambda: job.done() or (tmp_path / "added").exists())
        sim.damage_memory(0)
        (tmp_path / "damaged").touch()
        assert job.result() == ("whole", sim.uuids[1])


def _own_gpus():
    limit = get_worker().memory_manager.memory_limit / MEMORY_LIMIT
    return group_name(), [driver_uuid(i) for i in range(2)], limit


def _sets_and_single_gpus():
    pair = WHOLE | DeviceAssignment(gpus_per_worker=2)
    with (
        warnings.catch_warnings(record=True) as caught,
        taking_turns(pair=pair, one=WHOLE) as (client, groups),
    ):
        assert client.submit(restrict(group_name)).result() == "one"
        too_many = client.submit(abs, 1, resources={"GPU": 4})
        found = client.submit(restrict(_own_gpus, {"GPU": 2})).result()
        wait_until(lambda: any("gpus_per_worker=4" in str(w.message) for w in caught))
        assert (too_many.status, groups["one"].workers) == ("pending", [])
        return found


@pytest.mark.slow
def test_a_task_for_two_gpus_scales_the_group_that_has_them(simulate_gpus):
    sim = simulate_gpus(2)
    group, uuids, memory = sim.run(_sets_and_single_gpus, timeout=300)
    assert (group, uuids, memory) == ("pair", sim.uuids, pytest.approx(0.8))


def _behind_another_launch(uuid):
    rota._FREEING_SECONDS = 0
    broken = WHOLE | DeviceAssignment(when_full="wait") | PreImport("not_here")
    held = occupy(uuid)
    with (
        warnings.catch_warnings(record=True) as caught,
        local_cluster(n_workers=0, **LOOPBACK) as cluster,
        cluster.get_client(),
    ):
        groups = worker_groups(cluster)
        group = groups.add(WorkerGroup("gpu", broken, count=1))
        wait_until(lambda: any("outside the groups" in str(w.message) for w in caught))
        decisions(groups, 1)
        assert (group.error, jobs(group)) == (None, 1)
        held.close()
        return str(wait_until(lambda: group.error))


@pytest.mark.slow
def test_a_group_says_what_it_waits_for_and_why_it_then_fails(simulate_gpus):
    sim = simulate_gpus(1)
    assert "not_here" in sim.run(_behind_another_launch, sim.uuids[0])


def _beside_the_clusters_own_worker():
    rota._FREEING_SECONDS = rota._SHARING_SECONDS = 0
    both = [
        WorkerGroup("half", HALF, resources={"half": 1}),
        WorkerGroup("whole", WHOLE),
    ]
    with local_cluster(**LOOPBACK) as cluster, cluster.get_client() as client:
        groups = worker_groups(cluster)
        for group in map(groups.add, both):
            group.adapt(interval=0.1)
        return client.submit(group_name, resources={"half": 1}).result()


@pytest.mark.slow
def test_a_group_shares_a_gpu_that_no_turn_can_free(simulate_gpus):
    assert simulate_gpus(1).run(_beside_the_clusters_own_worker, timeout=170) == "half"


def _on_ucx(uuid):
    both = [WorkerGroup("half", HALF), WorkerGroup("whole", WHOLE)]
    with (
        closing(occupy(uuid)) as held,
        local_cluster(groups=both, protocol="ucx", **LOOPBACK) as cluster,
        cluster.get_client() as client,
    ):
        groups = worker_groups(cluster)
        groups["whole"].adapt(interval=0.1)
        task = client.submit(group_name, resources={"GPU": 1})
        wait_until(lambda: "1 waiting for a slot" in repr(groups["whole"]))
        assert not multiprocessing.active_children()
        held.close()
        assert task.result() == "whole"


@pytest.mark.slow
def test_a_group_waits_without_a_process_and_so_on_ucx_too(simulate_gpus):
    require("distributed_ucxx")
    sim = simulate_gpus(1)
    run_loopback_only(sim, _on_ucx, sim.uuids[0], timeout=300)


def _ask_the_other_group():
    with worker_client() as client:
        return client.submit(group_name, resources={"half": 1}).result()


def _nested(when_full):
    rota._TURN_SECONDS = rota._ASLEEP_SECONDS = 0
    rota._FREEING_SECONDS = rota._SHARING_SECONDS = 0
    half = WHOLE | DeviceAssignment(workers_per_gpu=2, when_full=when_full)
    both = [
        WorkerGroup("half", half, resources={"half": 1}),
        WorkerGroup("whole", WHOLE, resources={"whole": 1}),
    ]
    with (
        warnings.catch_warnings(record=True) as caught,
        local_cluster(groups=both, **LOOPBACK) as cluster,
        cluster.get_client() as client,
    ):
        for group in worker_groups(cluster).values():
            group.adapt(interval=0.1)
        outer = client.submit(_ask_the_other_group, resources={"whole": 1})
        outcome = str(outer.exception(timeout=90) or outer.result())
    assert any("perhaps for this group" in str(w.message) for w in caught)
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when_full", "outcome"),
    [("share", "^half$"), ("wait", "cannot run: the worker group 'half' waits for")],
)
def test_a_task_that_waits_for_the_other_group_ends(simulate_gpus, when_full, outcome):
    assert re.search(outcome, simulate_gpus(1).run(_nested, when_full, timeout=170))


def group(slots, holders="", wanted=None, waiting=0, least=0, out_of_reach=""):
    """A GPU is a letter. A holder is its GPUs, with "!" if busy and "?" if new."""
    held = [
        Holder(
            f"{word}{n}",
            frozenset(word.strip("!?~")),
            "!" in word,
            "~" in word,
            "?" not in word,
        )
        for n, word in enumerate(holders.split())
    ]
    wanted = len(held) + waiting if wanted is None else wanted
    slots = list(map(frozenset, slots.split()))
    return Contender(slots, held, wanted, waiting, least, frozenset(out_of_reach))


@pytest.mark.parametrize(
    ("holding", "waiting", "expected"),
    [
        # Needless workers go at once, and busy ones after their turn.
        (group("a a", "a? a?", wanted=0), group("a", waiting=1), "a?0 a?1"),
        (group("a a", "a!? a?", wanted=1), group("a", waiting=1), ""),
        (group("a a", "a! a!?"), group("a", waiting=1), "a!0 a!?1"),
        (group("a a", "a!", least=1), group("a", waiting=1), ""),
        (group("a a", "a!"), group("a", waiting=1, wanted=0), ""),
        # A GPU that is free, or is being freed, needs nobody to go.
        (group("a b", "a!"), group("a b", waiting=1), ""),
        (group("a b", "a!"), group("a b", waiting=1, out_of_reach="b"), "a!0"),
        # As few tasks are held up as can be, and a drain is seen through.
        (group("a a b b", "a! a! b!"), group("a b", waiting=1), "b!2"),
        (group("a a b b", "a!~ a!~ b!"), group("a b", waiting=1), "a!~0 a!~1"),
        # Under demand from both, the GPUs are split evenly, and then stay so.
        (group("a b c d", "a! b! c! d!"), group("a b c d", waiting=4), "a!0 b!1"),
        (group("a b c", "a! b!"), group("a b c", "c!", waiting=2), ""),
        (group("a b", "a! b!"), group("a a b b", waiting=2), "a!0"),
        (group("a b c d", "a! b! c!"), group("ab cd", waiting=1), "c!2"),
        (group("ab", "ab!"), group("a b", waiting=2), "ab!0"),
    ],
)
def test_who_gives_way(holding, waiting, expected):
    turns = decide_turns([holding, waiting])
    assert [turn.yielding for turn in turns] == [set(expected.split()), set()]


def test_of_two_groups_without_a_gpu_the_one_that_came_first_chooses():
    half, pair = group("a a b b", waiting=1), group("ab", waiting=1)
    groups = [half._replace(since=2), group("a b", "b!"), pair._replace(since=1)]
    assert [turn.yielding for turn in decide_turns(groups)] == [set(), {"b!0"}, set()]
    assert can_come(0, groups)
    assert not can_come(1, [group("a b", "b!?", least=1), pair])
