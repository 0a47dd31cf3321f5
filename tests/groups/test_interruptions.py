"""Scaling that is called off, fails halfway, or meets a restart or a retirement."""

import time
import uuid

import pytest
from distributed import Event, get_worker, worker_client
from distributed.core import Status

from dask_gpusetup import GPUSetup, WorkerGroup, worker_groups
from dask_gpusetup.scheduling.groups import scaler
from dask_gpusetup.scheduling.plugin import NAME
from dask_gpusetup.scheduling.plugin.messages import Retired
from tests.groups.work import GPU, QUICKLY, decisions, group_name, hold, jobs
from tests.harness import wait_until

HALF = {"GPU": 0.5}
PATIENCE = 40


def _parent():
    Event("go").wait()
    with worker_client() as client:
        return client.submit(group_name, resources=HALF, pure=False).result()


def _is_executing(scheduler):
    return any(worker.executing for worker in list(scheduler.workers.values()))


@pytest.fixture(autouse=True)
def _let_tasks_end(client):
    yield
    Event("go").set()


def test_a_drain_is_called_off_when_the_worker_is_wanted_again(threads, client):
    gpu = worker_groups(threads).add(WorkerGroup("gpu", count=1, resources=GPU))
    first, parent = gpu.workers, client.submit(_parent, resources=HALF)
    wait_until(lambda: _is_executing(threads.scheduler))
    gpu.scale(0)
    wait_until(lambda: not threads.scheduler.running)
    gpu.scale(1)
    Event("go").set()
    assert (parent.result(timeout=PATIENCE), gpu.workers) == ("gpu", first)


def test_a_draining_worker_hands_back_what_it_has_not_begun(threads, client):
    scheduler, groups = threads.scheduler, worker_groups(threads)
    scheduler.periodic_callbacks["stealing"].stop()
    scheduler.extensions.pop("stealing")
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    held = client.submit(hold, resources=GPU)
    wait_until(lambda: _is_executing(scheduler))
    behind = client.submit(group_name, resources=GPU)
    wait_until(lambda: len(client.processing()[gpu.workers[0]]) == 2)
    groups.add(WorkerGroup("other", count=1, resources=GPU))
    gpu.scale(0)
    assert (behind.result(timeout=PATIENCE), held.status) == ("other", "pending")


def test_a_draining_worker_that_reports_in_as_running_gets_no_task(threads, client):
    scheduler = threads.scheduler
    gpu = worker_groups(threads).add(WorkerGroup("gpu", count=1, resources=GPU))
    (address,), held = gpu.workers, client.submit(hold, resources=GPU)
    wait_until(lambda: _is_executing(scheduler))
    gpu.scale(0)
    wait_until(lambda: not scheduler.running)
    later = client.submit(group_name, resources=HALF)
    wait_until(lambda: later.key in scheduler.tasks)

    async def report_in():
        scheduler.handle_worker_status_change("running", address, "crossed")
        return scheduler.tasks[later.key].state

    assert (threads.sync(report_in), held.status) == ("no-worker", "pending")


def test_a_worker_for_which_a_task_is_being_stolen_is_not_idle(
    threads, client, monkeypatch
):
    scheduler, groups = threads.scheduler, worker_groups(threads)
    scheduler.periodic_callbacks["stealing"].stop()  # It might ask for the held task.
    groups.add(WorkerGroup("busy", count=1, resources=GPU))
    held = client.submit(hold, resources=GPU)
    wait_until(lambda: _is_executing(scheduler))
    behind = client.submit(group_name, resources=GPU)
    wait_until(lambda: sum(map(len, client.processing().values())) == 2)
    confirm, replies = scheduler.stream_handlers["steal-response"], []
    monkeypatch.setitem(
        scheduler.stream_handlers, "steal-response", lambda **r: replies.append(r)
    )
    thief = groups.add(WorkerGroup("thief", count=1, resources=GPU))
    wait_until(lambda: any(reply["key"] == behind.key for reply in replies))

    request = {"jobs": list(thief._scaler.jobs), "most": 1, "drain": False}
    retire = threads.scheduler_comm.gpusetup_retire
    assert not Retired(*threads.sync(retire, **request, seconds=60)).jobs
    for reply in replies:
        threads.loop.add_callback(confirm, **reply)
    assert (behind.result(timeout=PATIENCE), held.status) == ("thief", "pending")


def test_a_drain_holds_up_no_other_step_of_its_group(threads, client):
    gpu = worker_groups(threads).add(WorkerGroup("gpu", count=2, resources=GPU))
    held = [
        client.submit(hold, event=event, workers=[worker])
        for event, worker in zip(["go", "second"], gpu.workers, strict=True)
    ]
    worker_groups(threads).add(WorkerGroup("cpu", count=1))
    wait_until(lambda: sum(map(len, client.processing().values())) == 2)
    gpu.scale(1)
    wait_until(lambda: len(threads.scheduler.running) == 2)
    gpu.scale(0)
    try:
        wait_until(lambda: len(threads.scheduler.running) == 1, timeout=PATIENCE)
    finally:
        Event("second").set()
        Event("go").set()
    del held


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
def test_after_an_error_in_a_retirement_the_workers_go_on(
    threads, client, monkeypatch, is_busy
):
    scheduler, groups = threads.scheduler, worker_groups(threads)
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    groups.add(WorkerGroup("cpu", count=1))
    first, unique = gpu.workers, client.submit(uuid.uuid4, resources=GPU)
    value, errors = unique.result(), []

    async def fail(*args, **kwargs):
        errors.append(gpu.scale(1))
        raise OSError("halfway")

    with monkeypatch.context() as broken:
        broken.setattr(scheduler, "_track_retire_worker", fail)
        held = is_busy and client.submit(hold, resources=GPU)
        wait_until(lambda: _is_executing(scheduler) == is_busy)
        gpu.scale(0)
        wait_until(lambda: errors or len(scheduler.running) == 1)
        Event("go").set()
        wait_until(lambda: errors)
    assert client.submit(group_name, resources=GPU).result(timeout=PATIENCE) == "gpu"
    assert (gpu.workers, unique.result()) == (first, value)
    del held


