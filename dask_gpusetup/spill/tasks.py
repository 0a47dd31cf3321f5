"""What a store offers a worker's tasks: their inputs, and room for their results."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from dask.typing import Key

from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Sizes, can_ever_fit, note_arrival
from dask_gpusetup.spill.loader import Loader
from dask_gpusetup.spill.lookahead import Lookahead
from dask_gpusetup.spill.running_task import Result, RunningTask
from dask_gpusetup.spill.statistics import Traffic

#: How many unspillable allocations a ``scatter`` may check again, beyond its own count.
_FEW_HELD = 16


class Tasks:
    """A store's interface for tasks. Only `read` and the `make_room` methods block."""

    def __init__(self, tier: DeviceTier, evictor: Evictor, loader: Loader) -> None:
        self._tier = tier
        self._evictor = evictor
        self._loader = loader
        self.lookahead = Lookahead(tier, evictor, loader)
        self.waits = Traffic("wait")
        #: Results that Dask is about to store, unless their tasks have been cancelled.
        self.results: dict[Key, Result] = {}
        self._unclaimed: dict[Key, Result] = {}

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
        """Load a task's inputs. For each, return a function that gives the value once.

        If it is to run ``alone``, everything else leaves the device first.
        """
        with self.waits.record(0):
            if alone:
                self.lookahead.plan(keys, [])
                gc.collect()
                self._evictor.free({a: a.nbytes for a in self._tier.accounts})
            is_only = len(self._tier.schedule.running()) == 1
            # First, since the background may decode one at any moment.
            arrived = [key for key in keys if key in self._tier.undecoded]
            values = self._loader.read(keys, to_change=True, is_only_task=is_only)
            for key in arrived:
                if key not in values:
                    values[key] = self._loader.read_undecoded(key)
            if self._tier.is_over_limit():
                self._evictor.reserve({})
        return _as_reads(values)

    def start(
        self, key: Key, inputs: Sequence[Key], expected: Sizes, upcoming: Sequence[Key]
    ) -> RunningTask:
        """``expected`` is the result's size; ``upcoming`` are later tasks' inputs."""
        lookahead = self.lookahead
        if expected and can_ever_fit(expected):
            lookahead.expect(key, expected)
        lookahead.plan(inputs, upcoming)
        return RunningTask(
            key, inputs, self._tier, self._evictor, lookahead, self.waits
        )

    def expect_result(self, key: Key, result: Result | None) -> None:
        """Note what is known of a task's result; None if there is none to store."""
        if result is not None:
            self.results[key] = result
        else:
            self.lookahead.expect(key, {})

    def note_stored(self, key: Key, sizes: Sizes, *, has_room: bool) -> None:
        """Get back within the limits, now that a value of ``sizes`` is stored.

        ``has_room`` says that its task has reserved room for it, if that could be done.
        """
        self.lookahead.newest = key
        if has_room:
            fits = not self._tier.is_over_limit()
        else:
            note_arrival(sizes)
            fits = all(gpu.limit.is_sure_of(gpu.nbytes) for gpu in sizes)
        if not fits:
            self._tier.background.off_loop("spill", self._fit, key, sizes)

    def make_room(self, nbytes: int) -> None:
        """Spill, so that inputs that are coming to the first GPU fit its limit."""
        note_arrival(sizes := {self._tier.accounts[0]: nbytes})
        self._evictor.reserve(sizes)

    def make_room_for(self, values: object) -> None:
        """Spill, so that ``values``, which are on the GPU, can be stored."""
        tier = self._tier
        spans = tier.examine("scattered data", values, whole=True).spans or {}
        sizes = tier.ledger.new_bytes(spans)
        reserve = functools.partial(self._evictor.reserve, sizes, allocated=True)
        if sizes and not reserve(evict=False):
            with tier.lock:
                # An earlier call may have let go of its values. If many are held, the
                # caller keeps them, and a new look at each would take quadratic time.
                if len(tier.ledger.staying) <= len(spans) + _FEW_HELD:
                    tier.requeue_held()
            with self.waits.record(0):
                reserve()

    def _fit(self, key: Key, sizes: Sizes) -> None:
        tier, gpus = self._tier, dict.fromkeys(sizes, 0)
        if self._evictor.reserve(gpus, evict=False):
            return
        if can_ever_fit(sizes):
            # Spare the newest value. It looks unwanted, as the scheduler has not yet
            # sent its dependents, but it is likely to be needed next.
            self._evictor.reserve(gpus, spare=[key])
        else:
            with tier.lock:
                for gpu in gpus if key in tier.entries else ():
                    gpu.order.touch(key, first=True)
        self._evictor.reserve(gpus)

    def forget_unclaimed(self) -> None:
        """Drop the results that have not been stored since the last call."""
        for key, result in self._unclaimed.items():
            if self.results.get(key) is result:
                del self.results[key]
                self.expect_result(key, None)
        self._unclaimed = dict(self.results)


def _as_reads(values: dict[Key, Any]) -> dict[Key, Callable[[], Any]]:
    return {key: functools.partial(values.pop, key) for key in values}
