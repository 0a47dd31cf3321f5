"""Bringing values to the device before their tasks start."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from dask.typing import Key

from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Allocation, Sizes, missing_bytes, note_arrival
from dask_gpusetup.spill.loader import Loader

#: How long a starting task waits for its turn to prefetch, in seconds.
_PATIENCE = 0.01


class Prefetcher:
    """One thread calls `allocate`, which is quick, and another then calls `fill`."""

    def __init__(self, tier: DeviceTier, evictor: Evictor, loader: Loader) -> None:
        self._tier = tier
        self._evictor = evictor
        self._loader = loader

    def missing_bytes(self, key: Key) -> Sizes:
        """The device memory that prefetching ``key`` would allocate."""
        with self._tier.lock:
            if key in self._tier.undecoded:
                return self._loader.uploads.missing_bytes(key)
            entry = self._tier.entries.get(key)
            if entry is None or entry.is_whole or entry.spilled is None:
                return {}
            return missing_bytes(entry.spilled.frames())

    def allocate(self, keys: Iterable[Key], beside: Sizes) -> list[Key]:
        """Allocate for ``keys`` in order, while they fit with ``beside`` more bytes.

        This evicts nothing, and never raises. It returns the keys to `fill`. Spilled
        values keep their host copies until they are read, so can be evicted for free.
        """
        evictor = self._evictor
        allocated: list[Key] = []
        with (
            evictor.turn(_PATIENCE) as has_turn,
            evictor.evicting_nothing(),
            suppress(Exception),  # the task that reads the value will retry
        ):
            for key in keys if has_turn else ():
                if not (sizes := self.missing_bytes(key)):
                    continue
                needed = {gpu: n + beside.get(gpu, 0) for gpu, n in sizes.items()}
                # First by the old limits, since recomputing them may wait for the GPU.
                if any(gpu.excess(n) for gpu, n in needed.items()):
                    break
                note_arrival(sizes)
                fits = evictor.reserve(needed, evict=False)
                if not fits or any(gpu.limit.is_tight for gpu in sizes):
                    break
                self._allocate_ahead(key)
                allocated.append(key)
        return allocated

    def _allocate_ahead(self, key: Key) -> None:
        tier = self._tier
        if key in tier.undecoded:
            self._loader.uploads.allocate(key)
        entry = tier.entries.get(key)
        if entry is None or (spilled := entry.spilled) is None:
            return
        with self._holding() as held:
            self._loader.allocate(spilled, held)
            with tier.lock:
                if entry.spilled is spilled and not entry.is_whole:
                    held[:], entry.held = entry.held, held[:]
                    tier.touch(key, entry)

    def fill(self, keys: Iterable[Key]) -> None:
        """Copy the bytes of prefetched values to the device. This never raises."""
        tier = self._tier
        for key in keys:
            self._loader.uploads.finish(key)
            # The task that reads the value copies again, and meets any error itself.
            with self._holding() as held, suppress(Exception):
                with tier.lock:
                    entry = tier.entries.get(key)
                    held += map(tier.ledger.hold, entry.held if entry else ())
                    spilled = entry and entry.spilled
                    is_ready = spilled and spilled.needs_only(held)
                for allocation in held:
                    tier.moves.fill(allocation)
                # Rebuild the object now, or its task would wait for a thread to do so.
                if entry and spilled and is_ready:
                    with self._evictor.evicting_nothing():
                        self._loader.rebuild(
                            key, entry, spilled, linked={}, values={}, to_change=False
                        )
        tier.background.empty_trash()

    @contextmanager
    def _holding(self) -> Iterator[list[Allocation]]:
        """Yield a list for held allocations, which are released after the block."""
        tier = self._tier
        held: list[Allocation] = []
        try:
            yield held
        finally:
            with tier.lock:
                tier.ledger.release(held)
                tier.moves.ended.notify_all()  # they can be evicted again
