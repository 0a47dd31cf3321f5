"""Which value leaves the device next: the one that is needed last."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from typing import Protocol

from dask.typing import Key

#: When something happens: a task's priority, so that the smaller comes first.
Moment = tuple[float, ...]


class Schedule(Protocol):
    """What is known of the work to come. Its methods are called from any thread."""

    def running(self) -> frozenset[object]:
        """The tasks that run now."""

    def in_use(self, key: Key) -> bool:
        """Whether a running task has ``key`` as an input."""

    def next_use(self, key: Key) -> Moment | None:
        """When a task will next need ``key``, if any is known to."""


class UnknownSchedule:
    def running(self) -> frozenset[object]:
        return frozenset()

    def in_use(self, key: Key) -> bool:
        return False

    def next_use(self, key: Key) -> Moment | None:
        return None


class EvictionOrder:
    """The order in which one GPU's values are spilled.

    First come the keys that no task waits for, least recently used first. Then come the
    others, the one needed last first. Inputs of running tasks are skipped. The schedule
    is asked about a key only when it reaches the front, so that every operation takes
    constant or logarithmic time, amortised.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._recent: OrderedDict[Key, None] = OrderedDict()
        #: A heap, needed last first. An item is stale unless `_numbers` has its number.
        self._awaited: list[tuple[Moment, int, Key]] = []
        self._numbers: dict[Key, int] = {}
        self._counter = itertools.count()
        #: Keys that were skipped as in use, and the tasks that were running then.
        self._busy: dict[Key, None] = {}
        self._running: frozenset[object] = frozenset()

    def __bool__(self) -> bool:
        return bool(self._recent or self._numbers or self._busy)

    def touch(self, key: Key, *, first: bool = False) -> None:
        """Add a key or note its use. With ``first``, it is the next to be tried."""
        if self._busy or self._numbers:
            self.discard(key)
        self._recent[key] = None
        self._recent.move_to_end(key, last=not first)

    def discard(self, key: Key) -> None:
        self._recent.pop(key, None)
        if self._busy:
            self._busy.pop(key, None)
        if self._numbers and self._numbers.pop(key, None) is not None:
            self._compact()

    def pop(self) -> Key | None:
        """Remove and return the next key to evict, or None if there is none."""
        if self._busy and self._running != self.schedule.running():
            self._recent.update(self._busy)
            self._busy.clear()
        while self._recent or self._numbers:
            if self._recent:
                key, _ = self._recent.popitem(last=False)
                rank: Moment | None = None
            else:
                rank, number, key = heapq.heappop(self._awaited)
                if self._numbers.get(key) != number:
                    continue
                del self._numbers[key]
            if self._is_due(key, rank):
                return key
        return None

    def _is_due(self, key: Key, rank: Moment | None) -> bool:
        """Whether to evict ``key``. Requeue it if it is in use or its rank is stale."""
        running = self.schedule.running()
        if self.schedule.in_use(key):
            if not self._busy:
                self._running = running
            self._busy[key] = None
            return False
        moment = self.schedule.next_use(key)
        if moment is None or (new_rank := tuple(-n for n in moment)) == rank:
            return True
        number = self._numbers[key] = next(self._counter)
        heapq.heappush(self._awaited, (new_rank, number, key))
        return False

    def _compact(self) -> None:
        if len(self._awaited) > 2 * len(self._numbers) + 64:
            numbers = self._numbers
            self._awaited = [i for i in self._awaited if numbers.get(i[2]) == i[1]]
            heapq.heapify(self._awaited)
