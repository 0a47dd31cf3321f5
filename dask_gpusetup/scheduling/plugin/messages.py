"""What the worker groups and the scheduler plugin tell each other."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

#: The resource of a worker that runs no task, and only keeps the results of others.
KEEPER = "GPUSETUP-KEEPER"
#: How many tasks of one kind a worker of each group can run at once.
Capacity = tuple[int, ...]


class GroupOffer(NamedTuple):
    """The workers that a group can start."""

    name: str
    #: The start of each worker's name.
    prefix: str
    threads: int
    #: The resources of each kind of worker. A host's GPUs may differ.
    kinds: Sequence[dict[str, float]]
    #: Whether the workers will have a GPU whose tags are not known yet.
    unknown_gpu: bool
    #: Whether `kinds` is known, rather than a guess that a first worker corrects.
    certain: bool
    #: Why the group will start no further worker, or "" if it would.
    obstacle: str = ""


class TaskCount(NamedTuple):
    """Ready or running tasks of one capacity, less those that run outside groups."""

    capacity: Capacity
    number: int
    #: Whether some of them have no present worker that could run them.
    stuck: bool = False
    #: Whether a worker without a GPU, outside the groups, takes them.
    has_cpu_worker: bool = False


class WorkerLoad(NamedTuple):
    name: str
    running: bool
    draining: bool
    tasks: int
    nbytes: int
    #: The UUIDs of its GPUs.
    gpus: Sequence[str] = ()
    #: Whether it uses next to no processor and no GPU, whatever tasks it has.
    is_asleep: bool = False


class Survey(NamedTuple):
    tasks: list[TaskCount]
    #: Each group's workers, in the order of the offers.
    workers: list[list[WorkerLoad]]
    #: The names of workers that, since the last survey, have proved to start properly.
    started: list[str]
    #: The names of the workers for whose return a restart is waiting.
    awaited: list[str]


class Retired(NamedTuple):
    jobs: list[str]
    #: Why a job that should go has to stay, or "".
    obstacle: str


def job_of(worker: str, jobs: Container[str]) -> str | None:
    """Return a worker's job, which has its name, or that name without the number."""
    if worker in jobs:
        return worker
    job = worker.rpartition("-")[0]
    return job if job in jobs else None
