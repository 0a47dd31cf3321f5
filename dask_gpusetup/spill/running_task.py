"""What a store does as a task starts and ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dask.typing import Key

from dask_gpusetup.spill import captures, fences
from dask_gpusetup.spill.device_tier import Contents, DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.ledger import Sizes, totals
from dask_gpusetup.spill.lookahead import Lookahead
from dask_gpusetup.spill.statistics import Traffic


class Result(NamedTuple):
    """What a task's thread has found out about its result, for storing it."""

    identity: int
    contents: Contents
    fence: Fence | None


class RunningTask:
    """One attempt at a task, whose device ``inputs`` have been handed out.

    `begin` and `end` are called on the task's thread, and `close` on the event loop.
    A task that has no thread gets only `close`.
    """

    def __init__(
        self,
        key: Key,
        inputs: Sequence[Key],
        tier: DeviceTier,
        evictor: Evictor,
        lookahead: Lookahead,
        waits: Traffic,
    ) -> None:
        self._key = key
        self._inputs = inputs
        self._tier = tier
        self._evictor = evictor
        self._lookahead = lookahead
        self._waits = waits
        self.result: Result | None = None
        #: The device bytes that its result adds to the store's, once it has ended.
        self.added_bytes: Sizes = {}
        lookahead.executing.add(key)
        entries = (tier.entries.get(name) for name in inputs)
        self._values = [entry.value for entry in entries if entry]

    def begin(self) -> None:
        """Start the copies that are to run beside the task."""
        tier = self._tier
        tier.background.empty_trash()
        if tier.entries:
            allocated = self._lookahead.allocate()
            fences.record(is_alone=self._is_alone())
            self._lookahead.start(allocated)

    def end(self, value: object) -> None:
        """Fence the task's work, and make room for its result, which may be None."""
        tier = self._tier
        captures.forget_own()
        contents = tier.examine(self._key, value)
        fence = None
        if self._inputs or contents.spans is not None:
            fence = self._note_use()
            fences.record(is_alone=self._is_alone())
        self.result = Result(id(value), contents, fence)
        with tier.lock:
            known, spans = tier.ledger.allocations, contents.spans or {}
            new = [(spans[span], span[1]) for span in spans if span not in known]
            sizes = self.added_bytes = totals(new)
            if sizes:
                self._lookahead.expected[self._key] = sizes
            else:
                self._lookahead.expected.pop(self._key, None)
        for account, size in sizes.items():
            limit = self._evictor.update_limit(account, size, size)
            # A result above the limit is itself the first to leave, once it is stored.
            if limit is not None and size <= limit < account.nbytes + size:
                with self._waits.record(0):
                    self._evictor.spill_until(account, limit - size)

    def close(self, *unwanted: object) -> None:
        """End the attempt. For a cancelled task, ``unwanted`` is its result.

        That and its inputs are then freed in the background, not on the event loop.
        """
        if unwanted:
            self._tier.background.discard((unwanted, self._values))
        self._values = []
        self._lookahead.executing.discard(self._key)
        if self._inputs:
            self._note_use()

    def _note_use(self) -> Fence:
        tier, fence = self._tier, fences.upcoming()
        inputs, self._inputs = self._inputs, ()
        with tier.lock:
            for key in inputs:
                if entry := tier.entries.get(key):
                    tier.note_use(entry, fence)
        return fence

    def _is_alone(self) -> bool:
        return len(self._tier.schedule.running()) <= 1
