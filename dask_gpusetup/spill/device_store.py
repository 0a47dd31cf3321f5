"""The mapping that a worker uses in place of its own store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

from dask.typing import Key
from distributed.spill import SpillBuffer

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.disk_tier import DiskBackedTier
from dask_gpusetup.spill.eviction import Schedule, UnknownSchedule
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.host_buffers import HostBuffers
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.spilled_value import SpilledValue
from dask_gpusetup.spill.statistics import SpillStatistics
from dask_gpusetup.spill.undecoded import UndecodedValue

#: How long an unused host buffer is kept, in seconds.
_KEEP_BUFFERS = 30.0

#: Keys that are about to be read in order to be sent. The next read of each takes it
#: out, and returns ``function(key)``, called under the store's lock.
sending: ContextVar[dict[Key, Callable[[Key], Any]] | None]
sending = ContextVar("sending", default=None)


class DeviceStore(MutableMapping[Key, Any]):
    """A device tier over ``host``, which may already hold values.

    Device values stay on the GPU up to a limit, and beyond it are copied into
    ``host``; all other values go straight there. Only reading a value moves it to the
    device. A failure to spill is logged, never raised, and loses nothing. All methods
    may be called from any thread.

    Parameters
    ----------
    host
        The worker's own store. It must not be used directly until `retire` is done.
    limit, immutable, pinned_limit
        As for `resume`.
    schedule
        Says which values are in use, and when the others are needed.
    has_gpu
        Without one, device values that arrive are kept as they came, and each read
        gives their form on the host.
    """

    def __init__(
        self,
        host: MutableMapping[Key, Any],
        limit: Limit | None,
        *,
        immutable: bool = False,
        pinned_limit: int = 2**30,
        schedule: Schedule | None = None,
        has_gpu: bool = True,
    ) -> None:
        self.host = host
        self.has_gpu = has_gpu
        self.faults = faults = FaultLog()
        #: Called once `retire` has handed every value to ``host``.
        self.on_retired: Callable[[], None] | None = None
        self._lock = threading.RLock()
        buffers = HostBuffers(faults)
        self._host = (
            DiskBackedTier(host, buffers, faults)
            if type(host) is SpillBuffer
            else HostTier(host, buffers)
        )
        self._device = DeviceTier(
            self._host, faults, schedule or UnknownSchedule(), self._lock
        )
        self._keys: dict[Key, None] = dict.fromkeys(host)
        self._undecoded: set[Key] = set()
        self._is_retiring = False
        self.resume(limit, immutable=immutable, pinned_limit=pinned_limit)

    def __setitem__(self, key: Key, value: Any) -> None:
        with self._lock:
            if key in self._keys:
                self._forget(key)
            try:
                self._device.put(key, value)
            except BaseException:  # from a store of the user's own making
                self._keys.pop(key, None)
                raise
            self._keys[key] = None
            if type(value) is UndecodedValue:
                self._undecoded.add(key)

    def __getitem__(self, key: Key) -> Any:
        with self._lock:
            if key not in self._keys:
                raise KeyError(key)
            if (wanted := sending.get()) and key in wanted:
                return wanted.pop(key)(key)
            value = self._device.get(key)
            if type(value) is not UndecodedValue:
                return value
            value = self.decode(value)
            if self.has_gpu:
                self[key] = value
            return value

    def __delitem__(self, key: Key) -> None:
        with self._lock:
            del self._keys[key]
            self._forget(key)
            if self._is_retiring:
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
        """Truthy if `evict` has something to do. Missing if ``host`` has none."""
        memory = self.host.fast  # type: ignore[attr-defined]
        if memory:
            return memory
        with self._lock:
            return self._host.buffers.idle_bytes > 0 or memory

    def evict(self) -> int:
        """Free some host memory and return how much, or -1: Dask's manual eviction."""
        with self._lock:
            return self._host.buffers.shrink(1) or self._host.evict()

    def statistics(self) -> SpillStatistics:
        """A snapshot, in constant time and without waiting for a spill."""
        ledger, host, limit = self._device.ledger, self._host, self._device.limit
        spills, unspills = ledger.spills, ledger.unspills
        return SpillStatistics(
            limit.nbytes,
            ledger.device_bytes,
            max(0, host.part_bytes - host.disk_bytes),
            host.disk_bytes,
            host.buffers.pinned_bytes,
            *(spills.count, spills.nbytes, spills.seconds),
            *(unspills.count, unspills.nbytes, unspills.seconds),
        )

    def decode(self, value: UndecodedValue) -> Any:
        """Rebuild a value that has arrived, on the worker's own GPU if it has one."""
        if not self.has_gpu:
            return value.decode()
        # A thread that has not used CUDA would allocate on the first GPU.
        with driver.current_context():
            return self._device.with_room(value.decode, value.__sizeof__())

    def read_as_stored(self, key: Key) -> Any:
        """Read a value without decoding it, if it is an `UndecodedValue`."""
        with self._lock:
            return self._device.get(key)

    def spilled_form(self, key: Key) -> SpilledValue | None:
        """Return the copy of a device value that is off the device, if there is one."""
        entry = self._device.entries.get(key)
        return entry.spilled if entry else None

    def is_device_value(self, key: Key) -> bool:
        """Whether device data has been found in the value of ``key``."""
        return key in self._device.entries

    def take_buffer(self, nbytes: int) -> memoryview:
        """Return host memory to copy into. It is used again once its views are gone."""
        with self._lock:
            return self._host.buffers.take(nbytes).view

    def follow(self, schedule: Schedule) -> None:
        """Set the schedule of a store that was made before its worker."""
        self._device.order.schedule = schedule

    def spill_on_demand(self, nbytes: int) -> bool:
        """Make room after an allocation failed; say whether to try it again."""
        return self._device.make_room(nbytes)

    def is_spilled(self, key: Key) -> bool:
        """Whether reading ``key`` would take device memory."""
        entry = self._device.entries.get(key)
        return key in self._undecoded if entry is None else entry.held is None

    def is_entered(self) -> bool:
        """Whether the calling thread is inside the store, holding others up."""
        try:
            threading.Condition(self._lock).notify()  # only the lock's holder may
        except RuntimeError:
            return False
        return True

    def maintain(self) -> None:
        """Give way to a neighbour, retry a disk, free old buffers. Call it often."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            device = self._device
            device.collect_garbage()
            # What a running task holds would be taken for a shortage.
            if device.ledger.device_bytes and not device.order.schedule.running():
                device.enforce()
            self._host.buffers.expire(_KEEP_BUFFERS)
            self._host.trim()
        finally:
            self._lock.release()

    def resume(
        self, limit: Limit | None, *, immutable: bool, pinned_limit: int
    ) -> None:
        """Take charge of the device values in ``host``: at first, or after `retire`.

        Parameters
        ----------
        limit
            How much may stay on the device. With None there is no device tier.
        immutable
            Keep the host copy of an unspilled value, so that its next spill is free.
        pinned_limit
            The most host memory to pin, in bytes.
        """
        with self._lock:
            self._is_retiring = False
            self._host.buffers.pinned_limit = pinned_limit
            self._device.immutable = immutable
            if limit is not None:
                self._device.take_over(list(self._keys), limit)

    def retire(self) -> None:
        """Hand every value to ``host``, and call `on_retired` once it has them all.

        Spilled values may not fit on the device together. They stay here, and return
        one at a time when they are read, until they are deleted.
        """
        with self._lock:
            self._is_retiring = True
            self._device.hand_back()
            self._close_if_empty()

    def _forget(self, key: Key) -> None:
        self._undecoded.discard(key)
        self._device.delete(key)

    def _close_if_empty(self) -> None:
        if not (self._device.entries or self._undecoded):
            self._is_retiring = False
            self._host.close()
            if self.on_retired is not None:
                self.on_retired()
