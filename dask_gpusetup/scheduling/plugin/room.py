"""Choose the workers that can go: those whose results fit on the workers that stay."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import dask
from dask.utils import format_bytes
from distributed.scheduler import Scheduler, WorkerState

from dask_gpusetup.scheduling.plugin import NAME
from dask_gpusetup.scheduling.plugin.messages import KEEPER

#: The workers of each job, by the job's name.
Jobs = Mapping[str, list[WorkerState]]

_NO_LIMIT = 2**62


class Choice(NamedTuple):
    jobs: Jobs
    #: Why too few jobs were chosen, or "" if that is no surprise.
    obstacle: str


def choose_leaving(scheduler: Scheduler, jobs: Jobs, most: int, must: bool) -> Choice:
    """Choose up to ``most`` jobs to retire, in the order of ``jobs``.

    Too little room is always given as an obstacle. Other causes are only with ``must``.
    """
    free = [worker for job in jobs.values() for worker in job]
    for name, plugin in list(scheduler.plugins.items()):
        if name != NAME:  # Our own plugin would veto every worker of a group.
            free = plugin.valid_workers_downscaling(scheduler, free)
    may_go = {worker for worker in free if not worker.actors}

    staying = set(scheduler.running)
    staying_cpu = {worker for worker in staying if "GPU" not in worker.resources}
    host_room, device_room = _room(staying)
    leaving: dict[str, list[WorkerState]] = {}
    obstacle = ""
    for name, job in jobs.items():
        if len(leaving) >= most:
            break
        if not may_go.issuperset(job):
            if must:
                obstacle = "it holds an actor, or a scheduler plugin keeps it"
            continue
        own = staying.intersection(job)
        # A CPU worker stays rather than leave its results to tie up a GPU.
        has_gpu = any("GPU" in worker.resources for worker in job)
        receivers = (staying if has_gpu else staying_cpu) - own
        if not receivers and any(worker.has_what for worker in job):
            if must:
                other = "other worker" if has_gpu else "other worker without a GPU"
                obstacle = f"no {other} can take its results"
            continue
        moving, on_device = _to_move(job, receivers)
        own_host, own_device = _room(own)
        host = max(0, host_room - own_host)
        to_device = min(on_device, max(0, device_room - own_device))
        if moving > host + to_device:
            obstacle = (
                f"its results take {format_bytes(moving)}, and the other workers have "
                f"room for {format_bytes(host + to_device)}"
            )
            continue
        host_room -= own_host + moving - to_device
        device_room -= own_device + to_device
        staying -= own
        staying_cpu -= own
        leaving[name] = job
    return Choice(leaving, obstacle if len(leaving) < most else "")


def _to_move(
    job: Iterable[WorkerState], receivers: set[WorkerState]
) -> tuple[int, int]:
    """Return the bytes that only this job has, and how many of them are device data."""
    total = device = 0
    for worker in job:
        nbytes = sum(
            task.get_nbytes()
            for task in worker.has_what
            if receivers.isdisjoint(task.who_has or ())
        )
        total += nbytes
        # The scheduler does not know which results are device data, only how much is.
        device += min(nbytes, sum(_device_data(worker).values()))
    return total, device


def _room(workers: Collection[WorkerState]) -> tuple[int, int]:
    """Return how many more bytes these workers can hold unspilled: host, device."""
    usable = dask.config.get("distributed.worker.memory.target") or 0.6
    host = device = 0
    for worker in workers:
        on_device = _device_data(worker).get("device", 0)
        on_disk = worker.metrics.get("spilled_bytes", {}).get("memory", 0)
        in_memory = max(0, worker.nbytes - on_device - on_disk)
        # A keeper runs no task that spilling to disk could hold up.
        limit = 0 if KEEPER in worker.resources else int(worker.memory_limit * usable)
        host += max(0, (limit or _NO_LIMIT) - in_memory)
        device += max(0, _device_limit(worker) - on_device)
    return host, device


def _device_limit(worker: WorkerState) -> int:
    """Return how much device data a worker may hold: its own figure, or its slot."""
    limit = (worker.metrics.get("gpusetup") or {}).get("limit")
    return int(worker.resources.get("GPU-MEMORY", 0) if limit is None else limit)


def _device_data(worker: WorkerState) -> Mapping[str, int]:
    """Return the bytes of a worker's device data in each tier, from its heartbeat."""
    return (worker.metrics.get("gpusetup") or {}).get("memory") or {}
