"""Warn a client, once, of tasks that wait for something that will not come."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from dask.utils import format_bytes

from dask_gpusetup.scheduling.plugin.demand import Ask, Demand, at_once
from dask_gpusetup.scheduling.plugin.placement import marks_in

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler, TaskState

# Workers start one by one and restart, and a script scales a group after it submits.
_PATIENCE_SECONDS = 3
_PATIENCE_WITHOUT_WORKERS_SECONDS = 30
_TASKS_PER_CHECK = 5000
_UNPLACED = ("no-worker", "queued")


def warn(scheduler: Scheduler, clients: Iterable[str], message: str) -> None:
    event = {"op": "event", "topic": "warn", "event": (time.time(), message)}
    scheduler.send_all({client: [event] for client in clients}, {})


class Unmet:
    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._scheduler = demand.scheduler
        self._suspects: deque[tuple[float, Any]] = deque()
        self._told: dict[str, set[tuple[str, ...]]] = {}
        self._doubt_all_since: float | None = time.monotonic()
        self._first_queued: Any = None

    def suspect(self, key: Any) -> None:
        self._suspects.append((time.monotonic(), key))

    def suspect_all(self) -> None:
        """Look at every waiting task again, since some supply has gone."""
        self._doubt_all_since = self._doubt_all_since or time.monotonic()
        self._first_queued = None

    def forget(self, client: str) -> None:
        self._told.pop(client, None)

    def check(self) -> None:
        scheduler = self._scheduler
        # Queued tasks ask for nothing, so the first one stands for all.
        first = scheduler.queued.peek().key if scheduler.queued else None
        if first not in (None, self._first_queued):
            self.suspect(first)
        self._first_queued = first

        anyone = scheduler.workers or self._demand.supplies
        patience = _PATIENCE_SECONDS if anyone else _PATIENCE_WITHOUT_WORKERS_SECONDS
        due = time.monotonic() - patience
        since = self._doubt_all_since
        if (
            since
            and since < due
            and not (self._suspects and self._suspects[0][0] < due)
        ):
            self._doubt_all_since = None
            self._suspects.extendleft(
                (since, task.key)
                for task, waiting_since in scheduler.unrunnable.items()
                if waiting_since < due
            )

        waiting: dict[Ask, list[TaskState]] = {}
        for _ in range(_TASKS_PER_CHECK):
            if not self._suspects or self._suspects[0][0] >= due:
                break
            task = scheduler.tasks.get(self._suspects.popleft()[1])
            if task and task.state in _UNPLACED and not task.loose_restrictions:
                ask = tuple((task.resource_restrictions or {}).items())
                if ask or not (task.worker_restrictions or task.host_restrictions):
                    waiting.setdefault(ask, []).append(task)
        if waiting:
            self._report(waiting)

    def _report(self, waiting: dict[Ask, list[TaskState]]) -> None:
        workers = self._scheduler.workers.values()
        present = [dict(k) for k in {tuple(w.resources.items()) for w in workers}]
        # Tasks that differ only in the amount have one cause, and get one warning.
        unmet: dict[tuple[str, ...], list[TaskState]] = {}
        for ask, tasks in waiting.items():
            if not self._can_come(ask, present):
                unmet.setdefault(tuple(sorted(dict(ask))), []).extend(tasks)
        for cause, tasks in unmet.items():
            for client, task in self._clients_of(tasks).items():
                if cause not in (told := self._told.setdefault(client, set())):
                    told.add(cause)
                    warn(self._scheduler, [client], self._explain(task, present))

    def _can_come(self, ask: Ask, present: list[dict[str, float]]) -> bool:
        reserved = self._demand.reserved
        if not ask and not reserved and not self._demand.supplies:
            return True  # An empty cluster is no matter of resources.
        return any(
            at_once(ask, kind, 1)
            for kind in present
            if ask or reserved.isdisjoint(kind)
        ) or any(
            supply.at_once(ask, reserved) and not supply.obstacle
            for supply in self._demand.supplies
        )

    def _clients_of(self, tasks: list[TaskState]) -> dict[str, TaskState]:
        """The clients that wait for these tasks, each with one that holds it up."""
        found: dict[str, TaskState] = {}
        seen: set[TaskState] = set()
        stack = [(task, task) for task in tasks]
        while stack:
            task, origin = stack.pop()
            if task not in seen:
                seen.add(task)
                for client in task.who_wants or ():
                    found.setdefault(client.client_key, origin)
                stack.extend((waiter, origin) for waiter in task.waiters or ())
        if orphan := found.pop("fire-and-forget", None):
            found = dict.fromkeys(self._scheduler.client_comms, orphan) | found
        return found

    def _explain(self, task: TaskState, present: list[dict[str, float]]) -> str:
        asked = dict(task.resource_restrictions or {})
        ask, demand = tuple(asked.items()), self._demand
        what = f"the resources {asked}" if asked else "a worker"
        start = f"Task {task.key!r} waits for {what}, "
        for supply in demand.supplies:
            if supply.at_once(ask, demand.reserved):
                return (
                    f"{start}which the worker group {supply.name!r} could supply, "
                    f"but {supply.obstacle}."
                )
        if not asked:
            return (
                f"{start}since it asks for no resource, and those with "
                f"{' or '.join(sorted(demand.reserved))} are reserved. "
                "Start another worker, or restrict the task."
            )
        kinds = present + [kind for supply in demand.supplies for kind in supply.kinds]
        cause = _shortfall(asked, kinds)
        fix = "Change what the task asks for, or add a worker that has it"
        if cause is None and marks_in(task.run_spec):
            fix = (
                "Dask may have fused functions with different restrictions into this "
                "task. Restrict each step's collection instead, which is never fused"
            )
        return (
            f"{start}which no worker has and no worker group can supply: "
            f"{cause or 'no single worker has them all'}. {fix}."
        )


def _shortfall(asked: dict[str, float], kinds: list[dict[str, float]]) -> str | None:
    known = {name.upper(): name for kind in kinds for name in kind}
    for name, amount in asked.items():
        amounts = [kind[name] for kind in kinds if name in kind]
        if not amounts:
            close = get_close_matches(str(name).upper(), known, n=1)
            hint = f" (did you mean {known[close[0]]!r}?)" if close else ""
            return f"there is no {name!r}{hint}"
        if (most := max(amounts)) < amount:
            in_bytes = "MEMORY" in name and most > 2**20
            shown = format_bytes(int(most)) if in_bytes else f"{most:g}"
            return f"the most {name!r} on one worker is {shown}"
    return None
