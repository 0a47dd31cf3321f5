"""A running count of the tasks that could run now, by who could run them.

It is kept up as tasks change state, so a scaling decision never visits the tasks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from distributed.core import Status

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, TaskState, WorkerState

#: The resources that a task asks for, by name and amount.
Ask = tuple[tuple[str, float], ...]
#: How many such tasks one worker of each group can run at once.
Fit = tuple[int, ...]

READY = frozenset({"no-worker", "queued", "processing"})


def ask_of(task: TaskState) -> Ask | None:
    """What a new worker would need for the task. ``None`` if it names its workers."""
    if task.loose_restrictions:
        return ()
    if task.worker_restrictions or task.host_restrictions:
        return None
    resources = task.resource_restrictions
    return tuple(resources.items()) if resources else ()


def at_once(ask: Ask, resources: Mapping[str, float], threads: int) -> int:
    """How many tasks with this ask a worker can run side by side."""
    for name, amount in ask:
        if name not in resources:
            return 0
        if resources[name] < amount * threads:
            threads = int(resources[name] / amount)
    return threads


class Supply:
    """What one group's workers have, or are expected to have before any has joined."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.name: str = description["name"]
        self.prefix: str = description["prefix"]
        self.threads: int = description["threads"]
        self.kinds: list[dict[str, float]] = list(description["kinds"])
        #: Whether the workers will have a GPU of which nothing more is known.
        self.unknown_gpu: bool = description["unknown_gpu"]
        #: Why the group will start no further worker, or "" if it would.
        self.obstacle = ""
        self._guessed = not description["certain"]

    def learn(self, worker: WorkerState) -> bool:
        """Take note of a worker of the group. Whether that was news."""
        if self._guessed:
            self.kinds, self._guessed, self.unknown_gpu = [], False, False
        elif worker.resources in self.kinds and worker.nthreads <= self.threads:
            return False
        if worker.resources not in self.kinds:
            self.kinds.append(dict(worker.resources))
        self.threads = max(self.threads, worker.nthreads)
        return True

    def at_once(self, ask: Ask, reserved: frozenset[str]) -> int:
        kinds = self.kinds
        if not ask:
            kinds = [kind for kind in kinds if reserved.isdisjoint(kind)]
        elif self.unknown_gpu:
            hoped = {name: amount for name, amount in ask if name.startswith("GPU-")}
            kinds = [hoped | kind for kind in kinds]
        return max((at_once(ask, kind, self.threads) for kind in kinds), default=0)


class Demand:
    """Only restricted tasks are tracked. The others are what is left of the total."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.supplies: list[Supply] = []
        #: Workers with one of these resources take no unrestricted task.
        self.reserved: frozenset[str] = frozenset()
        # In each of these the flag says that no present worker can run the task.
        self._tasks: dict[Any, tuple[Ask | None, bool]] = {}
        self._by_ask: Counter[tuple[Ask | None, bool]] = Counter()
        self._by_fit: Counter[tuple[Fit, bool]] = Counter()
        self._fits: dict[Ask | None, Fit] = {}
        self.recount()

    def recount(self) -> None:
        self._tasks.clear()
        self._by_ask.clear()
        self.refit()
        for task in self.scheduler.tasks.values():
            self.note(task.key, task.state)

    def refit(self) -> None:
        """Sort the tasks again, since what the groups supply has changed."""
        self._fits.clear()
        self._by_fit.clear()
        for (ask, stuck), count in self._by_ask.items():
            self._by_fit[self.fit(ask), stuck] += count

    def fit(self, ask: Ask | None) -> Fit:
        if (found := self._fits.get(ask)) is None:
            found = self._fits[ask] = tuple(
                0 if ask is None else supply.at_once(ask, self.reserved)
                for supply in self.supplies
            )
        return found

    def note(self, key: Any, state: str) -> None:
        if entry := self._tasks.pop(key, None):
            self._count(entry, -1)
        if state in READY and (ask := ask_of(self.scheduler.tasks[key])) != ():
            self._tasks[key] = entry = (ask, state == "no-worker")
            self._count(entry, 1)

    def _count(self, entry: tuple[Ask | None, bool], change: int) -> None:
        ask, stuck = entry
        self._by_fit[self.fit(ask), stuck] += change
        self._by_ask[entry] += change
        if not self._by_ask[entry]:
            del self._by_ask[entry], self._fits[ask]

    def survey(self) -> dict[str, Any]:
        """Each group's workers, and the tasks that no other worker is running.

        A row of ``tasks`` is a fit, a count, whether some have no worker that could
        run them, and whether a worker outside the groups, with no GPU, can.
        """
        members, others = self._sort_workers()
        scheduler = self.scheduler
        ready = len(scheduler.queued) + len(scheduler.unrunnable)
        ready += sum(len(worker.processing) for worker in scheduler.workers.values())
        counts: Counter[Fit] = Counter({self.fit(()): ready - len(self._tasks)})
        stuck = set()
        for (fit, is_stuck), count in self._by_fit.items():
            counts[fit] += count
            if is_stuck and count:
                stuck.add(fit)

        has_cpu_worker: set[Fit] = set()
        # Most workers are alike and run the same kinds of task.
        alike = Counter(
            (
                tuple(w.resources.items()),
                tuple(map(ask_of, islice(w.processing, w.nthreads))),
            )
            for w in others
        )
        for (items, asks), workers in alike.items():
            resources = dict(items)
            running = self._side_by_side(asks, resources)
            for fit, count in running.items():
                counts[fit] -= count * workers
            if "GPU" not in resources:
                has_cpu_worker.update(running)
        up = Status.running
        return {
            "tasks": [
                (fit, count, fit in stuck, fit in has_cpu_worker)
                for fit, count in counts.items()
                if count > 0 and any(fit)
            ],
            "workers": [
                [
                    (w.name, w.address, w.status is up, len(w.processing), w.nbytes)
                    for w in group
                ]
                for group in members
            ],
        }

    def _sort_workers(self) -> tuple[list[list[WorkerState]], list[WorkerState]]:
        members: list[list[WorkerState]] = [[] for _ in self.supplies]
        others, news = [], False
        for worker in self.scheduler.workers.values():
            name = str(worker.name)
            for supply, group in zip(self.supplies, members, strict=True):
                if name.startswith(supply.prefix):
                    group.append(worker)
                    news |= supply.learn(worker)
                    break
            else:
                others.append(worker)
        if news:
            self.refit()
        return members, others

    def _side_by_side(
        self, asks: Iterable[Ask | None], resources: Mapping[str, float]
    ) -> dict[Fit, int]:
        """As many of a worker's tasks as its resources let it run at once."""
        running = {self.fit(()): 0} if self.reserved.isdisjoint(resources) else {}
        left = dict(resources)
        for ask in asks:
            if at_once(ask or (), left, 1):
                for name, amount in ask or ():
                    left[name] -= amount
                fit = self.fit(ask)
                running[fit] = running.get(fit, 0) + 1
        return running
