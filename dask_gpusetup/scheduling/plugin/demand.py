"""A running count of the tasks that are ready, by which worker groups could run them.

It is updated as tasks change state, so a scaling decision never visits the tasks. Tasks
are counted by *capacity*: how many a worker of each group can run at once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from distributed.core import Status
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_gpusetup.scheduling.plugin.messages import (
    KEEPER,
    Capacity,
    GroupOffer,
    TaskCount,
    WorkerLoad,
)

#: The resources that a task asks for, by name and amount.
ResourceRequest = tuple[tuple[str, float], ...]
#: A task's request, and whether the task is stuck: no present worker can run it.
_Entry = tuple[ResourceRequest | None, bool]

_READY = frozenset({"no-worker", "queued", "processing"})
_AWAKE_PERCENT = 25


def request_of(task: TaskState) -> ResourceRequest | None:
    """Return the resources that a task needs, or ``None`` if it names its workers."""
    if task.loose_restrictions:
        return ()
    if task.worker_restrictions or task.host_restrictions:
        return None
    resources = task.resource_restrictions
    return tuple(resources.items()) if resources else ()


def at_once(request: ResourceRequest, has: Mapping[str, float], threads: int) -> int:
    """Return how many such tasks a worker with these resources can run side by side."""
    for name, amount in request:
        if name not in has:
            return 0
        if has[name] < amount * threads:
            threads = int(has[name] / amount)
    return threads


def takes_any_task(has: Mapping[str, float], reserved: frozenset[str]) -> bool:
    """Return whether a worker with these resources runs tasks that ask for none."""
    return KEEPER not in has and reserved.isdisjoint(has)


def _gpus(worker: WorkerState) -> list[str]:
    beat = worker.metrics.get("gpusetup") or {}
    return [gpu["uuid"] for gpu in beat.get("gpus") or [beat.get("gpu")] if gpu]


def _is_asleep(worker: WorkerState) -> bool:
    gpu = worker.metrics.get("gpu_utilization") or 0
    return bool(max(gpu, worker.metrics.get("cpu", 100)) < _AWAKE_PERCENT)


class Supply:
    """The threads and resources of a group's workers: as announced, then as seen."""

    def __init__(self, offer: GroupOffer) -> None:
        self.offer = offer
        self.threads = offer.threads
        self.kinds = list(offer.kinds)
        self.unknown_gpu = offer.unknown_gpu
        self._guessed = not offer.certain

    def learn(self, worker: WorkerState) -> bool:
        """Record a worker of the group. Return True if anything changed."""
        if self._guessed:
            self.kinds, self._guessed, self.unknown_gpu = [], False, False
        elif worker.resources in self.kinds and worker.nthreads <= self.threads:
            return False
        if worker.resources not in self.kinds:
            self.kinds.append(dict(worker.resources))
        self.threads = max(self.threads, worker.nthreads)
        return True

    def at_once(self, request: ResourceRequest, reserved: frozenset[str]) -> int:
        kinds = self.kinds
        if not request:
            kinds = [kind for kind in kinds if takes_any_task(kind, reserved)]
        elif self.unknown_gpu:  # Assume that the GPU will have the tags asked for.
            tags = {name: n for name, n in request if name.startswith("GPU-")}
            kinds = [tags | kind for kind in kinds]
        return max((at_once(request, kind, self.threads) for kind in kinds), default=0)


