"""What a store offers a worker's tasks: their inputs, and room for their results."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask.typing import Key

from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Sizes
from dask_gpusetup.spill.loader import Loader
from dask_gpusetup.spill.lookahead import Lookahead
from dask_gpusetup.spill.running_task import Result, RunningTask
from dask_gpusetup.spill.statistics import Traffic


class Tasks:
    """Only `read` may wait. The other methods are for the event loop."""

    def __init__(self, tier: DeviceTier, evictor: Evictor, loader: Loader) -> None:
        self._tier = tier
        self._evictor = evictor
        self._loader = loader
        self.lookahead = Lookahead(tier, evictor, loader)
        self.waits = Traffic("wait")
        #: Called on a task's thread once its inputs are on the device.
        self.before_each: Callable[[], None] | None = None
        #: Called on the event loop with the error of a task that has failed.
        self.on_failure: Callable[[str], None] | None = None
        #: Results that Dask is about to store, unless their tasks have been cancelled.
        self.results: dict[Key, Result] = {}
        self._unclaimed: dict[Key, Result] = {}

    def holds_more_than(self, keys: Iterable[Key]) -> bool:
        """Whether values other than these take device memory, or are being freed."""
        if self._tier.background.is_freeing:
            return True
        if not self._tier.ledger.device_bytes:
            return False
        with self._tier.lock:
            entries = filter(None, map(self._tier.entries.get, keys))
            own = {allocation.span for entry in entries for allocation in entry.held}
            return self._tier.ledger.device_bytes > sum(nbytes for _, nbytes in own)

    def read_if_ready(self, keys: Sequence[Key]) -> dict[Key, Callable[[], Any]] | None:
        """As `read`, if there is nothing to wait for. Otherwise return None."""
        tier = self._tier
        if not (keys or tier.entries):
            return {}
        with self._tier.lock:
            entries = [tier.entries.get(key) for key in keys]
            if not all(entry and entry.is_whole for entry in entries):
                return None
            for account in tier.accounts:
                can_shrink = account.leaving_bytes or account.loose or account.order
                if can_shrink and account.is_over_limit():
                    return None
            return _as_reads(
                {key: tier.hand_out(key, tier.entries[key]) for key in keys}
            )

    def read(self, keys: Sequence[Key], *, alone: bool) -> dict[Key, Callable[[], Any]]:
        """Bring a task's inputs to the device, and return them for `intercepted`.

        If it is to run ``alone``, everything else leaves the device first.
        """
        with self.waits.record(0):
            if alone:
                self.lookahead.stop()
                gc.collect()
                self._evictor.make_room({a: a.nbytes for a in self._tier.accounts})
            is_only = len(self._tier.schedule.running()) == 1
            values = self._loader.read(keys, to_change=True, is_only_task=is_only)
            for key in self._tier.undecoded.intersection(keys):
                values[key] = self._loader.read_undecoded(key)
            if self._tier.is_over_limit():
                self._evictor.enforce()
        return _as_reads(values)

    def start(
        self, key: Key, inputs: Sequence[Key], expected: Sizes, upcoming: Sequence[Key]
    ) -> RunningTask:
        """``expected`` is the size of its result, and ``upcoming`` the next inputs."""
        lookahead = self.lookahead
        if expected and all(n <= (a.limit.nbytes or 0) for a, n in expected.items()):
            with self._tier.lock:
                lookahead.expected[key] = expected
        if upcoming:
            lookahead.plan(inputs, upcoming)
        else:
            lookahead.stop()
        return RunningTask(
            key, inputs, self._tier, self._evictor, lookahead, self.waits
        )

    def expect_result(self, key: Key, result: Result | None) -> None:
        """Note what is known of a task's result; None if there is none to store."""
        if result is not None:
            self.results[key] = result
        elif key in self.lookahead.expected:
            with self._tier.lock:
                del self.lookahead.expected[key]

    def forget_unclaimed(self) -> None:
        """Drop the results that have not been stored since the last call."""
        for key, result in self._unclaimed.items():
            if self.results.get(key) is result:
                del self.results[key]
                self.expect_result(key, None)
        self._unclaimed = dict(self.results)


def _as_reads(values: dict[Key, Any]) -> dict[Key, Callable[[], Any]]:
    return {key: functools.partial(values.pop, key) for key in values}
