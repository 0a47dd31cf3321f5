"""The device values of a store: which are on the device, and moving them."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from dask.typing import Key

from dask_gpusetup.hardware.copies import Copier, CopyError
from dask_gpusetup.store import containers, registry
from dask_gpusetup.store.array_interface import Span
from dask_gpusetup.store.eviction import EvictionOrder, Schedule
from dask_gpusetup.store.faults import FaultLog, is_out_of_memory
from dask_gpusetup.store.host_tier import HostTier
from dask_gpusetup.store.ledger import Allocation, Ledger
from dask_gpusetup.store.limits import Limit
from dask_gpusetup.store.spilled_value import SpilledValue

_STAYS = "A value cannot be spilled, so it stays on the GPU"


class Entry:
    """One key's value: whole, taken apart, or both if values are immutable."""

    __slots__ = ("held", "spilled", "value")

    def __init__(self, value: object, held: list[Allocation]) -> None:
        self.value = value
        #: The allocations of the whole value; None while there is no whole value.
        self.held: list[Allocation] | None = held
        self.spilled: SpilledValue | None = None


class DeviceTier:
    """Called under the store's lock, and re-entered whenever an allocation that it
    makes itself fails and causes spilling on demand.
    """

    def __init__(
        self,
        host: HostTier,
        copier: Copier,
        faults: FaultLog,
        schedule: Schedule,
        find_more: Callable[[], bool],
    ) -> None:
        self.limit = Limit(None)
        self.immutable = False
        self.entries: dict[Key, Entry] = {}
        self.ledger = Ledger(host, copier)
        self.order = EvictionOrder(schedule)
        self._host = host
        self._copier = copier
        self._faults = faults
        self._find_more = find_more

    def spans(self, key: Key, leaves: containers.Leaves) -> set[Span]:
        """The allocations behind some values, as far as they can be told."""
        spans: set[Span] = set()
        for kind, item in leaves:
            try:
                spans.update(kind.allocations(item))
            except Exception as error:
                self._faults.report(_STAYS, error, key)
        return spans

    def add(self, key: Key, value: object, spans: set[Span]) -> int:
        """Keep a value, and return its size. Nothing is spilled."""
        self.entries[key] = Entry(value, [self.ledger.hold(span) for span in spans])
        if spans:
            self.order.touch(key)
        return sum([nbytes for _, nbytes in spans])

    def remove(self, key: Key) -> None:
        entry = self.entries.pop(key)
        self.order.discard(key)
        if entry.spilled is not None:
            entry.spilled.discard()
        self.ledger.release(entry.held or ())

    def get(self, key: Key) -> Any:
        entry = self.entries[key]
        if entry.held is None:
            assert entry.spilled is not None
            self._restore(key, entry, entry.spilled)
        if entry.held:
            self.order.touch(key)
        return entry.value

    def enforce(self, size: int = 0, *, newest: Key | None = None) -> None:
        """Spill down to the limit, as ``size`` bytes arrive or, as ``newest``, have."""
        ledger = self.ledger
        try:
            self.limit.update(ledger.device_bytes, size, self.release_caches)
        except (CopyError, MemoryError) as error:
            self._faults.report("Free GPU memory cannot be measured", error)
        limit = self.limit.nbytes
        if limit is None:
            return
        if newest is None:
            self.spill_until(max(0, limit - size))
        elif ledger.device_bytes > limit:
            if size <= limit:
                # The scheduler sends what depends on a result only once it knows of
                # it, so the newest value looks unwanted, and is likely needed next.
                self.order.discard(newest)
                self.spill_until(limit)
            self.order.touch(newest, first=size > limit)
            self.spill_until(limit)

    def spill_until(self, nbytes: int) -> None:
        """Spill until at most ``nbytes`` are on the device, or nothing more can go."""
        ledger = self.ledger
        postponed = []
        while ledger.device_bytes > nbytes:
            if ledger.loose:
                if not self._flush(next(iter(ledger.loose))):
                    break
            elif (key := self.order.pop()) is not None:
                if not self._take_apart(key):
                    postponed.append(key)
            elif not self._find_more():
                break
        for key in postponed:
            self.order.touch(key)

    def free(self, nbytes: int) -> bool:
        """Try to free ``nbytes`` of device memory; say whether anything was spilled."""
        before = self.ledger.freed_bytes
        if not self.ledger.device_bytes:
            self._find_more()
        self.spill_until(max(0, self.ledger.device_bytes - max(1, nbytes)))
        self.release_caches()
        return self.ledger.freed_bytes > before

    def release_caches(self) -> None:
        with self._copier.current():
            registry.release_caches()

    def _take_apart(self, key: Key) -> bool:
        """False if that failed for now. What fails for good leaves the order."""
        entry = self.entries[key]
        if entry.spilled is None:
            try:
                with self._copier.current():
                    entry.spilled = SpilledValue(entry.value, self.ledger, self._host)
            except Exception as error:
                self._faults.report(_STAYS, error, key)
                return not (isinstance(error, OSError) or is_out_of_memory(error))
        held, entry.held, entry.value = entry.held, None, None
        self.ledger.release(held or ())
        self._host.trim()
        return True

    def _flush(self, allocation: Allocation) -> bool:
        """False if the host can take nothing for now."""
        try:
            self.ledger.flush(allocation)
        except Exception as error:
            self._faults.report(_STAYS, error)
            if not isinstance(error, CopyError):
                return False
            del self.ledger.loose[allocation]
        self._host.trim()
        return True

    def _restore(self, key: Key, entry: Entry, spilled: SpilledValue) -> None:
        """If this raises, the value is still spilled, and whole."""
        ledger = self.ledger
        frames = list(spilled.frames())
        held = [ledger.hold(f.allocation.span) for f in frames if f.allocation]
        try:
            size = ledger.missing_bytes(frames)
            self.enforce(size)
            value = self._retrying(lambda: self._join(spilled, held), size)
            spans = self.spans(key, containers.find(value))
            entry.value, entry.held = value, [ledger.hold(span) for span in spans]
            # A value that was rebuilt by copying would be on the device twice.
            if not (self.immutable and all(a.span in spans for a in held)):
                entry.spilled = None
                spilled.discard()
        finally:
            ledger.release(held)
        if not size:  # it was all host frames, and so its size was not known
            self.order.discard(key)
            self.enforce()

    def _join(self, spilled: SpilledValue, held: list[Allocation]) -> Any:
        for frame in spilled.frames():
            if frame.allocation is None and frame.segment is not None:
                held.append(self.ledger.load(frame.segment, keep=self.immutable))
        with self._copier.current():
            return spilled.join(lambda owner: owner.allocate(0, self._copier))

    def _retrying(self, allocating: Callable[[], Any], nbytes: int) -> Any:
        """Spill on demand for the store's own allocations, whoever's allocator."""
        collected = False
        while True:
            try:
                return allocating()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.free(nbytes):
                    continue
                if collected:
                    raise
            collected = True
            gc.collect()
            self.release_caches()
