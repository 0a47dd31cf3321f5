"""Let a worker finish the tasks that it has begun, and give it no others."""

from __future__ import annotations

import time
from typing import Any

from distributed.core import Status
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_gpusetup.compat import private_imports

with private_imports():
    from distributed.shuffle._core import barrier_key


class _Drain:
    def __init__(self, worker: WorkerState) -> None:
        self.lapses_at = 0.0
        self.last_beat = worker.last_seen
        #: The worker's tasks that it was not running at its last heartbeat.
        self.waiting: set[TaskState] = set()


class Drains:
    """The workers that are draining. A worker has drained once it has no task.

    A drain lapses unless it is renewed, so that no worker is left idle for ever by a
    group whose process has gone.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._drains: dict[WorkerState, _Drain] = {}

    def __contains__(self, worker: object) -> bool:
        return worker in self._drains

    def start(self, worker: WorkerState, seconds: float) -> None:
        """Drain a worker for this long, or renew its drain."""
        if worker not in self._drains:
            self._drains[worker] = _Drain(worker)
            self._withhold_tasks(worker)
            send_status(self._scheduler, worker, Status.closing_gracefully)
        self._drains[worker].lapses_at = time.monotonic() + seconds

    def call_off(self, worker: WorkerState) -> None:
        if self._drains.pop(worker, None):
            send_status(self._scheduler, worker, Status.running)

    def call_off_all(self) -> None:
        for worker in list(self._drains):
            self.call_off(worker)

    def forget(self, worker: WorkerState) -> None:
        """Leave the worker's status to the caller from now on."""
        self._drains.pop(worker, None)

    def on_status_change(self, address: str) -> None:
        """Overrule a report of "running" that has crossed our message.

        Dask logs the change before it acts on it, so the worker is given no task.
        """
        worker = self._scheduler.workers.get(address)
        if worker in self._drains and worker.status is Status.running:
            worker.status = Status.closing_gracefully

    def check(self) -> None:
        """End lapsed drains, and take back the tasks that workers will not begin."""
        for worker, drain in list(self._drains.items()):
            if worker.status is Status.closed or time.monotonic() > drain.lapses_at:
                self.call_off(worker)
            elif worker.last_seen != drain.last_beat:
                self._take_back(worker, drain)

    def _take_back(self, worker: WorkerState, drain: _Drain) -> None:
        # A running task may be waiting for one of these, so they cannot wait for it.
        # Only heartbeats say what runs. It takes two, since one may cross our message.
        waiting = worker.processing.difference(worker.executing)
        certain = waiting & drain.waiting
        drain.last_beat, drain.waiting = worker.last_seen, waiting - certain
        self._scheduler.transitions({t.key: "released" for t in certain}, _stimulus())

    def _withhold_tasks(self, worker: WorkerState) -> None:
        self._scheduler.handle_worker_status_change(
            Status.closing_gracefully, worker, _stimulus()
        )


def staying_for_actors(scheduler: Scheduler) -> list[WorkerState]:
    """Return the workers that take no more tasks, and cannot leave."""
    if len(scheduler.running) == len(scheduler.workers):
        return []
    workers = scheduler.workers.values()
    return [w for w in workers if w.actors and w.status is Status.closing_gracefully]


def restart_shuffles(scheduler: Scheduler, worker: WorkerState) -> None:
    """Start the P2P shuffles anew that a worker is part of, as if it had left.

    Their outputs are pinned, and would wait for as long as it stays.
    """
    shuffles: Any = scheduler.plugins.get("shuffle")
    barriers = [
        scheduler.tasks[barrier_key(name)]
        for name, shuffle in (shuffles.active_shuffles if shuffles else {}).items()
        if worker.address in shuffle.participating_workers
    ]
    # With no other worker for its outputs, a shuffle would pin them here again.
    if barriers and all(scheduler.valid_workers(b) != set() for b in barriers):
        shuffles.remove_worker(scheduler, worker.address, stimulus_id=_stimulus())


def send_status(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    """Change the status of a worker that is not closing. It tells the scheduler."""
    if worker.status not in (Status.closing, Status.closed):
        message = {"op": "worker-status-change", "status": status.name}
        scheduler.worker_send(worker.address, message | {"stimulus_id": _stimulus()})


def _stimulus() -> str:
    return f"gpusetup-drain-{time.time()}"
