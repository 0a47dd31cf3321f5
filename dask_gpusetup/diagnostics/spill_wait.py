"""How much of its recent working time a worker has spent waiting for spills."""

from __future__ import annotations

from collections import deque

WINDOW_SECONDS = 60


class SpillWait:
    """Fed by the worker's heartbeats, so that tasks pay nothing for it.

    Times are summed over the worker's threads. Idle time does not count, or else a
    short job that did little but spill would look healthy.
    """

    def __init__(self) -> None:
        self._last: tuple[float, float, int] | None = None
        #: For each busy interval: its end, the seconds waited, and the seconds busy.
        self._intervals: deque[tuple[float, float, float]] = deque()

    def note(self, now: float, waited: float, running: int) -> None:
        """Take the total wait so far, and the number of tasks that run now."""
        if self._last:
            then, waited_then, running_then = self._last
            # A new spill policy may count from zero again.
            wait = max(0.0, waited - waited_then)
            threads = max(running, running_then, 1 if wait else 0)
            if threads:
                self._intervals.append((now, wait, (now - then) * threads))
        self._last = now, waited, running
        self._forget(now)

    def recent(self, now: float) -> dict[str, float]:
        self._forget(now)
        waited = sum(wait for _, wait, _ in self._intervals)
        busy = sum(busy for _, _, busy in self._intervals)
        # A long wait is counted when it ends, and may have begun before the window.
        return {"seconds": waited, "busy-seconds": max(busy, waited)}

    def _forget(self, now: float) -> None:
        while self._intervals and self._intervals[0][0] < now - WINDOW_SECONDS:
            self._intervals.popleft()
