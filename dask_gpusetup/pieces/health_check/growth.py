"""Tell memory that keeps growing from memory that is only kept.

Each measurement gives a *level*: the bytes on a GPU that no stored result explains. A
model raises the level once, and a cache raises it until it is full. A leak goes on
raising it for as long as the tasks that cause it run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from heapq import nlargest
from itertools import pairwise

#: This many of the largest rises are no leak: they are assumed to be models, or the
#: CUDA context.
_RESIDENTS = 6
#: Growth has ended when the kinds of task that caused it have run this often without a
#: new peak, plus twice the most runs that they have made between two peaks.
_QUIET_TASKS = 8


class Growth:
    """The levels of one GPU. ``threshold`` is a fraction, as `HealthCheck` has it."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._start_at(0)

    def _start_at(self, level: int) -> None:
        #: The steps up to the present level. A fall removes the steps above it.
        self._levels = [level]
        self._peak = level
        #: By task name, how often such a task has ended just before a new peak.
        self._causes: Counter[str] = Counter()
        self._quiet = self._longest_pause = 0
        self._has_run_out = False

    @property
    def level(self) -> int:
        return self._levels[-1]

    def record(
        self, level: int, room: int, ended: Mapping[str, int], *, is_exact: bool
    ) -> None:
        """Add a level. ``ended`` counts by name the tasks that have just succeeded.

        ``room`` is the most that the worker may hold. A level ``is_exact`` if no task
        was running, whose working memory it would include.
        """
        levels, grain = self._levels, room // 1000
        if level < levels[-1] - grain:
            while levels and levels[-1] >= level:
                levels.pop()
            levels.append(level)
            self._has_run_out = False
        elif level > levels[-1] + grain:
            levels.append(level)
        if self.level > self._peak:
            self._causes.update(ended.keys())
            self._longest_pause = max(self._longest_pause, self._quiet)
            self._quiet = 0
        else:
            self._quiet += sum(n for name, n in ended.items() if name in self._causes)
        self._peak = self.level if is_exact else max(self._peak, self.level)
        has_ended = self._quiet >= _QUIET_TASKS + 2 * self._longest_pause
        if has_ended and self.is_leak(room):
            self._start_at(self.level)

    def ran_out(self, name: str) -> None:
        """Note that a task has failed for want of memory."""
        # A leak in large steps fills the GPU in fewer rises than models may take.
        self._has_run_out |= name in self._causes and not self._quiet

    def is_leak(self, room: int) -> bool:
        if self._has_run_out and self.level > self._threshold * room:
            return True
        rises = [high - low for low, high in pairwise(self._levels)]
        for resident in nlargest(_RESIDENTS, rises):
            rises.remove(resident)
        grown = sum(rises)
        if sum(rises[len(rises) // 2 :]) < grown / 4:  # It is levelling off.
            return False
        # On a GPU that its models fill, a few small workspaces must not be enough.
        left = max(room - (self.level - grown), room // 8)
        return grown > self._threshold * left
