"""Bringing spilled values back to the device."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import captures, fences
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import (
    Allocation,
    Sizes,
    missing_bytes,
    missing_segments,
    totals,
)
from dask_gpusetup.spill.search import find
from dask_gpusetup.spill.spilled_value import SpilledValue
from dask_gpusetup.spill.stored_value import StoredValue
from dask_gpusetup.spill.undecoded import PLACES, UndecodedValue

#: How far above the limit a task's inputs may go, until others have left.
_BORROWED = 0.25


class Loader:
    """Its methods block, and are called without the tier's lock, from any thread.

    If one raises, each value is either whole or still spilled.
    """

    def __init__(self, tier: DeviceTier, evictor: Evictor, has_gpu: bool) -> None:
        self.has_gpu = has_gpu
        self._tier = tier
        self._evictor = evictor

    def read(
        self, keys: Collection[Key], *, to_change: bool, is_only_task: bool = False
    ) -> dict[Key, Any]:
        """Return the whole value of each key that is still in the tier.

        All memory is allocated before any is copied: values that do not fit together
        then cost no copy, and one fence serves them all.

        For what ``is_only_task``, values may leave while these return. The caller must
        then wait for the store to be back under its limit.
        """
        tier = self._tier
        values: dict[Key, Any] = {}
        held: list[Allocation] = []
        try:
            while True:
                with tier.lock:
                    missing = self._collect(keys, values, held, to_change)
                    frames = [f for _, _, spilled in missing for f in spilled.frames()]
                    sizes = missing_bytes(frames)
                if not missing:
                    return values
                links = [link for _, _, spilled in missing for link in spilled.links]
                linked = self.read(links, to_change=True) if links else {}
                unframed = [n for *_, s in missing for n in s.unframed_bytes.items()]
                if unframed or not (is_only_task and self._swap(missing, held, sizes)):
                    with tier.lock:
                        sizes = missing_bytes(frames)
                    self._evictor.enforce(totals([*sizes.items(), *unframed]))
                for _, _, spilled in missing:
                    allocate = functools.partial(self.allocate, spilled, held)
                    self._evictor.with_room(allocate, sizes)
                for allocation in held:
                    tier.moves.fill(allocation)
                for key, entry, spilled in missing:
                    self._rebuild(key, entry, spilled, linked, values, to_change)
        finally:
            with tier.lock:
                tier.ledger.release(held)
            tier.background.empty_trash()

    def decode(self, value: UndecodedValue) -> Any:
        """Rebuild a value that has arrived, on the worker's own GPU if it has one."""
        if not self.has_gpu:
            return value.decode()
        size, accounts = value.__sizeof__(), self._tier.accounts
        places = pickle.loads(value.header).get(PLACES) if accounts[1:] else None
        sizes = totals(
            (accounts[position if position < len(accounts) else 0], nbytes)
            for position, nbytes in places or [(0, size)]
        )
        # Views of one array each have its size, but arrive as one.
        self._evictor.enforce({gpu: min(n, size) for gpu, n in sizes.items()})
        captures.wait()  # libraries copy on the default stream
        with copies.worker_context:
            # A failed allocation does not say which GPU it was on.
            return self._evictor.with_room(value.decode, dict.fromkeys(accounts, size))

    def read_undecoded(self, key: Key) -> Any:
        """Decode a stored value that has arrived. With a GPU it is then kept so."""
        tier = self._tier
        try:
            value = tier.host.peek(key)
        except (KeyError, FileNotFoundError):  # another thread has decoded it, perhaps
            return self.read([key], to_change=True)[key]
        if type(value) is UndecodedValue:
            value = self.decode(value)
            contents = tier.examine(key, value, whole=True)
            with tier.lock:
                if self.has_gpu and key in tier.undecoded:
                    tier.delete(key)
                    tier.put(key, value, contents)
        return value

    def allocate(self, spilled: SpilledValue, held: list[Allocation]) -> None:
        """Give all of a value's frames device memory, and hold that in ``held``."""
        tier = self._tier
        with self._evictor.turn(patience=-1):
            with tier.lock:
                self._hold_frames(spilled, held)
                segments = missing_segments(spilled.frames())
            for segment in segments:
                if allocation := tier.moves.allocate(segment):
                    held.append(allocation)

    def _swap(
        self,
        missing: list[tuple[Key, StoredValue, SpilledValue]],
        held: list[Allocation],
        sizes: Sizes,
    ) -> bool:
        """Allocate in the room that the limit leaves for tasks, while none is running,
        and start to spill. Return False if there is no such room, or no need.
        """
        tier = self._tier
        for account, size in sizes.items():
            limit = self._evictor.update_limit(account, size)
            if not limit or size > limit * _BORROWED:
                return False
        if tier.is_over_limit():
            return False
        with self._evictor.evicting_nothing(), suppress(Exception):
            for _, _, spilled in missing:
                self.allocate(spilled, held)
            fences.record(is_alone=True)  # first, or it would cover the spill
            if tier.is_over_limit():
                tier.background.later("spill", self._evictor.enforce)
            return True
        return False

    def _collect(
        self,
        keys: Collection[Key],
        values: dict[Key, Any],
        held: list[Allocation],
        to_change: bool,
    ) -> list[tuple[Key, StoredValue, SpilledValue]]:
        """Put the values that are whole into ``values``, and return the others."""
        tier, missing = self._tier, []
        for key in keys:
            if key in values or (entry := tier.entries.get(key)) is None:
                continue
            if entry.is_whole:
                entry.reads += 1
                values[key] = tier.hand_out(key, entry) if to_change else entry.value
                held += map(tier.ledger.hold, entry.held)
            else:
                assert entry.spilled is not None
                self._hold_frames(entry.spilled, held)
                missing.append((key, entry, entry.spilled))
        return missing

    def _hold_frames(self, spilled: SpilledValue, held: list[Allocation]) -> None:
        on_device = {frame.allocation for frame in spilled.frames()}
        held += [self._tier.ledger.hold(a) for a in on_device if a]

    def _rebuild(
        self,
        key: Key,
        entry: StoredValue,
        spilled: SpilledValue,
        linked: dict[Key, Any],
        values: dict[Key, Any],
        to_change: bool,
    ) -> None:
        """Make a value whole, unless another thread has done so, or has deleted it."""
        tier = self._tier

        def is_current() -> bool:
            return entry.spilled is spilled and not entry.is_whole

        with tier.lock:
            if not is_current():
                return
            snapshot = spilled.snapshot(prefer_host=False)
        with snapshot:
            join = functools.partial(snapshot.join, [linked[k] for k in spilled.links])
            joined = self._evictor.with_room(join, spilled.unframed_bytes)
        spans = [tier.spans_of(find(value)) for value in joined]
        with tier.lock:
            if not is_current():
                tier.background.discard(joined)
                return
            for name, at in list(spilled.positions.items()):
                tier.make_whole(tier.entries[name], joined[at], spans[at])
            # A value that was rebuilt by copying would be on the device twice, and of
            # several values, a change to one may be a change to all.
            is_shared = len(joined) > 1 or spilled.links
            if is_shared or any(
                f.nbytes and f.allocation not in entry.held for f in spilled.frames()
            ):
                tier.background.discard(joined)
                for name in list(spilled.positions):
                    tier.drop_spilled(tier.entries[name])
            entry.reads += 1
            values[key] = tier.hand_out(key, entry) if to_change else entry.value