class Demand:
    """Counts the ready tasks that have restrictions, while there are groups."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.supplies: list[Supply] = []
        #: Workers with one of these resources take no unrestricted task.
        self.reserved: frozenset[str] = frozenset()
        self._tasks: dict[Any, _Entry] = {}
        self._by_request: Counter[_Entry] = Counter()
        self._by_capacity: Counter[tuple[Capacity, bool]] = Counter()
        self._capacities: dict[ResourceRequest | None, Capacity] = {}

    def set_offers(self, offers: Sequence[GroupOffer]) -> bool:
        """Record the groups. Return True if they differ, or one can no longer grow."""
        known = {supply.offer.prefix: supply for supply in self.supplies}
        changed = list(known) != [offer.prefix for offer in offers]
        if changed:
            self.supplies = [known.get(o.prefix) or Supply(o) for o in offers]
            self.recount()
        for supply, offer in zip(self.supplies, offers, strict=True):
            changed |= bool(offer.obstacle and not supply.offer.obstacle)
            supply.offer = offer
        return changed

    def recount(self) -> None:
        self._tasks.clear()
        self._by_request.clear()
        self.regroup()
        for task in self.scheduler.tasks.values() if self.supplies else ():
            self.transition(task.key, task.state)

    def regroup(self) -> None:
        """Sort the counts by capacity again, after the groups' supply has changed."""
        self._capacities.clear()
        self._by_capacity.clear()
        for (request, stuck), count in self._by_request.items():
            self._by_capacity[self._capacity(request), stuck] += count

    def _capacity(self, request: ResourceRequest | None) -> Capacity:
        if (found := self._capacities.get(request)) is None:
            found = self._capacities[request] = tuple(
                0 if request is None else supply.at_once(request, self.reserved)
                for supply in self.supplies
            )
        return found

    def transition(self, key: Any, finish: str) -> None:
        if entry := self._tasks.pop(key, None):
            self._count(entry, -1)
        if finish in _READY and (asked := request_of(self.scheduler.tasks[key])) != ():
            self._tasks[key] = entry = (asked, finish == "no-worker")
            self._count(entry, 1)

    def _count(self, entry: _Entry, change: int) -> None:
        request, stuck = entry
        self._by_capacity[self._capacity(request), stuck] += change
        self._by_request[entry] += change
        if not self._by_request[entry]:
            del self._by_request[entry], self._capacities[request]

    def survey(
        self, draining: Container[WorkerState]
    ) -> tuple[list[TaskCount], list[list[WorkerLoad]]]:
        """Return the ready tasks that are left for groups, and each group's workers."""
        members, others = self._sort_workers(draining)
        scheduler = self.scheduler
        ready = len(scheduler.queued) + len(scheduler.unrunnable)
        ready += sum(len(worker.processing) for worker in scheduler.workers.values())
        counts = Counter({self._capacity(()): ready - len(self._tasks)})
        stuck = set()
        for (capacity, is_stuck), count in self._by_capacity.items():
            counts[capacity] += count
            if is_stuck and count:
                stuck.add(capacity)

        has_cpu_worker: set[Capacity] = set()
        # Most workers are alike and run the same kinds of task.
        alike = Counter(
            (
                tuple(w.resources.items()),
                tuple(map(request_of, islice(w.processing, w.nthreads))),
            )
            for w in others
        )
        for (items, requests), workers in alike.items():
            resources = dict(items)
            running = self._side_by_side(requests, resources)
            for capacity, count in running.items():
                counts[capacity] -= count * workers
            if "GPU" not in resources:
                has_cpu_worker.update(running)
        tasks = [
            TaskCount(capacity, count, capacity in stuck, capacity in has_cpu_worker)
            for capacity, count in counts.items()
            if count > 0 and any(capacity)
        ]
        return tasks, members

    def _sort_workers(
        self, draining: Container[WorkerState]
    ) -> tuple[list[list[WorkerLoad]], list[WorkerState]]:
        """Return the workers of each group, and those of no group."""
        members: list[list[WorkerLoad]] = [[] for _ in self.supplies]
        others, changed = [], False
        for w in self.scheduler.workers.values():
            name, running = str(w.name), w.status is Status.running
            for supply, group in zip(self.supplies, members, strict=True):
                if name.startswith(supply.offer.prefix):
                    load = len(w.processing), w.nbytes, _gpus(w), _is_asleep(w)
                    group.append(WorkerLoad(name, running, w in draining, *load))
                    changed |= supply.learn(w)
                    break
            else:
                others.append(w)
        if changed:
            self.regroup()
        return members, others

    def _side_by_side(
        self, requests: Iterable[ResourceRequest | None], resources: Mapping[str, float]
    ) -> dict[Capacity, int]:
        """Count as many of a worker's tasks as its resources let it run at once."""
        running = {self._capacity(()): 0} if self.reserved.isdisjoint(resources) else {}
        left = dict(resources)
        for request in requests:
            if at_once(request or (), left, 1):
                for name, amount in request or ():
                    left[name] -= amount
                capacity = self._capacity(request)
                running[capacity] = running.get(capacity, 0) + 1
        return running
