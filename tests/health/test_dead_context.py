"""One task kills its worker's context, and only that task fails."""

import asyncio
import os

import dask
import numpy as np
import pytest
from distributed import wait

from dask_gpusetup.runtime.departure import TOPIC
from tests.harness import PRELOAD, Cluster, wait_until
from tests.health import work
from tests.health.test_several_gpus import poison
from tests.on_worker import driver_uuid


@pytest.fixture
def cluster(tmp_path):
    """A cluster on which any blame for a worker's death fails the task."""
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        Cluster(tmp_path) as started,
    ):
        yield started


def assert_guilty(future, kind=work.KernelError, cause="CUDA_ERROR_ILLEGAL_ADDRESS"):
    error = future.exception(timeout=180)
    assert type(error) is kind
    (note,) = error.__notes__
    assert "killed its worker" in note
    assert cause in note
    return note


def wait_until_whole(cluster, count):
    """Wait for the replacements of all workers that have said that they leave."""
    gone = {event["worker"] for _, event in cluster.client.get_events(TOPIC)}
    wait_until(lambda: gone.isdisjoint(cluster.scheduler.workers), "workers to leave")
    return cluster.wait_for(count)


def gpus_by_name(cluster):
    workers = cluster.scheduler.workers
    return {
        workers[w].name: uuid for w, uuid in cluster.client.run(driver_uuid).items()
    }


@pytest.mark.parametrize("threads", [1, 4])
def test_one_poisoner_among_200_tasks_fails_alone(simulate_gpus, cluster, threads):
    sim, client = simulate_gpus(3), cluster.client
    for name in "ab":
        cluster.worker("--name", name, "--nthreads", threads, *PRELOAD, nanny=True)
    cluster.wait_for(2)
    before = gpus_by_name(cluster)

    calls = [(work.healthy, seed) for seed in range(200)]
    calls.insert(100, (work.poison,))
    futures = [client.submit(*call, pure=False) for call in calls]
    note = assert_guilty(futures.pop(100))
    assert "This task killed" in note
    assert "is replaced" in note
    assert client.gather(futures) == [True] * 200

    wait_until_whole(cluster, 2)
    assert gpus_by_name(cluster) == before
    assert set(before.values()) < set(sim.uuids)
    assert not any(task.suspicious for task in cluster.scheduler.tasks.values())
    assert len(client.get_events(TOPIC)) <= (1 if threads == 1 else 2)
    for address in cluster.scheduler.workers:
        assert client.submit(work.healthy, 0, workers=address, pure=False).result()


@pytest.mark.slow
def test_host_and_spilled_results_move_and_the_rest_is_computed_again(
    simulate_gpus, cluster, tmp_path
):
    simulate_gpus(2)
    client, flags = cluster.client, (*PRELOAD, "--device-memory-limit", "2MiB")
    cluster.worker(*flags, nanny=True)
    (victim,) = cluster.wait_for(1)
    scattered = client.scatter(work.on_host(9))
    results = [
        client.submit(work.counted, tmp_path, seed, device=seed > 0)
        for seed in range(6)
    ]
    wait(results)

    def spilled(keys, dask_worker):
        return [dask_worker.data.is_spilled(key) for key in keys]

    def settled():
        found = client.run(spilled, [f.key for f in results[1:]])[victim]
        return sum(found) >= 3 and found

    is_saved = [True, *wait_until(settled, "spills")]
    assert not all(is_saved)
    peer = cluster.worker(*PRELOAD)
    cluster.wait_for(2)

    assert_guilty(client.submit(work.poison, workers=[victim]))
    for seed, value in zip([9, *range(6)], [scattered, *results], strict=True):
        host = client.submit(work.to_host, value)
        assert np.array_equal(host.result(timeout=120), work.on_host(seed))
    calls = [len((tmp_path / f"calls-{seed}").read_text()) for seed in range(6)]
    assert [count == 1 for count in calls] == is_saved
    assert peer.process.poll() is None


@pytest.mark.slow
def test_a_kernel_that_outlives_its_task_is_not_blamed_on_the_next(
    simulate_gpus, cluster
):
    simulate_gpus(1)
    client = cluster.client
    cluster.worker(*PRELOAD, nanny=True)
    cluster.wait_for(1)
    silent = client.submit(work.poison_and_return, 1)
    wait(silent)
    assert client.submit(work.healthy, 0).result(timeout=180)
    assert silent.result() == 1


