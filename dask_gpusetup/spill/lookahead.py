"""Copying while a task computes: the next inputs return, and other values leave."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress

from dask.typing import Key

from dask_gpusetup.spill import fences
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Account, Allocation, Sizes, missing_bytes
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
        self.expected: dict[Key, Sizes] = {}
        #: The tasks that have been let start, and have not ended.
        self.executing: set[Key] = set()
        self.newest: Key | None = None
        #: The inputs of the next tasks that there is room for, the first needed first.
        self._wanted: list[Key] = []

    def plan(self, inputs: Sequence[Key], upcoming: Sequence[Key]) -> None:
        """Choose among ``upcoming``, for a task with ``inputs`` that is starting."""
        with self._tier.lock:
            fitting = (self._fitting(a, inputs, upcoming) for a in self._tier.accounts)
            self._wanted = list(upcoming[: min(fitting)])

    def _fitting(
        self, account: Account, inputs: Sequence[Key], upcoming: Sequence[Key]
    ) -> int:
        """How many of ``upcoming`` there is room for on one GPU."""
        room = self._most(account) - sum(self._size(account, key) for key in inputs)
        ahead = (account.limit.nbytes or 0) * _SHARE
        for count, key in enumerate(upcoming):
            entry, size = self._tier.entries.get(key), self._size(account, key)
            room -= size
            ahead -= 0 if entry and entry.is_whole else size
            if size and min(room, ahead) < 0:
                return count
        return len(upcoming)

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
                    sizes = self._missing(key)
                if sizes:
                    if not all(self._has_room(*each) for each in sizes.items()):
                        break
                    self._allocate(key)
                    keys.append(key)
        return keys

    def _has_room(self, account: Account, size: int) -> bool:
        with self._tier.lock:
            if account.nbytes + size > self._most(account):
                return False
        self._evictor.update_limit(account, size)
        with self._tier.lock:
            fits = account.nbytes + size <= self._most(account)
        return fits and not account.limit.is_tight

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
                    tier.touch(key, entry)
        finally:
            with tier.lock:
                tier.ledger.release(held)

    def start(self, allocated: list[Key]) -> None:
        """Start the copies in the background, once their fence has been recorded."""
        tier = self._tier
        if allocated:
            tier.background.later("prefetch", self._fill, allocated)
        with tier.lock:
            is_short = any(
                a.limit.nbytes and a.nbytes > self._target(a) for a in tier.accounts
            )
        if is_short:
            tier.background.later("spill", self._spill)

    def _fill(self, keys: list[Key]) -> None:
        tier = self._tier
        for key in keys:
            with tier.lock:
                entry = tier.entries.get(key)
                held = list(map(tier.ledger.hold, entry.held)) if entry else []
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
        for account in self._tier.accounts:
            target = functools.partial(self._target, account)
            self._evictor.spill_until(account, target, self, self._fetch_between_tasks)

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

    def _most(self, account: Account) -> int:
        return (account.limit.nbytes or 0) - _on(account, self.expected.values())

    def _target(self, account: Account) -> int:
        if account.limit.nbytes is None:
            return account.nbytes
        return self._most(account) - _on(account, map(self._missing, self._wanted))

    def _missing(self, key: Key) -> Sizes:
        entry = self._tier.entries.get(key)
        if entry is None or entry.is_whole or entry.spilled is None:
            return {}
        return missing_bytes(entry.spilled.frames())

    def _size(self, account: Account, key: Key) -> int:
        entry = self._tier.entries.get(key)
        held = (
            sum(a.span[1] for a in entry.held if a.account is account) if entry else 0
        )
        return held + self._missing(key).get(account, 0)


def _on(account: Account, sizes: Iterable[Sizes]) -> int:
    return sum(each.get(account, 0) for each in sizes)
