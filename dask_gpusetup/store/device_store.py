"""The mapping that a worker uses in place of its own store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dask.typing import Key
from distributed.spill import SpillBuffer

from dask_gpusetup.hardware.copies import Copier
from dask_gpusetup.store import containers
from dask_gpusetup.store.device_tier import DeviceTier
from dask_gpusetup.store.disk_tier import DiskBackedTier
from dask_gpusetup.store.eviction import Schedule
from dask_gpusetup.store.faults import FaultLog
from dask_gpusetup.store.host_buffers import HostBuffers
from dask_gpusetup.store.host_tier import HostTier
from dask_gpusetup.store.limits import Limit
from dask_gpusetup.store.statistics import SpillStatistics

#: How long an unused host buffer is kept, in seconds.
_KEEP_BUFFERS = 30.0
#: How long a failed allocation waits for the store. Its thread may hold a library's
#: lock that the thread inside the store needs.
_LOCK_TIMEOUT = 120.0

_sending: ContextVar[bool] = ContextVar("sending", default=False)


class DeviceStore(MutableMapping[Key, Any]):
    """A device tier over ``host``, which may already hold values.

    Device values stay on the GPU up to ``limit``, and beyond it are copied into
    ``host``; all other values go straight there. Only reading a value moves it to the
    device. A failure to spill is logged, never raised, and loses nothing. All methods
    may be called from any thread.

    Parameters
    ----------
    host
        The worker's own store. It must not be used directly until `retire` is done.
    limit
        How much may stay on the device.
    immutable
        Keep the host copy of an unspilled value, so that spilling it again is free.
    schedule
        Says which values are in use, and when the others are needed.
    pinned_limit
        The most host memory to pin, in bytes.
    copier
        The GPU; by default the first that the process sees.
    """

    def __init__(
        self,
        host: MutableMapping[Key, Any],
        limit: Limit,
        *,
        immutable: bool = False,
        schedule: Schedule | None = None,
        pinned_limit: int = 2**30,
        copier: Copier | None = None,
    ) -> None:
        self.host = host
        copier = copier or Copier()
        self._faults = faults = FaultLog()
        buffers = HostBuffers(copier, pinned_limit, faults)
        self._host = (
            DiskBackedTier(host, buffers, faults)
            if type(host) is SpillBuffer
            else HostTier(host, buffers)
        )
        self._device = DeviceTier(
            self._host, copier, faults, schedule or Schedule(), self._search_host
        )
        self._lock = threading.RLock()
        self._keys: dict[Key, None] = dict.fromkeys(host)
        #: Host values that were only glanced at, and those not looked at at all.
        self._glanced: set[Key] = set()
        self._unseen: set[Key] = set()
        self._on_empty: Callable[[], None] | None = None
        self._retired = False
        self._thread = threading.local()
        self.resume(limit, immutable=immutable)

    def __setitem__(self, key: Key, value: Any) -> None:
        with self._lock:
            leaves = [] if self._retired else self._glance(key, value)
            spans = self._device.spans(key, leaves) if leaves else set()
            if key in self._keys:
                self._forget(key)
            try:
                if leaves:
                    size = self._device.add(key, value, spans)
                else:
                    self._host.put(key, value)
            except BaseException:
                self._keys.pop(key, None)
                raise
            self._keys[key] = None
            if leaves is None:
                self._glanced.add(key)
            if not leaves:
                self._host.trim()
            elif size:
                self._device.enforce(size, newest=key)

    def __getitem__(self, key: Key) -> Any:
        with self._lock:
            entry = self._device.entries.get(key)
            if entry is not None:
                if entry.spilled is not None and _sending.get():
                    stand_in = entry.spilled.for_sending()
                    if stand_in is not None:
                        return stand_in
                return self._device.get(key)
            if key not in self._keys:
                raise KeyError(key)
            value = self._host.get(key)
            if key in self._unseen and (size := self._adopt(key, value)):
                self._device.enforce(size)
            return value

    def __delitem__(self, key: Key) -> None:
        with self._lock:
            del self._keys[key]
            self._forget(key)
            self._close_if_empty()

    # These take no lock: the event loop asks all the time, and must not wait for a
    # thread that is spilling.
    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self._keys))

    def __len__(self) -> int:
        return len(self._keys)

    def clear(self) -> None:
        for key in self:  # the inherited method reads every value
            del self[key]

    def __repr__(self) -> str:
        now = self.statistics()
        host = "dict" if type(self.host) is dict else repr(self.host)
        return f"<DeviceStore: {now.device_bytes}/{now.limit} on {host}>"

    def __getattr__(self, name: str) -> Any:
        # Dask asks whether its store has ``spilled_total``, ``slow`` and the like.
        if name.startswith("_") or name == "host":
            raise AttributeError(name)
        return getattr(self.host, name)

    @property
    def fast(self) -> Any:
        """True-ish if `evict` has something to do. Missing if ``host`` has none."""
        with self._lock:
            return self.host.fast or self._host.buffers.idle_bytes > 0  # type: ignore[attr-defined]

    def evict(self) -> int:
        """Free some host memory and return how much, or -1: Dask's manual eviction."""
        with self._lock:
            return self._host.buffers.shrink(1) or self._host.evict()

    def statistics(self) -> SpillStatistics:
        """A snapshot, in constant time and without waiting for a spill."""
        ledger, host = self._device.ledger, self._host
        spills, unspills = ledger.spills, ledger.unspills
        return SpillStatistics(
            self._device.limit.nbytes,
            ledger.device_bytes,
            max(0, host.part_bytes - host.disk_bytes),
            host.disk_bytes,
            host.buffers.pinned_bytes,
            *(spills.count, spills.nbytes, spills.seconds),
            *(unspills.count, unspills.nbytes, unspills.seconds),
        )

    @staticmethod
    @contextmanager
    def sending() -> Iterator[None]:
        """Within this, a spilled value is read as a stand-in for Dask to serialize."""
        token = _sending.set(True)
        try:
            yield
        finally:
            _sending.reset(token)

    def spill_on_demand(self, nbytes: int) -> bool:
        """Make room after an allocation failed; say whether to try it again."""
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT):
            return False
        try:
            self._device.free(nbytes)
            # Another thread may have made the room, while this one waited.
            freed = self._device.ledger.freed_bytes
            seen, self._thread.freed = getattr(self._thread, "freed", 0), freed
            return freed != seen
        finally:
            self._lock.release()

    def maintain(self) -> None:
        """Give way to a neighbour, retry a disk, free old buffers. Call it often."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            device = self._device
            # What a running task holds would be taken for a shortage.
            if device.ledger.device_bytes and not device.order.schedule.running():
                device.enforce()
            self._host.buffers.expire(_KEEP_BUFFERS)
            self._host.trim()
        finally:
            self._lock.release()

    def resume(self, limit: Limit, *, immutable: bool) -> None:
        """Take charge of the device values in ``host``: at first, or after `retire`."""
        with self._lock:
            self._retired, self._on_empty = False, None
            self._device.limit, self._device.immutable = limit, immutable
            self._unseen = self._keys.keys() - self._device.entries.keys()
            for key in self:
                if key in self._unseen and self._host.in_memory(key):
                    self._adopt(key, self._host.peek(key))
            if self._device.ledger.device_bytes:
                self._device.enforce()

    def retire(self, on_empty: Callable[[], None]) -> None:
        """Hand every value to ``host``, and call ``on_empty`` once it has them all.

        Spilled values may not fit on the device together. They stay here, and return
        one at a time when they are read, until they are deleted.
        """
        with self._lock:
            self._retired, self._on_empty = True, on_empty
            self._glanced.clear()
            self._unseen.clear()
            self._device.limit = Limit(0)
            for key, entry in list(self._device.entries.items()):
                if entry.held is not None:
                    try:
                        self._host.put(key, entry.value)
                    except Exception as error:
                        self._faults.report("A value cannot be handed back", error, key)
                    else:
                        self._device.remove(key)
            self._close_if_empty()

    def _glance(self, key: Key, value: object) -> containers.Leaves | None:
        try:
            return containers.glance(value)
        except Exception as error:  # a container of the user's own making
            self._faults.report("A value cannot be searched for arrays", error, key)
            return []

    def _forget(self, key: Key) -> None:
        if key in self._device.entries:
            self._device.remove(key)
        else:
            self._glanced.discard(key)
            self._unseen.discard(key)
            self._host.delete(key)

    def _adopt(self, key: Key, value: object, *, search: bool = False) -> int:
        """Move a value from the host tier to the device tier, if it belongs there."""
        self._unseen.discard(key)
        leaves = containers.find(value) if search else self._glance(key, value)
        if leaves is None:
            self._glanced.add(key)
        if not leaves:
            return 0
        spans = self._device.spans(key, leaves)
        self._host.delete(key)
        return self._device.add(key, value, spans)

    def _search_host(self) -> bool:
        """The last resort: look right through the values that were only glanced at."""
        found = 0
        while self._glanced:
            key = self._glanced.pop()
            if self._host.in_memory(key):
                try:
                    found += self._adopt(key, self._host.peek(key), search=True)
                except Exception as error:
                    self._faults.report("A value cannot be searched", error, key)
        return found > 0

    def _close_if_empty(self) -> None:
        if self._on_empty is not None and not self._device.entries:
            on_empty, self._on_empty = self._on_empty, None
            self._host.close()
            on_empty()
