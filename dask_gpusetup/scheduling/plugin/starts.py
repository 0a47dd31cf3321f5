"""Tell the workers that did start from those that joined only to fail."""

from __future__ import annotations

from typing import Any

from distributed.scheduler import Scheduler


class Starts:
    """Collects the names of workers that have proved to start properly.

    Such a worker has ended a task, was asked to go, or died while it had tasks. If it
    exits soon, its group does not count a failed start. Dask blames a death on the
    tasks, and fails them if it happens again and again.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        # Dask reports a worker's removal only once it has dropped the worker's state.
        self.names = {a: str(worker.name) for a, worker in scheduler.workers.items()}
        self._started: set[str] = set()

    def record(self, address: str | None) -> None:
        if address in self.names:
            self._started.add(self.names[address])

    def log_event(self, topic: str, msg: Any) -> None:
        if topic not in self.names or not isinstance(msg, dict):
            return
        action = msg.get("action")
        if action == "worker-status-change" and msg["status"] == "closing_gracefully":
            self.record(topic)
        # A worker whose set-up fails after it has joined leaves as "expected".
        if (
            action == "remove-worker"
            and msg["processing-tasks"]
            and not msg["expected"]
        ):
            self.record(topic)

    def take(self) -> list[str]:
        """Return the names that were recorded since the last call."""
        started, self._started = self._started, set()
        return list(started)
