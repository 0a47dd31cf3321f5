"""Copying while a task computes: the next inputs return, and other values leave."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from dask.typing import Key

from dask_gpusetup.spill import fences
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Allocation, missing_bytes
from dask_gpusetup.spill.loader import Loader

#: The part of the limit that may be fetched ahead. More would evict values that
#: are needed soon, for no more overlap.
_SHARE = 0.5
#: How long a starting task waits for its turn to allocate, in seconds.
_PATIENCE = 0.01


class Lookahead:
    """Nothing here exceeds the limit, or raises. What fails is done again on demand.

    A prefetched value keeps its host copy until a task reads it, so it leaves for free.
    """

    def __init__(self, tier: DeviceTier, evictor: Evictor, loader: Loader) -> None:
        self._tier = tier
        self._evictor = evictor
        self._loader = loader
        #: The device bytes that each running task is expected to add.
        self.expected: dict[Key, int] = {}
        #: The tasks that have been let start, and have not ended.
        self.executing: set[Key] = set()
        self.newest: Key | None = None
        #: The inputs of the next tasks that there is room for, the first needed first.
        self._wanted: list[Key] = []

    def plan(self, inputs: Sequence[Key], upcoming: Sequence[Key]) -> None:
        """Choose among ``upcoming``, for a task with ``inputs`` that is starting."""
        tier, wanted = self._tier, []
        with tier.lock:
            limit = tier.limit.nbytes or 0
            taken = sum(map(self._size, inputs)) + sum(self.expected.values())
            room, ahead = limit - taken, limit * _SHARE
            for key in upcoming:
                entry, size = tier.entries.get(key), self._size(key)
                room -= size
                ahead -= 0 if entry and entry.is_whole else size
                if min(room, ahead) < 0:
                    break
                wanted.append(key)
            self._wanted = wanted

    def stop(self) -> None:
        self._wanted = []

    def allocate(self) -> list[Key]:
        """Give memory to the wanted values that fit now, and return their keys.

        This is done between tasks: there it races with no task's own allocations, and
        the fence that the memory needs covers no later kernel.
        """
        keys: list[Key] = []
        if not self._wanted:
            return keys
        with (
            self._evictor.turn(_PATIENCE) as has_turn,
            self._evictor.evicting_nothing(),
            suppress(Exception),
        ):
            for key in self._wanted if has_turn else ():
                with self._tier.lock:
                    size = self._missing(key)
                if size:
                    if not self._has_room(size):
                        break
                    self._allocate(key)
                    keys.append(key)
        return keys

    def _has_room(self, size: int) -> bool:
        tier = self._tier
        with tier.lock:
            if tier.ledger.device_bytes + size > self._most():
                return False
        self._evictor.update_limit(size)
        with tier.lock:
            fits = tier.ledger.device_bytes + size <= self._most()
        return fits and not tier.limit.is_tight

    def _allocate(self, key: Key) -> None:
        tier = self._tier
        entry = tier.entries.get(key)
        if entry is None or (spilled := entry.spilled) is None:
            return
        held: list[Allocation] = []
        try:
            self._loader.allocate(spilled, held)
            with tier.lock:
                if entry.spilled is spilled and not entry.is_whole:
                    held, entry.held = entry.held, held
                    tier.order.touch(key)
        finally:
            with tier.lock:
                tier.ledger.release(held)

    def start(self, allocated: list[Key]) -> None:
        """Start the copies in the background, once their fence has been recorded."""
        tier = self._tier
        if allocated:
            tier.background.later("prefetch", self._fill, allocated)
        with tier.lock:
            is_short = tier.limit.nbytes and tier.ledger.device_bytes > self._target()
        if is_short:
            tier.background.later("spill", self._spill)

    def _fill(self, keys: list[Key]) -> None:
        tier = self._tier
        for key in keys:
            with tier.lock:
                entry = tier.entries.get(key)
                held = [tier.ledger.hold(a.span) for a in entry.held] if entry else []
            try:
                with suppress(Exception):
                    for allocation in held:
                        tier.moves.fill(allocation)
            finally:
                with tier.lock:
                    tier.ledger.release(held)
                    tier.moves.ended.notify_all()
        tier.background.empty_trash()

    def _spill(self) -> None:
        self._evictor.spill_until(self._target, self, self._fetch_between_tasks)

    def _fetch_between_tasks(self) -> None:
        """Use the room that a spill has just made, while tasks only wait for copies.

        A fence that is recorded now does not cover the next spill; a later one would.
        """
        if not self.executing and (allocated := self.allocate()):
            fences.record(is_alone=not self.executing)
            self._tier.background.later("prefetch", self._fill, allocated)

    def __contains__(self, key: object) -> bool:
        """Whether ``key`` is about to be needed, and so must not leave early."""
        return key == self.newest or key in self._wanted

    def _most(self) -> int:
        return (self._tier.limit.nbytes or 0) - sum(self.expected.values())

    def _target(self) -> int:
        if self._tier.limit.nbytes is None:
            return self._tier.ledger.device_bytes
        return self._most() - sum(map(self._missing, self._wanted))

    def _missing(self, key: Key) -> int:
        entry = self._tier.entries.get(key)
        if entry is None or entry.is_whole or entry.spilled is None:
            return 0
        return missing_bytes(entry.spilled.frames())

    def _size(self, key: Key) -> int:
        entry = self._tier.entries.get(key)
        held = sum(allocation.span[1] for allocation in entry.held) if entry else 0
        return held + self._missing(key)