@pytest.mark.slow
def test_restarts_are_bounded_and_a_reset_counts(simulate_gpus, cluster):
    simulate_gpus(1)
    env = {"DASK_GPUSETUP__HEALTH_CHECK__MAX_RESTARTS": "1"}
    command = cluster.worker(*PRELOAD, nanny=True, env=env)
    cluster.wait_for(1)
    for fate in ("is replaced", "leaves as soon as it can"):
        task = cluster.client.submit(work.reset_and_fail, pure=False)
        assert fate in assert_guilty(task, cause="been reset")
    assert "max_restarts=1 is used up" in command.failure()


@pytest.mark.parametrize(
    "nanny", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["alone", "nanny"]
)
def test_a_task_that_resets_the_context_fails_though_it_returns(
    simulate_gpus, cluster, nanny
):
    simulate_gpus(2)
    client = cluster.client
    for _ in "ab":
        cluster.worker(*PRELOAD, nanny=nanny)
    cluster.wait_for(2)
    assert_guilty(client.submit(work.reset), RuntimeError, "been reset")
    assert all(client.gather(client.map(work.healthy, range(10))))


@pytest.mark.slow
def test_a_reset_between_tasks_is_blamed_on_none(simulate_gpus, cluster):
    simulate_gpus(2)
    client = cluster.client
    command = cluster.worker(*PRELOAD)
    (victim,) = cluster.wait_for(1)
    peer = cluster.worker(*PRELOAD)
    cluster.wait_for(2)
    client.run(work.reset, workers=[victim])
    task = client.submit(os.getpid, workers=[victim], allow_other_workers=True)
    assert task.result(timeout=60) == peer.process.pid
    assert "has been reset" in command.failure()


def test_without_a_nanny_the_command_fails_and_costs_no_second_worker(
    simulate_gpus, cluster
):
    simulate_gpus(2)
    commands, client = [cluster.worker(*PRELOAD) for _ in "ab"], cluster.client
    cluster.wait_for(2)
    assert all(client.gather(client.map(work.healthy, range(10))))
    assert_guilty(client.submit(work.poison))
    (ended,) = wait_until(lambda: [c for c in commands if c.process.poll()], "an exit")
    assert "has died of CUDA_ERROR_ILLEGAL_ADDRESS" in ended.failure()
    assert all(client.gather(client.map(work.healthy, range(10, 20))))


@pytest.mark.slow
def test_a_guilty_task_that_never_ends_fails_all_the_same(simulate_gpus, cluster):
    simulate_gpus(1)
    cluster.worker(*PRELOAD, nanny=True)
    cluster.wait_for(1)
    assert_guilty(cluster.client.submit(work.poison_and_carry_on), RuntimeError)
    wait_until_whole(cluster, 1)


def test_an_ordinary_error_is_left_as_it_is_and_voids_no_capture(
    simulate_gpus, cluster, tmp_path
):
    def capture():
        work.use_gpu()
        cu, ok = work.cu, work.ok
        stream = ok(cu.cuStreamCreate(0))
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        ok(cu.cuStreamBeginCapture(stream, mode))
        (tmp_path / "capturing").touch()
        pid = work.wait_for_file(tmp_path / "go on")
        ok(cu.cuStreamEndCapture(stream))
        return pid

    simulate_gpus(1)
    client = cluster.client
    command = cluster.worker(*PRELOAD, "--nthreads", "2")
    cluster.wait_for(1)
    capturing = client.submit(capture)
    wait_until((tmp_path / "capturing").exists)
    error = client.submit(divmod, 1, 0).exception()
    assert type(error) is ZeroDivisionError
    assert not hasattr(error, "__notes__")
    (tmp_path / "go on").touch()
    assert capturing.result() == command.process.pid


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["default", "no-spill"])
def test_a_peer_that_fetches_from_a_dead_context_fails_no_task(
    simulate_gpus, cluster, tmp_path, profile
):
    simulate_gpus(2)
    client, env = cluster.client, {"DASK_GPUSETUP__PROFILE": profile}
    cluster.worker(*PRELOAD, env=env)
    (victim,) = cluster.wait_for(1)
    array = client.submit(work.counted, tmp_path, 0, device=True)
    wait(array)
    command = cluster.worker(*PRELOAD, env=env)
    (peer,) = set(cluster.wait_for(2)) - {victim}

    # The copy for the peer is the first call to meet the error.
    client.run(work.poison_and_return, None, workers=[victim])
    fetched = client.submit(work.to_host, array, workers=[peer])
    assert np.array_equal(fetched.result(timeout=60), work.on_host(0))
    assert (tmp_path / "calls-0").read_text() == ".."
    assert "during execution of task" not in command.output


