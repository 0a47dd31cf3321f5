"""What a store offers a worker's tasks: their inputs, and room for their results."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from dask.typing import Key

from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Sizes, missing_bytes, totals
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
        #: Results that Dask is about to store, unless their tasks have been cancelled.
        self.results: dict[Key, Result] = {}
        self._unclaimed: dict[Key, Result] = {}

    def bytes_of(self, keys: Sequence[Key]) -> Sizes:
        """The device memory that these values take when they are whole."""
        tier = self._tier
        with tier.lock:
            entries = tier.with_links(keys)
            held = {a for entry in entries if entry.is_whole for a in entry.held}
            spilled = {e.spilled for e in entries if e.spilled and not e.is_whole}
            frames = [frame for each in spilled for frame in each.frames()]
            held |= {frame.allocation for frame in frames if frame.allocation}
            sizes = [(allocation.account, allocation.span[1]) for allocation in held]
            sizes += missing_bytes(frames).items()
            sizes += [n for each in spilled for n in each.unframed_bytes.items()]
            arrived = sum(map(tier.host.arrived_size, keys))
        return totals([*sizes, (tier.accounts[0], arrived)])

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
