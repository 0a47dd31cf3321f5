"""A value that cannot be sent or rebuilt fails its readers, and stays where it is."""

import asyncio
import threading

import pytest
from distributed import wait

from dask_gpusetup.testing import SimulatedGPU, Simulator
from tests.harness import MiB, wait_until
from tests.store.arrays import checksum, expected, numba_array
from tests.transfer.values import Derived, Lost, beside_array
from tests.transfer.workers import started

#: How to make each value, and what its reader is told.
BROKEN = {
    "lock": (lambda: threading.Lock(), "Could not serialize object of type lock"),
    "lost": (Lost, "not_installed_here"),
    "array and lock": (
        lambda: beside_array(threading.Lock),
        r"type lock|_thread\.lock",
    ),
    "array and lost": (lambda: beside_array(Lost), "not_installed_here"),
}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    names = "gpu", "peer", "cpu", "bare-gpu"
    with Simulator([SimulatedGPU(1024 * MiB)] * 2) as simulator:
        env = {**simulator.env, "CUDA_VISIBLE_DEVICES": None}
        env["DASK_DISTRIBUTED__WORKER__VALIDATE"] = "True"
        with started(names, tmp_path_factory.mktemp("fetches"), env) as running:
            yield running


def made(workers, make, name="gpu"):
    wait(future := workers.submit(name, make))
    return future


def holders(workers, future):
    addresses = workers.client.who_has([future])[future.key]
    return {name for name, at in workers.addresses.items() if at in addresses}


def state(workers, name, future):
    """The state of a key on a worker, or None if it does not know the key."""
    key = future.key

    def look(dask_worker):
        dask_worker.validate_state()
        return getattr(dask_worker.state.tasks.get(key), "state", None)

    return workers.run(name, look)


def requests(workers, name, future):
    """How often a worker has fetched a key for a task or for the memory manager."""
    key = future.key

    def count(dask_worker):
        return sum(e[0] == "request-dep" and key in e[2] for e in dask_worker.state.log)

    return workers.run(name, count)


def gather_on(workers, name, *futures):
    """Copy values as rebalance and replicate do, and return the keys that failed."""
    who_has = workers.client.who_has(futures)
    gather = workers.cluster.scheduler.gather_on_worker
    return workers.client.sync(gather, workers.addresses[name], who_has)


def assert_only_on(workers, future, name):
    assert holders(workers, future) == {name}
    assert workers.result(name, lambda value: value is not None, future)


@pytest.mark.parametrize("kind", BROKEN)
@pytest.mark.parametrize("receiver", ["peer", "cpu"])
@pytest.mark.parametrize("sender", ["gpu", "bare-gpu"])
def test_a_read_fails_with_the_cause_and_leaves_no_replica(
    workers, sender, receiver, kind
):
    make, cause = BROKEN[kind]
    broken = made(workers, make, sender)
    with pytest.raises((TypeError, ImportError), match=cause):
        workers.result(receiver, lambda value: None, broken)
    wait_until(lambda: state(workers, receiver, broken) is None)
    assert requests(workers, receiver, broken) == 1
    assert gather_on(workers, receiver, broken) == {broken.key}
    assert state(workers, receiver, broken) is None
    assert_only_on(workers, broken, sender)


@pytest.mark.parametrize("kind", ["array and lock", "array and lost"])
def test_so_does_a_read_of_a_spilled_value(workers, kind):
    make, cause = BROKEN[kind]
    broken = workers.spilled(make)
    with pytest.raises((TypeError, ImportError), match=cause):
        workers.result("peer", len, broken)
    with pytest.raises((TypeError, ImportError), match=cause):
        broken.result(120)
    assert holders(workers, broken) == {"gpu"}
    assert workers.result("gpu", lambda x: x[0].copy_to_host()[3], broken) == 3


def test_each_retry_fetches_again(workers):
    broken = made(workers, Lost)
    task = workers.client.submit(id, broken, workers=["peer"], retries=2)
    with pytest.raises(ModuleNotFoundError, match="not_installed_here"):
        task.result(120)
    assert requests(workers, "peer", broken) == 3


