"""A layer of an RMM stack that keeps a high-water mark. Importing this imports RMM."""

from __future__ import annotations

from typing import Any

from rmm import mr


class HighWaterMark(mr.StatisticsResourceAdaptor):
    """Do not make it the top resource: `rmm.statistics` would use it as its own."""

    def __init__(self, upstream: mr.DeviceMemoryResource) -> None:
        super().__init__(upstream)
        self.push_counters()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.upstream_mr, name)  # such as a pool's ``pool_size``

    def read_high_water(self) -> tuple[int, int]:
        """Return the bytes in use, and the most that were since the last call."""
        # Pushed counters start from zero, and are added to the totals when popped.
        since = self.pop_counters()
        used = self.push_counters().current_bytes
        return used, used - since.current_bytes + since.peak_bytes
