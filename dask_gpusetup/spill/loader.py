"""Bringing spilled values back to the device."""

from __future__ import annotations

import functools
import gc
import pickle
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill import captures, fences
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.ledger import (
    Allocation,
    Sizes,
    missing_bytes,
    missing_segments,
    note_arrival,
    totals,
)
from dask_gpusetup.spill.search import find
from dask_gpusetup.spill.spilled_value import SpilledValue
from dask_gpusetup.spill.stored_value import StoredValue
from dask_gpusetup.spill.undecoded import PLACES, UndecodedValue
from dask_gpusetup.spill.uploads import Uploads

#: The largest inputs, as a fraction of the limit, that may load before room is made.
_BORROWED = 0.25


class Loader:
    """Unspills and decodes values. Its methods block: call them without the lock.

    Any thread may call them. After an error, each value is either *whole* (the object
    that a task gets) or still spilled.
    """

    def __init__(self, tier: DeviceTier, evictor: Evictor, has_gpu: bool) -> None:
        self.has_gpu = has_gpu
        self._tier = tier
        self._evictor = evictor
        self.uploads = Uploads(tier, evictor)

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

    def read(
        self, keys: Collection[Key], *, to_change: bool, is_only_task: bool = False
    ) -> dict[Key, Any]:
        """Return the whole value of each key that is still in the tier.

        All memory is allocated before any is copied: values that do not fit together
        then cost no copy, and one fence serves them all.

        ``to_change`` says that the caller may modify the values. With ``is_only_task``,
        the values may load above the limit while others spill in the background. The
        caller must then wait for the store to be back under its limit.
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
                note_arrival(totals([*sizes.items(), *unframed]))
                if unframed or not (is_only_task and self._swap(missing, held, sizes)):
                    with tier.lock:
                        sizes = missing_bytes(frames)
                    self._evictor.reserve(totals([*sizes.items(), *unframed]))
                for _, _, spilled in missing:
                    allocate = functools.partial(self.allocate, spilled, held)
                    self._with_room(allocate, sizes)
                for allocation in held:
                    tier.moves.fill(allocation)
                for key, entry, spilled in missing:
                    self.rebuild(key, entry, spilled, linked, values, to_change)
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
        current = driver.current_ordinal() - driver.own_ordinal()
        sizes = totals(
            (accounts[position if position < len(accounts) else 0], nbytes)
            for position, nbytes in places or [(current, size)]
        )
        # Views of one array each have its size, but arrive as one.
        note_arrival(sizes := {gpu: min(n, size) for gpu, n in sizes.items()})
        self._evictor.reserve(sizes)
        captures.wait()  # libraries copy on the default stream
        with copies.worker_context:
            # A failed allocation does not say which GPU it was on.
            return self._with_room(value.decode, dict.fromkeys(accounts, size))

    def read_undecoded(self, key: Key) -> Any:
        """Deserialize a stored value from a peer. With a GPU, store the result."""
        tier = self._tier
        self.uploads.finish(key)
        if (frames := tier.undecoded.get(key)) is not None:
            try:
                value = tier.host.peek(key)
            except (KeyError, FileNotFoundError):  # another thread has decoded it
                pass
            else:
                if type(value) is UndecodedValue:
                    value = self.decode(value)
                if not self.has_gpu or self.uploads.keep(key, frames, value):
                    return value
        values = self.read([key], to_change=True)
        return values[key] if values else tier.host.peek(key)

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

    def _with_room(self, allocating: Callable[[], Any], sizes: Sizes) -> Any:
        """Call ``allocating``. Each time it runs out of memory, spill and try again."""
        collected = False
        while True:
            try:
                return allocating()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self._evictor.free(sizes or dict.fromkeys(self._tier.accounts, 1)):
                    continue
                if collected:
                    raise
            collected = True
            gc.collect()
            self._tier.release_caches()

    def _swap(
        self,
        missing: list[tuple[Key, StoredValue, SpilledValue]],
        held: list[Allocation],
        sizes: Sizes,
    ) -> bool:
        """If no other task runs, load the inputs above the limit, and spill in the
        background. Return False if they are too large for that, or it fails.
        """
        tier, evictor = self._tier, self._evictor
        evictor.reserve(sizes, evict=False)  # which recomputes the limits
        if tier.is_over_limit() or any(
            size > (account.limit.nbytes or 0) * _BORROWED
            for account, size in sizes.items()
        ):
            return False
        # After a failure the caller makes room first, and meets any other error again.
        with evictor.evicting_nothing(), suppress(Exception):
            for _, _, spilled in missing:
                self.allocate(spilled, held)
            fences.record(is_alone=True)  # first, or it would cover the spill
            if tier.is_over_limit():
                tier.background.later("spill", evictor.reserve, {})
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

    def rebuild(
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
            joined = self._with_room(join, spilled.unframed_bytes)
        spans = [tier.spans_of(find(value)) for value in joined]
        with tier.lock:
            if not is_current():
                tier.background.discard(joined)
                return
            for name, at in list(spilled.positions.items()):
                tier.make_whole(tier.entries[name], joined[at], spans[at])
            # Drop the spilled form if it cannot be reused: a value rebuilt by copying
            # would be on the device twice, and a change to one value may change those
            # that share objects with it.
            is_shared = len(joined) > 1 or spilled.links
            if is_shared or any(
                f.nbytes and f.allocation not in entry.held for f in spilled.frames()
            ):
                tier.background.discard(joined)
                for name in list(spilled.positions):
                    tier.drop_spilled(tier.entries[name])
            entry.reads += 1
            values[key] = tier.hand_out(key, entry) if to_change else entry.value
