"""When a group whose jobs fail may try again."""

from __future__ import annotations

import math

ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 2


class Backoff:
    """Counts failures in a row, and doubles the pause after each.

    A job that was started before the last failure does not count, whatever its fate.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.failures = 0
        self._failed_at = -math.inf

    @property
    def has_given_up(self) -> bool:
        return self.failures >= ATTEMPTS

    def failed(self, error: BaseException, started_at: float, now: float) -> None:
        self.error = error
        if started_at >= self._failed_at:
            self.failures += 1
            self._failed_at = now

    def worked(self, started_at: float) -> None:
        if started_at >= self._failed_at:
            self.error, self.failures = None, 0

    def allowed(self, wanted: int, untried: int, now: float) -> int:
        """Return how many jobs may start. ``untried`` counts those not yet proven."""
        if not self.failures:
            return wanted
        pause = _FIRST_PAUSE_SECONDS * 2 ** (self.failures - 1)
        if self.has_given_up or untried or now < self._failed_at + pause:
            return 0
        return min(wanted, 1)
