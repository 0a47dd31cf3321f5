"""How much the store may keep on the device."""

from __future__ import annotations

import time
from collections.abc import Callable

#: Memory is short when less than this part of the budget can be had.
_SHORT = 0.9
#: How long a measurement of free memory is trusted, in seconds.
_FRESH = 0.1


class Limit:
    """A fixed number of bytes, or None for no limit."""

    def __init__(self, nbytes: int | None) -> None:
        #: The current limit.
        self.nbytes = nbytes

    def update(
        self, held: int, size: int, release_caches: Callable[[], None]
    ) -> int | None:
        """The limit as ``size`` bytes arrive; ``held`` are on the device."""
        return self.nbytes


class AutoLimit(Limit):
    """A part of the budget, or of what can really be had when that is much less.

    Parameters
    ----------
    fraction
        The part that stored values may fill. The rest is for running tasks.
    budget
        Returns the most that this worker could ever allocate.
    free
        Returns what it could allocate now.
    """

    def __init__(
        self, fraction: float, budget: Callable[[], int], free: Callable[[], int]
    ) -> None:
        self._fraction = fraction
        self._budget = budget
        self._free = free
        self._given_way: int | None = None
        self._measured_at = float("-inf")
        self._allowance = 0
        self._large = 0

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        full = int(self._budget() * self._fraction)
        return full if self._given_way is None else min(full, self._given_way)

    def update(self, held: int, size: int, release_caches: Callable[[], None]) -> int:
        if size:
            # The size of a large recent value, which tasks are likely to make again.
            self._large = max(size, self._large - self._large // 8)
        # Asking the driver costs more than storing a small array.
        self._allowance -= size
        if self._allowance > 0 and time.monotonic() < self._measured_at + _FRESH:
            return self.nbytes
        self._measure(held)
        if self._given_way is not None and held + size > self._given_way:
            release_caches()
            self._measure(held)
        return self.nbytes

    def _measure(self, held: int) -> None:
        free = self._free()
        available = held + free
        if available >= self._budget() * _SHORT:
            self._given_way = None
        else:
            headroom = max(int(available * (1 - self._fraction)), 2 * self._large)
            self._given_way = max(0, available - headroom)
        self._measured_at = time.monotonic()
        self._allowance = free // 32
