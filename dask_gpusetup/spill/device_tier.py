"""The device values of a store: which are on the device, and moving them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any

from dask.typing import Key

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.copies import CopyError
from dask_gpusetup.spill.eviction import EvictionOrder, Schedule
from dask_gpusetup.spill.faults import FaultLog, is_out_of_memory
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.ledger import Allocation, Ledger
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.registry import release_caches
from dask_gpusetup.spill.search import Leaves, find, sample_for_device_values
from dask_gpusetup.spill.spilled_value import SpilledValue

_STAYS = "A value cannot be spilled, so it stays on the GPU"
#: How long a failed allocation waits for the store, in seconds. Its thread may hold a
#: library's lock that the thread inside the store needs.
_LOCK_TIMEOUT = 120.0


class StoredValue:
    """One key's value: whole, taken apart, or both if values are immutable."""

    __slots__ = ("held", "spilled", "value")

    def __init__(self, value: object, held: list[Allocation]) -> None:
        self.value = value
        #: The allocations of the whole value; None while there is no whole value.
        self.held: list[Allocation] | None = held
        self.spilled: SpilledValue | None = None


class DeviceTier:
    """Keeps the values that hold device memory, and passes the others to ``host``.

    Only `make_room` and `with_room` take ``lock`` themselves. The tier is re-entered
    whenever an allocation of its own fails and causes spilling on demand.
    """

    def __init__(
        self, host: HostTier, faults: FaultLog, schedule: Schedule, lock: Any
    ) -> None:
        self.limit = Limit(None)
        self.immutable = False
        self.entries: dict[Key, StoredValue] = {}
        self.ledger = Ledger(host)
        self.order = EvictionOrder(schedule)
        self._host = host
        self._faults = faults
        self._lock = lock
        self._in_charge = False
        #: Host values that were only sampled, and those not looked at at all.
        self._sampled: set[Key] = set()
        self._unseen: set[Key] = set()
        #: Whether a spilled value was cyclic, so that only a collection frees it.
        self._has_garbage = False
        self._thread = threading.local()

    def put(self, key: Key, value: object) -> None:
        leaves = self._sample(key, value) if self._in_charge else []
        if leaves:
            if size := self._add(key, value, leaves):
                self.enforce(size, newest=key)
            return
        self._host.put(key, value)
        if leaves is None:
            self._sampled.add(key)
        self._host.trim()

    def get(self, key: Key) -> Any:
        entry = self.entries.get(key)
        if entry is None:
            value = self._host.get(key)
            if key in self._unseen and (size := self._adopt(key, value)):
                self.enforce(size, newest=key)
            return value
        if entry.held is None:
            assert entry.spilled is not None
            self._restore(entry, entry.spilled)
        if entry.held:
            self.order.touch(key)
        return entry.value

    def delete(self, key: Key) -> None:
        entry = self.entries.pop(key, None)
        if entry is None:
            self._sampled.discard(key)
            self._unseen.discard(key)
            self._host.delete(key)
            return
        self.order.discard(key)
        if entry.spilled is not None:
            entry.spilled.discard()
        self.ledger.release(entry.held or ())

    def _sample(self, key: Key, value: object) -> Leaves | None:
        try:
            return sample_for_device_values(value)
        except Exception as error:  # a class that cannot be hashed, say
            self._faults.report("A value cannot be searched for arrays", error, key)
            return []

    def take_over(self, keys: Iterable[Key], limit: Limit) -> None:
        """Adopt the host's device values: those in memory now, the rest when read."""
        self._in_charge, self.limit = True, limit
        for key in keys:
            if key not in self.entries:
                self._unseen.add(key)
                if self._host.in_memory(key):
                    self._adopt(key, self._host.peek(key))
        if self.ledger.device_bytes:
            self.enforce()

    def hand_back(self) -> None:
        """Move whole values to the host tier. Spilled ones return one at a time."""
        self._in_charge, self.limit = False, Limit(0)
        self._sampled.clear()
        self._unseen.clear()
        for key, entry in list(self.entries.items()):
            if entry.held is not None:
                try:
                    self._host.put(key, entry.value)
                except Exception as error:
                    self._faults.report("A value cannot be handed back", error, key)
                else:
                    self.delete(key)

    def enforce(self, size: int = 0, *, newest: Key | None = None) -> None:
        """Spill until there is room under the limit for ``size`` more bytes.

        With ``newest``, those bytes are that key's, and are already counted.
        """
        ledger = self.ledger
        try:
            limit = self.limit.update(ledger.device_bytes, size, release_caches)
        except Exception as error:
            self._faults.report("Free GPU memory cannot be measured", error)
            limit = self.limit.nbytes
        if limit is None:
            return
        if newest is None:
            self._spill_until(max(0, limit - size))
        elif ledger.device_bytes > limit:
            if size <= limit:
                # The scheduler sends what depends on a result only once it knows of
                # it, so the newest value looks unwanted, and is likely needed next.
                self.order.discard(newest)
                self._spill_until(limit)
            self.order.touch(newest, first=size > limit)
            self._spill_until(limit)

    def make_room(self, nbytes: int) -> bool:
        """Try to free ``nbytes``; say whether a failed allocation may now succeed."""
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT):
            return False
        try:
            ledger, thread = self.ledger, self._thread
            if not ledger.device_bytes:
                self._search_host()
            self._spill_until(max(0, ledger.device_bytes - max(1, nbytes)))
            self.collect_garbage()
            # This counts room that another thread made while this one waited, too.
            has_freed = ledger.freed_bytes != getattr(thread, "freed", 0)
            thread.freed = ledger.freed_bytes
            release_caches()
            return bool(has_freed)
        finally:
            self._lock.release()

    def collect_garbage(self) -> None:
        """Free cyclic values that their task still held when they were spilled."""
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    def with_room(self, allocating: Callable[[], Any], nbytes: int) -> Any:
        """Spill on demand for a call that allocates, whoever's allocator it uses."""
        collected = False
        while True:
            try:
                return allocating()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.make_room(nbytes):
                    continue
                if collected:
                    raise
            collected = True
            gc.collect()
            release_caches()

    def _add(self, key: Key, value: object, leaves: Leaves) -> int:
        """Keep a value, and return its size. Nothing is spilled."""
        held = self._hold(leaves)
        self.entries[key] = StoredValue(value, held)
        if held:
            self.order.touch(key)
        return sum([allocation.span[1] for allocation in held])

    def _hold(self, leaves: Leaves) -> list[Allocation]:
        spans = set()
        for kind, item in leaves:
            try:
                spans.update(kind.allocations(item))
            except Exception as error:
                self._faults.report(_STAYS, error)
        return [self.ledger.hold(span) for span in spans]

    def _adopt(self, key: Key, value: object, *, search: bool = False) -> int:
        """Move a value from the host tier to this one, if it belongs here."""
        self._unseen.discard(key)
        leaves = find(value) if search else self._sample(key, value)
        if leaves is None:
            self._sampled.add(key)
        if not leaves:
            return 0
        self._host.delete(key)
        return self._add(key, value, leaves)

    def _search_host(self) -> bool:
        """The last resort: look right through the values that were only sampled."""
        found = 0
        while self._sampled:
            key = self._sampled.pop()
            if self._host.in_memory(key):
                try:
                    found += self._adopt(key, self._host.peek(key), search=True)
                except Exception as error:
                    self._faults.report("A value cannot be searched", error, key)
        return found > 0

    def _spill_until(self, nbytes: int) -> None:
        """Spill until at most ``nbytes`` are on the device, or nothing more can go."""
        ledger = self.ledger
        postponed = []
        needs_collection = False
        while ledger.device_bytes > nbytes:
            if ledger.loose:
                if not self._flush(next(iter(ledger.loose))):
                    break
            elif (key := self.order.pop()) is not None:
                if not self._take_apart(key):
                    postponed.append(key)
                elif spilled := self.entries[key].spilled:
                    needs_collection |= spilled.is_cyclic
            elif not self._search_host():
                break
        for key in postponed:
            self.order.touch(key)
        if needs_collection:
            self._has_garbage = True
            gc.collect()

    def _take_apart(self, key: Key) -> bool:
        """Return False if this should be tried again later for the same key."""
        entry = self.entries[key]
        if entry.spilled is None:
            try:
                with driver.current_context():
                    entry.spilled = SpilledValue(entry.value, self.ledger, self._host)
            except Exception as error:
                self._faults.report(_STAYS, error, key)
                return not (isinstance(error, OSError) or is_out_of_memory(error))
        held, entry.held, entry.value = entry.held, None, None
        self.ledger.release(held or ())
        self._host.trim()
        return True

    def _flush(self, allocation: Allocation) -> bool:
        """Copy an allocation out. Return False if the host has no room for now."""
        try:
            self.ledger.flush(allocation)
        except Exception as error:
            self._faults.report(_STAYS, error)
            if not isinstance(error, CopyError):
                return False
            del self.ledger.loose[allocation]
        self._host.trim()
        return True

    def _restore(self, entry: StoredValue, spilled: SpilledValue) -> None:
        """If this raises, the value is still spilled, and whole."""
        ledger = self.ledger
        frames = list(spilled.frames())
        held = [ledger.hold(f.allocation.span) for f in frames if f.allocation]
        try:
            size = ledger.missing_bytes(frames) + spilled.unframed_bytes
            self.enforce(size)
            value = self.with_room(
                lambda: spilled.load(held, keep=self.immutable), size
            )
            entry.value, entry.held = value, self._hold(find(value))
            # A value that was rebuilt by copying would be on the device twice.
            if not (self.immutable and set(held) <= set(entry.held)):
                entry.spilled = None
                spilled.discard()
        finally:
            ledger.release(held)