def test_a_drain_ends_with_the_plugin_or_the_group(threads, client, monkeypatch):
    scheduler, groups = threads.scheduler, worker_groups(threads)
    monkeypatch.setattr(scaler, "_LEASE_SECONDS", 0)
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    held = client.submit(hold, resources=GPU)
    wait_until(lambda: _is_executing(scheduler))
    (worker,) = gpu._scaler.launcher.jobs.values()

    def fall_silent_in_a_drain():
        gpu._scaler.__dict__.pop("scale_to", None)
        gpu.scale(0)
        wait_until(lambda: worker.status is Status.closing_gracefully)
        gpu._scaler.scale_to = lambda *args: None

    fall_silent_in_a_drain()
    wait_until(lambda: scheduler.running, "the drain to lapse", PATIENCE)
    monkeypatch.setattr(scaler, "_LEASE_SECONDS", 3600)
    fall_silent_in_a_drain()
    client.unregister_scheduler_plugin(NAME)
    wait_until(lambda: scheduler.running, "the drain to be undone", PATIENCE)
    assert held.status == "pending"


@pytest.mark.parametrize(
    "setup", [None, GPUSetup.from_profile("cpu")], ids=["threads", "nannies"]
)
def test_a_restart_returns_under_an_adaptive_group(threads, client, setup):
    cpu = worker_groups(threads).add(WorkerGroup("cpu", setup))
    cpu.adapt(maximum=1, **QUICKLY)
    kept = client.submit(group_name)
    assert kept.result() == "cpu"
    client.restart(timeout=3 * PATIENCE if setup else PATIENCE)
    wait_until(lambda: not jobs(cpu), "the needless worker to go")
    assert cpu.error is None


def test_a_worker_that_joins_as_its_job_is_ended_gets_nothing(threads, client):
    groups = worker_groups(threads)
    cpu = groups.add(WorkerGroup("cpu"))
    launcher = cpu._scaler.launcher
    name = f"{launcher.prefix}0"
    cancel = threads.scheduler_comm.gpusetup_cancel
    assert threads.sync(cancel, jobs=[name], seconds=3600) == (name,)
    threads.sync(launcher.start, 1)
    wait_until(
        lambda: (
            name in launcher.jobs
            and launcher.jobs[name].status is Status.closing_gracefully
        )
    )
    # It has joined, so it can only be retired now.
    assert not threads.sync(cancel, jobs=[name], seconds=3600)


def _close_own_worker():
    worker = get_worker()
    worker.loop.call_later(0.1, worker.close)


def _die():
    get_worker().loop.add_callback(get_worker().batched_stream.comm.abort)
    time.sleep(0.5)


@pytest.mark.parametrize("how", ["retired", "after a task", "with a task", "unasked"])
def test_only_a_worker_that_ends_unasked_and_unused_has_failed_to_start(
    threads, client, warned, monkeypatch, how
):
    monkeypatch.setattr(scaler, "_PROOF_SECONDS", 3600)
    threads.scheduler.allowed_failures = 0
    groups = worker_groups(threads)
    cpu = groups.add(WorkerGroup("cpu", count=4 if how == "retired" else 1))
    cpu.adapt(jobs(cpu), jobs(cpu), **QUICKLY)
    decisions(groups, 1)
    first = set(cpu._scaler.jobs)
    if how == "retired":
        assert len(client.retire_workers(cpu.workers)) == 4
    elif how == "unasked":
        threads.sync(cpu._scaler.launcher.jobs[min(first)].close)
    else:
        client.submit(_die if how == "with a task" else _close_own_worker).exception()
    wait_until(lambda: first.isdisjoint(list(cpu._scaler.jobs)))
    assert (cpu.error is not None) == (how == "unasked")
    assert wait_until(warned) if how == "unasked" else not warned()


def test_a_job_whose_worker_never_returns_is_replaced(threads, client, monkeypatch):
    cpu = worker_groups(threads).add(WorkerGroup("cpu", count=1))
    cpu.adapt(1, 1, **QUICKLY)
    assert client.submit(group_name, 1).result() == "cpu"
    decisions(worker_groups(threads), 1)

    async def cannot_tell(absent):  # as on a batch system whose queue is not known
        return {}

    monkeypatch.setattr(cpu._scaler.launcher, "ended", cannot_tell)
    monkeypatch.setattr(scaler, "_RETURN_SECONDS", 0.5)
    threads.sync(next(iter(cpu._scaler.launcher.jobs.values())).close)
    assert client.submit(group_name, 2).result(timeout=PATIENCE) == "cpu"
