"""Warn a client, once, of tasks that wait for something that will not come."""

from __future__ import annotations

import math
import pickle
import time
from collections import deque
from difflib import get_close_matches
from typing import Any

from dask.utils import format_bytes
from distributed.scheduler import TaskState

from dask_gpusetup.scheduling.plugin.demand import (
    Demand,
    ResourceRequest,
    at_once,
    request_of,
    takes_any_task,
)
from dask_gpusetup.scheduling.plugin.function_resources import resources_in

# Workers start one by one and restart, and a script scales a group after it submits.
_PATIENCE_SECONDS = 3
_PATIENCE_WITHOUT_WORKERS_SECONDS = 30
_TASKS_PER_CHECK = 5000
_UNPLACED = ("no-worker", "queued")


class UnschedulableWarner:
    """Polls the scheduler's unrunnable tasks, so that no transition pays for it."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._scheduler = demand.scheduler
        #: The keys to look at, each with the time since which it waits, oldest first.
        self._pending: deque[tuple[float, Any]] = deque()
        self._warned: dict[str, set[tuple[str, ...]]] = {}
        self._recheck_since: float | None = None
        self._newest_seen = -math.inf
        self._first_queued: Any = None
        self._quiet_until = -math.inf

    def recheck_all(self) -> None:
        """Look at all waiting tasks again soon, after a change of workers or groups."""
        self._recheck_since = self._recheck_since or time.monotonic()
        self._first_queued = None

    def expect_worker(self) -> None:
        """Warn of nothing for a while, since a nanny is replacing its worker."""
        self._quiet_until = time.monotonic() + _PATIENCE_WITHOUT_WORKERS_SECONDS

    def forget(self, client: str) -> None:
        self._warned.pop(client, None)

    def fail_awaited(self, prefix: str, reason: str) -> None:
        """Break a deadlock: fail a group's unrunnable tasks that another task awaits.

        ``prefix`` is the start of the names of the group's workers.
        """
        scheduler, demand = self._scheduler, self._demand
        supplies = [s for s in demand.supplies if s.offer.prefix == prefix]
        for task in list(scheduler.unrunnable):
            request = request_of(task)
            if (
                task.state == "no-worker"
                and request is not None
                and any(s.at_once(request, demand.reserved) for s in supplies)
                and any(c.startswith("Client-worker") for c in self._clients_of([task]))
            ):
                error = RuntimeError(f"Task {task.key!r} cannot run: {reason}")
                follow_up = scheduler.transition(
                    task.key,
                    "erred",
                    "gpusetup-deadlock",
                    exception=pickle.dumps(error),
                    exception_text=repr(error),
                    cause=task.key,
                )
                scheduler.transitions(follow_up, "gpusetup-deadlock")

    def _add_new_tasks(self) -> None:
        scheduler, seen = self._scheduler, self._newest_seen
        # Without groups or a reservation, any worker will do for an unrestricted task.
        all_count = self._demand.supplies or self._demand.reserved
        new = []
        # `unrunnable` is ordered by the time at which each task began to wait.
        for task, since in reversed(scheduler.unrunnable.items()):
            if since <= seen:
                break
            if since > self._newest_seen:
                self._newest_seen = since
            if all_count or task.resource_restrictions:
                new.append((since, task.key))
        self._pending.extend(reversed(new))
        # Queued tasks ask for nothing, so the first one stands for all.
        first = scheduler.queued.peek().key if scheduler.queued else None
        if first not in (None, self._first_queued):
            self._pending.append((time.monotonic(), first))
        self._first_queued = first

    def check(self) -> None:
        if time.monotonic() < self._quiet_until:
            return
        self._add_new_tasks()
        scheduler, pending, since = self._scheduler, self._pending, self._recheck_since
        anyone = scheduler.workers or self._demand.supplies
        patience = _PATIENCE_SECONDS if anyone else _PATIENCE_WITHOUT_WORKERS_SECONDS
        due = time.monotonic() - patience
        if since and since < due and not (pending and pending[0][0] < due):
            self._recheck_since = None
            pending.extendleft(
                (since, task.key)
                for task, waiting_since in scheduler.unrunnable.items()
                if waiting_since < due
            )

        waiting: dict[ResourceRequest, list[TaskState]] = {}
        for _ in range(_TASKS_PER_CHECK):
            if not pending or pending[0][0] >= due:
                break
            task = scheduler.tasks.get(pending.popleft()[1])
            if task and task.state in _UNPLACED and not task.loose_restrictions:
                request = tuple((task.resource_restrictions or {}).items())
                if request or not (task.worker_restrictions or task.host_restrictions):
                    waiting.setdefault(request, []).append(task)
        if waiting:
            self._report(waiting)

    def _report(self, waiting: dict[ResourceRequest, list[TaskState]]) -> None:
        workers = self._scheduler.workers.values()
        present = [dict(k) for k in {tuple(w.resources.items()) for w in workers}]
        # Tasks that differ only in the amount have one cause, and get one warning.
        by_cause: dict[tuple[str, ...], list[TaskState]] = {}
        for request, tasks in waiting.items():
            if not self._can_come(request, present):
                by_cause.setdefault(tuple(sorted(dict(request))), []).extend(tasks)
        for cause, tasks in by_cause.items():
            for client, task in self._clients_of(tasks).items():
                if cause not in (warned := self._warned.setdefault(client, set())):
                    warned.add(cause)
                    # `log_event` would send the warning to every client.
                    event = (time.time(), self._explain(task, present))
                    message = {"op": "event", "topic": "warn", "event": event}
                    self._scheduler.send_all({client: [message]}, {})

    def _can_come(
        self, request: ResourceRequest, present: list[dict[str, float]]
    ) -> bool:
        reserved = self._demand.reserved
        if not request and not reserved and not self._demand.supplies:
            return True  # The cluster is merely empty: no resource is missing.
        return any(
            at_once(request, kind, 1)
            for kind in present
            if request or takes_any_task(kind, reserved)
        ) or any(
            supply.at_once(request, reserved) and not supply.offer.obstacle
            for supply in self._demand.supplies
        )

    def _clients_of(self, tasks: list[TaskState]) -> dict[str, TaskState]:
        """Return the clients that these tasks hold up, each with one such task."""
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
        request, demand = tuple(asked.items()), self._demand
        what = f"the resources {asked}" if asked else "a worker"
        start = f"Task {task.key!r} waits for {what}, "
        for supply in demand.supplies:
            if supply.at_once(request, demand.reserved):
                return (
                    f"{start}which the worker group {supply.offer.name!r} could "
                    f"supply, but {supply.offer.obstacle}."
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
        if asked.get("GPU", 0) > max([1, *(kind.get("GPU", 0) for kind in kinds)]):
            fix += f", with gpus_per_worker={math.ceil(asked['GPU'])}"
        if cause is None and resources_in(task.run_spec):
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