def switch_watch(action, dask_worker):
    getattr(dask_worker.periodic_callbacks["gpusetup-context"], action)()


def has_failed_to_fetch(dask_worker):
    return any(entry[0] == "gather-dep-failed" for entry in dask_worker.state.log)


@pytest.mark.slow
def test_a_failed_fetch_does_not_void_the_run_that_replaces_the_result(
    simulate_gpus, cluster, tmp_path
):
    simulate_gpus(2)
    client, env = cluster.client, {"DASK_GPUSETUP__PROFILE": "no-spill"}
    cluster.worker(*PRELOAD, env=env)
    (victim,) = cluster.wait_for(1)
    array = client.submit(work.counted, tmp_path, 0, device=True)
    unpicklable = client.submit(lambda: (n for n in "abc"))
    with pytest.raises(TypeError, match="Could not serialize"):
        unpicklable.result()
    del unpicklable
    wait(array)
    cluster.worker(*PRELOAD, env=env)
    (peer,) = set(cluster.wait_for(2)) - {victim}

    # A failure that the peer reports arrives late: just before its next result.
    handlers, late = cluster.scheduler.stream_handlers, []
    erred, finished = handlers["task-erred"], handlers["task-finished"]

    def finish(**message):
        while late:
            erred(**late.pop())
        finished(**message)

    handlers["task-erred"] = lambda **message: late.append(message)
    handlers["task-finished"] = finish
    client.run(switch_watch, "stop", workers=[victim])
    client.run(work.poison_and_return, None, workers=[victim])
    fetched = client.submit(work.to_host, array, workers=[peer])
    wait_until(lambda: client.run(has_failed_to_fetch, workers=[peer])[peer])
    client.run(switch_watch, "start", workers=[victim])
    assert np.array_equal(fetched.result(timeout=60), work.on_host(0))
    assert (tmp_path / "calls-0").read_text() == ".."


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Worker .*:UserWarning")
def test_two_workers_that_cannot_be_replaced_do_not_count_on_each_other(
    simulate_gpus, cluster
):
    simulate_gpus(2)
    client, scheduler = cluster.client, cluster.scheduler
    commands = [cluster.worker(*PRELOAD) for _ in "ab"]
    cluster.wait_for(2)
    kept = client.scatter(work.on_host(0), broadcast=True)
    change = scheduler.stream_handlers["worker-status-change"]

    async def change_late(**message):
        # Their questions take other connections, and overtake this message.
        await asyncio.sleep(2 * (message["status"] != "running"))
        change(**message)

    scheduler.stream_handlers["worker-status-change"] = change_late
    client.run(work.poison_and_return, None)
    wait_until(lambda: any(c.process.poll() for c in commands), "one to leave")
    assert client.submit(len, kept).result(timeout=60) == 2**20
    assert sum(c.process.poll() is None for c in commands) == 1


@pytest.mark.slow
def test_a_worker_that_is_closed_while_it_recovers_ends_quietly(simulate_gpus, cluster):
    simulate_gpus(1)
    command = cluster.worker(*PRELOAD, nanny=True)
    [address] = cluster.wait_for(1)
    # The worker asks for its own event until it gets it, and so stays in recovery.
    asked = []
    cluster.scheduler.handlers["events"] = lambda topic: asked.append(topic)
    cluster.client.run(poison, 0)
    wait_until(lambda: asked, "the recovery")
    cluster.client.sync(cluster.scheduler.remove_worker, address, stimulus_id="test")
    assert command.process.wait(90) == 0
    assert "Recovery" not in command.output
    assert "without handing its results on" not in command.output


@pytest.mark.slow
def test_a_worker_leaves_even_if_the_scheduler_refuses_its_questions(
    simulate_gpus, cluster
):
    simulate_gpus(1)
    command = cluster.worker(*PRELOAD)
    cluster.wait_for(1)
    cluster.scheduler.blocked_handlers = ["ncores_running"]
    cluster.client.run(poison, 0)
    assert "has died of CUDA_ERROR_ILLEGAL_ADDRESS" in command.failure()