def test_every_waiting_task_fails_and_the_rest_of_the_reply_arrives(workers):
    broken, sound = made(workers, Lost), made(workers, lambda: numba_array(3))

    def allow_fetches(count):
        def change(dask_worker):
            dask_worker.state.transfer_incoming_count_limit = count
            dask_worker.state.transfer_incoming_bytes_throttle_threshold = -1

        workers.run("peer", change)

    allow_fetches(0)  # so that both keys are wanted before either is asked for
    readers = [workers.submit("peer", id, broken) for _ in range(3)]
    other = workers.submit("peer", checksum, sound)
    wait_until(lambda: all(state(workers, "peer", f) for f in [*readers, other]))
    allow_fetches(50)
    assert workers.result("peer", abs, -1) == 1  # any event starts the fetch
    assert other.result(120) == expected(3)
    assert [type(f.exception(120)) for f in readers] == [ModuleNotFoundError] * 3
    assert [requests(workers, "peer", f) for f in (broken, sound)] == [1, 1]


def test_a_rebalance_moves_the_other_values(workers):
    broken = [made(workers, make) for make, _ in BROKEN.values()]
    sound = [made(workers, lambda: Derived([numba_array(2)])), made(workers, dict)]
    scheduler = workers.cluster.scheduler
    ends = [scheduler.workers[workers.addresses[name]] for name in ("gpu", "peer")]
    moves = [(*ends, scheduler.tasks[future.key]) for future in broken + sound]
    outcome = workers.client.sync(scheduler._rebalance_move_data, moves, "test")
    assert outcome["status"] == "partial-fail"
    assert set(outcome["keys"]) == {future.key for future in broken}
    for future in broken:
        assert_only_on(workers, future, "gpu")
    for future in sound:
        assert holders(workers, future) == {"peer"}
    found = workers.result("peer", lambda x: checksum(x.items[0]), sound[0])
    assert found == expected(2)


@pytest.mark.parametrize("kind", BROKEN)
@pytest.mark.parametrize("receiver", ["peer", "cpu", "bare-gpu"])
def test_the_memory_manager_gets_no_replica(workers, receiver, kind):
    broken = made(workers, BROKEN[kind][0])

    async def ask():
        workers.cluster.scheduler.request_acquire_replicas(
            workers.addresses[receiver], [broken.key], stimulus_id="test"
        )

    workers.client.sync(ask)
    wait_until(lambda: requests(workers, receiver, broken))
    # A worker without the package ends as it does with a stock sender.
    end = "error" if receiver == "bare-gpu" else None
    wait_until(lambda: state(workers, receiver, broken) == end)
    assert requests(workers, receiver, broken) == 1
    assert gather_on(workers, receiver, broken) == {broken.key}
    assert_only_on(workers, broken, "gpu")


def test_a_full_gpu_keeps_a_value_for_a_task_but_takes_over_none(workers):
    def fill(dask_worker):
        from dask_gpusetup.hardware.cuda import copies, driver
        from dask_gpusetup.runtime.allocators import release_caches

        dask_worker.data.spill_on_demand(2**40)
        release_caches()
        dask_worker.ballast = copies.allocate_device(driver.free_memory() - 4 * MiB)

    def read(value):
        return checksum(value.items[0])

    value = made(workers, lambda: Derived([numba_array(1, 32 * MiB)]))
    workers.result("peer", lambda: checksum(numba_array(0)))
    workers.run("peer", fill)
    try:
        assert gather_on(workers, "peer", value) == {value.key}
        with pytest.raises(Exception, match=r"(?i)out.of.memory"):
            workers.result("peer", read, value)
    finally:
        workers.run("peer", lambda dask_worker: delattr(dask_worker, "ballast"))
    assert workers.result("peer", read, value) == expected(1, 32 * MiB)
    assert requests(workers, "peer", value) == 1


def test_as_on_stock_dask_a_worker_retires_only_once_such_a_value_is_released(workers):
    client, scheduler = workers.client, workers.cluster.scheduler
    workers.release_all()
    broken = made(workers, BROKEN["array and lost"][0])
    others = set(workers.addresses) - {"gpu"}
    retiring = asyncio.run_coroutine_threadsafe(
        scheduler.retire_workers([workers.addresses["gpu"]], remove=False),
        client.loop.asyncio_loop,
    )
    wait_until(lambda: sum(requests(workers, name, broken) for name in others) > 1)
    assert (retiring.done(), holders(workers, broken)) == (False, {"gpu"})
    broken.release()
    assert list(retiring.result(120)) == [workers.addresses["gpu"]]
