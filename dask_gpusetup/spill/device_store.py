"""The mapping that a worker uses in place of its own store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from dask.typing import Key
from distributed.collections import LRU
from distributed.spill import SpillBuffer

from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.disk_tier import DiskBackedTier
from dask_gpusetup.spill.eviction import Schedule, UnknownSchedule
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.host_buffers import HostBuffers
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.loader import Loader
from dask_gpusetup.spill.statistics import OnDevice, SpillStatistics, Staying
from dask_gpusetup.spill.tasks import Tasks

T = TypeVar("T")
#: How long an unused host buffer is kept, in seconds.
_KEEP_BUFFERS = 120.0

#: Overrides Dask's next read of each key on the event loop: `DeviceStore.__getitem__`
#: pops the key's function from here, and returns that function's result.
intercepted: ContextVar[dict[Key, Callable[[], Any]] | None]
intercepted = ContextVar("intercepted", default=None)


class DeviceStore(MutableMapping[Key, Any]):
    """A device tier over ``host``, which may already hold values.

    Values with GPU memory stay on the GPU up to a limit, then spill into ``host``
    unless other code holds them. Other values go straight there. Only a read unspills.
    A failed spill is logged, not raised, and loses nothing. All methods are
    thread-safe.

    After `serve`, the event loop leaves all copying to other threads, unless it reads a
    spilled value by key. A worker's tasks and peers never make it do that.

    Parameters
    ----------
    host
        The worker's own store. It must not be used directly until `retire` is done.
    limit, immutable, pinned_limit
        As for `resume`.
    schedule
        Says which values are in use, and when the others are needed.
    has_gpu
        If False, device values from peers are kept serialized, and each read
        gives the host equivalent, such as a NumPy array for a CuPy array.
    """

    def __init__(
        self,
        host: MutableMapping[Key, Any],
        limit: Limit | Sequence[Limit] | None,
        *,
        immutable: bool = False,
        pinned_limit: int = 2**30,
        schedule: Schedule | None = None,
        has_gpu: bool = True,
    ) -> None:
        self.host = host
        self.faults = faults = FaultLog()
        #: Called once `retire` has handed every value to ``host``.
        self.on_retired: Callable[[], None] | None = None
        #: One object for each reply to a peer that may hold device memory.
        self.sends: set[object] = set()
        #: For each recent peer, the bytes of device data sent to it through the host.
        self.sent_through_host: LRU[str, int] = LRU(maxsize=1024)
        self._lock = lock = threading.RLock()
        self._background = background = Background()
        self.buffers = buffers = HostBuffers(faults, background)
        self._host = (
            DiskBackedTier(host, buffers, lock, background, faults)
            if type(host) is SpillBuffer
            else HostTier(host, buffers, lock)
        )
        schedule = schedule or UnknownSchedule()
        self.tier = tier = DeviceTier(self._host, faults, schedule, lock, background)
        self._evictor = Evictor(tier)
        self.loader = Loader(tier, self._evictor, has_gpu)
        self.tasks = Tasks(tier, self._evictor, self.loader)
        self._keys: dict[Key, None] = dict.fromkeys(host)
        self._is_retiring = False
        self.resume(limit, immutable=immutable, pinned_limit=pinned_limit)

    @property
    def has_gpu(self) -> bool:
        return self.loader.has_gpu

    def __setitem__(self, key: Key, value: Any) -> None:
        tier = self.tier
        result = self.tasks.results.pop(key, None)
        if result and result.identity == id(value):
            _, contents, fence = result
        else:
            contents, fence = tier.examine(key, value), None
        with self._lock:
            if is_replaced := key in self._keys:
                self.tier.delete(key)
            try:
                sizes = tier.put(key, value, contents, fence)
            except BaseException:  # ``host`` may be the user's own mapping
                self._keys.pop(key, None)
                raise
            self._keys[key] = None
            if result:
                self.tasks.lookahead.expect(key, {})
        if is_replaced:
            self._background.empty_trash()
        if sizes:
            self.tasks.note_stored(key, sizes, has_room=fence is not None)
        else:
            self._host.trim()

    def __getitem__(self, key: Key) -> Any:
        if (reads := intercepted.get()) and key in reads:
            return reads.pop(key)()
        tier = self.tier
        while key in self._keys:
            with self._lock:
                entry = tier.entries.get(key)
                if entry is not None and entry.is_whole:
                    entry.is_unfenced = True
                    return tier.hand_out(key, entry)
                if entry is None and self._is_plain(key) and self._host.in_memory(key):
                    return self._host.get(key)
                is_undecoded = key in tier.undecoded
            if is_undecoded:
                return self.loader.read_undecoded(key)
            if entry is None:
                return self._read_from_host(key)
            if values := self.loader.read([key], to_change=True):
                entry.is_unfenced = True
                return values[key]
        raise KeyError(key)

    def __delitem__(self, key: Key) -> None:
        with self._lock:
            del self._keys[key]
            self.tier.delete(key)
        self._background.empty_trash()
        if self._is_retiring:
            self._close_if_empty()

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
        return memory or self.buffers.idle_bytes > 0 or memory

    def evict(self) -> int:
        """Free some host memory and return how much, or -1: Dask's manual eviction."""
        return self.buffers.shrink(1) or self._host.evict()

    def statistics(self) -> SpillStatistics:
        """A snapshot, in constant time and without waiting for a spill."""
        tier, host = self.tier, self._host
        spills, unspills = tier.moves.spills, tier.moves.unspills
        each = tuple(OnDevice(a.nbytes, a.limit.nbytes) for a in tier.accounts)
        limits = [gpu.limit for gpu in each if gpu.limit is not None]
        return SpillStatistics(
            sum(limits) if limits else None,
            tier.ledger.device_bytes,
            max(0, host.part_bytes + host.arrived_bytes - host.disk_bytes),
            host.disk_bytes,
            host.buffers.pinned_bytes,
            *(spills.count, spills.nbytes, spills.seconds),
            *(unspills.count, unspills.nbytes, unspills.seconds),
            self.tasks.waits.seconds,
            self.faults.failed_spills,
            self._evictor.failing or host.failing,
            each,
        )

    def staying(self) -> list[Staying]:
        """The bytes that could not be spilled, grouped by reason, the largest first."""
        return self.tier.ledger.staying_by_reason()

    def is_device_value(self, key: Key) -> bool:
        """Whether device data has been found in the value of ``key``."""
        return key in self.tier.entries

    def is_spilled(self, key: Key) -> bool:
        """Whether reading ``key`` would take device memory."""
        if (entry := self.tier.entries.get(key)) is None:
            return key in self.tier.undecoded
        return not (entry.is_whole or entry.held)

    def needs_context(self, key: Key) -> bool:
        """Whether the value of ``key`` would be lost with the CUDA context."""
        with self._lock:
            return any(
                entry.is_whole or not (entry.spilled and entry.spilled.is_all_on_host)
                for entry in self.tier.with_links([key])
            )

    @property
    def has_spilled(self) -> bool:
        return self._host.part_bytes > 0

    def device_keys(self, keys: Iterable[Key]) -> list[Key]:
        """Those of ``keys`` whose values need the GPU when a task reads them."""
        entries, undecoded = self.tier.entries, self.tier.undecoded
        return [key for key in keys if key in entries or key in undecoded]

    def serve(self, schedule: Schedule) -> None:
        """Record this thread as the worker's event loop, and follow ``schedule``."""
        self.tier.follow(schedule)
        self._background.serve()

    def stop_serving(self) -> None:
        self.buffers.stop_pinning()
        self._background.empty_all_trash()
        self._background.close()

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that may wait for the GPU, the disk or a move."""
        return await self._background.in_thread(function, *args)

    def spill_on_demand(self, nbytes: int, position: int = 0) -> bool:
        """Make room on a GPU after an allocation failed; say whether to try again."""
        sizes = {self.tier.accounts[position]: nbytes}
        if self.is_entered():
            return self._evictor.free(sizes)
        with self.tasks.waits.record(0):
            return self._evictor.free(sizes)

    def is_entered(self) -> bool:
        """Whether this thread holds the evictor's lock, which others may wait for."""
        return self._evictor.thread.turns > 0

    def evicts_nothing(self) -> bool:
        """Whether the calling thread's allocations are to fail rather than spill."""
        return self._evictor.thread.evicts_nothing

    def maintain(self) -> None:
        """Call this often: spill if memory is short, retry the disk, free buffers."""
        self.tasks.forget_unclaimed()
        if self.tier.ledger.device_bytes:
            self._background.off_loop("spill", self._give_way)
        self.buffers.expire(_KEEP_BUFFERS)
        self._host.trim()
        self._background.empty_all_trash()
        if self._is_retiring:
            self._close_if_empty()

    def resume(
        self,
        limit: Limit | Sequence[Limit] | None,
        *,
        immutable: bool,
        pinned_limit: int,
    ) -> None:
        """Take charge of the device values in ``host``: at first, or after `retire`.

        Parameters
        ----------
        limit
            How much may stay on the GPU, or on each of several. With None there is
            no device tier.
        immutable
            Keep the host copy of an unspilled value, so that its next spill is free.
        pinned_limit
            The most host memory to pin, in bytes.
        """
        with self._lock:
            self._is_retiring = False
            self.buffers.pinned_limit = pinned_limit
            self.tier.immutable = immutable
            if limit is not None:
                limits = [limit] if isinstance(limit, Limit) else limit
                self.tier.take_over(list(self._keys), limits)
        if self.tier.ledger.device_bytes:
            self._background.off_loop("spill", self._evictor.reserve, {})

    def retire(self) -> None:
        """Hand every value to ``host``, and call `on_retired` once it has them all.

        Spilled values may not fit on the device together. They stay here, and return
        one at a time when they are read, until they are deleted.
        """
        with self._lock:
            self._is_retiring = True
            self.tier.hand_back()
        self._close_if_empty()

    def _is_plain(self, key: Key) -> bool:
        return key not in self.tier.undecoded and key not in self.tier.unseen

    def _read_from_host(self, key: Key) -> Any:
        value = self._host.get(key)
        with self._lock:
            sizes = self.tier.adopt(key, value) if key in self.tier.unseen else {}
        if sizes:
            self.tasks.note_stored(key, sizes, has_room=False)
        return value

    def _give_way(self) -> None:
        self._evictor.check_stays()
        # A running task's temporary memory would look like a shortage.
        if self.tier.ledger.device_bytes and not self.tier.schedule.running():
            self._evictor.reserve({})

    def _close_if_empty(self) -> None:
        with self._lock:
            is_moving = self.tier.ledger.allocations or self._host.is_busy
            if self.tier.entries or self.tier.undecoded or is_moving:
                return
            self._is_retiring = False
        self._host.close()
        if self.on_retired is not None:
            self.on_retired()
