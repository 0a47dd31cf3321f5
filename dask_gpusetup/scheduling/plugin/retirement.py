"""Let workers go without losing a result or running a task twice."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from distributed.core import Status
from distributed.scheduler import Scheduler, WorkerState

from dask_gpusetup.compat import private
from dask_gpusetup.scheduling.plugin import NAME

# Dask's default spill target: results are moved only to where they stay in memory.
_USABLE_MEMORY = 0.6


async def retire(
    scheduler: Scheduler, jobs: Sequence[Sequence[str]], most: int, drain: bool
) -> list[str]:
    """Retire up to ``most`` jobs, each a list of addresses. Return those that went.

    A job goes whole or stays whole. A busy one stays, unless ``drain`` is set: then it
    finishes the tasks that it has begun, and the rest go to other workers.
    """
    present = [
        [scheduler.workers[a] for a in job if a in scheduler.workers] for job in jobs
    ]
    drained = _choose_leaving(scheduler, present, most, busy_too=True) if drain else []
    await asyncio.gather(*(_drain(scheduler, worker) for worker in drained))
    # Hold Dask's lock, so that no task arrives between choosing and retiring.
    async with private(scheduler, "_replica_lock")("retire-workers"):
        if drain:
            present = [job for job in present if set(job) <= set(drained)]
        leaving = _choose_leaving(scheduler, present, most, drained=drained)
        addresses = [worker.address for worker in leaving]
        gone = addresses and await scheduler.retire_workers(
            addresses, close_workers=True
        )
    for worker in drained:
        _send_status(scheduler, worker, Status.running)
    return list(gone)


def _choose_leaving(
    scheduler: Scheduler,
    jobs: Sequence[list[WorkerState]],
    most: int,
    busy_too: bool = False,
    drained: Sequence[WorkerState] = (),
) -> list[WorkerState]:
    free = [
        worker
        for job in jobs
        for worker in job
        if worker in drained
        or (
            worker.status in (Status.running, Status.paused)
            and (busy_too or not worker.processing)
        )
    ]
    for name, plugin in list(scheduler.plugins.items()):
        if name != NAME:  # Our own plugin would veto every worker of a group.
            free = plugin.valid_workers_downscaling(scheduler, free)
    may_go = {worker for worker in free if not worker.actors}

    staying = set(scheduler.running)
    staying_cpu = {worker for worker in staying if "GPU" not in worker.resources}
    room = sum(map(_room, staying))
    leaving: list[WorkerState] = []
    for job in jobs:
        if not (most and job and may_go.issuperset(job)):
            continue
        own = staying.intersection(job)
        # Move no result from a CPU worker to a GPU worker: it would keep that GPU.
        has_gpu = any("GPU" in worker.resources for worker in job)
        receivers = (staying if has_gpu else staying_cpu) - own
        left = _left_after_moving(job, receivers, room - sum(map(_room, own)))
        if left is not None:
            most, room = most - 1, left
            staying -= own
            staying_cpu -= own
            leaving += job
    return leaving


def _left_after_moving(
    job: list[WorkerState], receivers: set[WorkerState], room: int
) -> int | None:
    """Return what is left of ``room`` after the job's results move, if they fit."""
    for worker in job:
        for task in worker.has_what:
            if receivers.isdisjoint(task.who_has or ()):
                room -= task.get_nbytes()
                if room < 0 or not receivers:
                    return None
    return room


def _room(worker: WorkerState) -> int:
    limit = int(worker.memory_limit * _USABLE_MEMORY) or 2**62
    return max(0, limit - worker.nbytes)


async def _drain(scheduler: Scheduler, worker: WorkerState) -> None:
    scheduler.handle_worker_status_change(
        Status.closing_gracefully, worker, f"gpusetup-drain-{time.time()}"
    )
    _send_status(scheduler, worker, Status.closing_gracefully)
    # Only heartbeats say what a worker is running, and one may cross our message.
    quiet_beats, last_beat = 0, worker.last_seen
    while quiet_beats < 2 and worker.processing and worker.status != Status.closed:
        await asyncio.sleep(0.1)
        if worker.last_seen != last_beat:
            last_beat = worker.last_seen
            quiet_beats = 0 if worker.executing else quiet_beats + 1


def _send_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    if worker.address in scheduler.workers:
        message = {"op": "worker-status-change", "status": status.name}
        stimulus = {"stimulus_id": f"gpusetup-drain-{time.time()}"}
        scheduler.worker_send(worker.address, message | stimulus)
