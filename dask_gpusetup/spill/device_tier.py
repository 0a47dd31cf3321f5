"""A store's table of the values that hold device memory."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, cast

from dask.typing import Key

from dask_gpusetup.spill import fences
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.captures import Graph
from dask_gpusetup.spill.eviction import Schedule
from dask_gpusetup.spill.faults import FaultLog
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.ledger import Account, Allocation, Ledger, Sizes
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.moves import Moves
from dask_gpusetup.spill.search import Leaves, find, sample_for_device_values
from dask_gpusetup.spill.stays import Stay
from dask_gpusetup.spill.stored_value import Contents, Link, StoredValue
from dask_gpusetup.spill.undecoded import DeviceFrame, UndecodedValue

STAYS = "A value cannot be spilled, so it stays on the GPU"
_ON_HOST, _SAMPLED = Contents(None), Contents(None, True)


class DeviceTier:
    """Keeps the values that hold device memory, and passes the others to ``host``.

    A value is *whole* while it exists as the object that a task gets, and *spilled*
    once it is taken apart into buffers. A `Fence` marks the end of queued GPU work.

    This is bookkeeping, done under `lock` unless a method says otherwise. Nothing that
    holds the lock waits for the GPU or the disk. `Evictor` and `Loader` move the data.
    """

    def __init__(
        self,
        host: HostTier,
        faults: FaultLog,
        schedule: Schedule,
        lock: threading.RLock,
        background: Background,
    ) -> None:
        self.host = host
        self.faults = faults
        self.lock = lock
        self.background = background
        self.schedule = schedule
        self.immutable = False
        self.entries: dict[Key, StoredValue] = {}
        self.ledger = Ledger(host, background)
        self.moves = Moves(self.ledger, host, lock, background)
        self.accounts = self.ledger.accounts
        self.accounts.append(Account(0, schedule))
        self.is_in_charge = False
        #: Host values that were searched for device data in part, and not at all.
        self._sampled: set[Key] = set()
        self.unseen: set[Key] = set()
        #: The device memory in use outside the store, after the last sampled result.
        self.unexplained_bytes = 0
        #: Device values that are still serialized, as they arrived, in the host tier.
        self.undecoded: dict[Key, list[DeviceFrame]] = {}
        #: Values that other code holds, and that are not evicted until `requeue_held`.
        self.set_aside: dict[Key, StoredValue] = {}
        #: Whether other code was found to hold more memory since the last `gc.collect`.
        self.has_new_stay = False

    def is_over_limit(self) -> bool:
        return any(map(Account.is_over_limit, self.accounts))

    def release_caches(self) -> None:
        """Empty the allocators' caches on all GPUs. Call this without the lock."""
        self.accounts[0].limit.memory.release_caches()

    def follow(self, schedule: Schedule) -> None:
        self.schedule = schedule
        for account in self.accounts:
            account.order.schedule = schedule

    def touch(self, key: Key, entry: StoredValue) -> None:
        """Note a use of a value, on each GPU that it takes memory of."""
        for allocation in entry.held:
            allocation.account.order.touch(key)

    def examine(self, key: Key, value: object, *, whole: bool = False) -> Contents:
        """Look for device data in a value, or in a sample. This needs no lock."""
        if not self.is_in_charge:
            return _ON_HOST
        try:
            leaves = find(value) if whole else sample_for_device_values(value)
        except Exception as error:  # a class that cannot be hashed, say
            self.faults.report("A value cannot be searched for arrays", error, key)
            return _ON_HOST
        if not leaves:
            return _SAMPLED if leaves is None else _ON_HOST
        return Contents(self.spans_of(leaves))

    def spans_of(self, leaves: Leaves) -> dict[Span, Account]:
        """The allocations of device values. This needs no lock."""
        spans = {}
        for kind, item in leaves:
            try:
                for span in kind.allocations(item):
                    spans[span] = self.ledger.account_of(kind, item, span)
            except Exception as error:  # a serializer failed; this goes uncounted
                self.faults.report(STAYS, error)
        return spans

    def put(
        self, key: Key, value: object, contents: Contents, fence: Fence | None = None
    ) -> Sizes:
        """Keep a value that is ready at ``fence``; return its size on the device."""
        if contents.spans is None or not self.is_in_charge:
            self.host.put(key, value)
            if contents.is_sampled:
                self._sampled.add(key)
            elif type(value) is UndecodedValue:
                self.undecoded[key] = value.device_frames()
                self.host.add_arrived(key, value.__sizeof__())
            return {}
        if fence is None:
            fence = fences.upcoming() if contents.needs_fence() else fences.NEEDLESS
        entry = self.entries[key] = StoredValue(key, fence)
        self.make_whole(entry, value, contents.spans, fence)
        sizes: Sizes = {}
        for allocation in entry.held:
            allocation.graphs += contents.graphs
            if nbytes := allocation.span[1]:
                sizes[allocation.account] = sizes.get(allocation.account, 0) + nbytes
            if allocation.holders > 1 or allocation.frames:
                self._write(allocation, fence)
        return sizes

    def make_whole(
        self,
        entry: StoredValue,
        value: object,
        spans: dict[Span, Account],
        fence: Fence | None = None,
    ) -> None:
        """Put ``value`` in its entry, and count its allocations in the ledger."""
        prefetched, entry.held = entry.held, []
        entry.value, entry.is_whole = value, True
        for span, account in spans.items():
            entry.held.append(allocation := self.ledger.add(span, account, fence))
            allocation.keys[entry.key] = None
            allocation.account.order.touch(entry.key)
        if prefetched:
            self.ledger.release(prefetched)

    def delete(self, key: Key) -> None:
        entry = self.entries.pop(key, None)
        if entry is None:
            self._sampled.discard(key)
            self.unseen.discard(key)
            if self.undecoded.pop(key, None) is not None:
                self.host.forget_arrived(key)
            self.host.delete(key)
            return
        for account in self.accounts:
            account.order.discard(key)
        self.drop_spilled(entry)
        self.let_go(entry)

    def hand_out(self, key: Key, entry: StoredValue) -> Any:
        """Return a whole value to code that may change it. `note_use` must follow."""
        entry.reads += 1
        if not self.immutable:
            self.drop_spilled(entry)
            for allocation in entry.held:
                self.ledger.expose(allocation)
        self.touch(key, entry)
        return entry.value

    def note_use(self, entry: StoredValue) -> None:
        """Have later moves of a value wait for the work that is queued now."""
        for allocation in entry.held:
            if allocation.used is not fences.NEEDLESS:
                allocation.used = fences.upcoming()
                if not self.immutable:
                    allocation.written = allocation.used

    def note_task(self, keys: Iterable[Key], graphs: tuple[Graph, ...]) -> None:
        """`note_use` of a task's inputs, and note its CUDA graphs. Takes the lock."""
        with self.lock:
            for entry in filter(None, map(self.entries.get, keys)):
                self.note_use(entry)
                for allocation in entry.held if graphs else ():
                    allocation.graphs += graphs

    def let_go(self, entry: StoredValue) -> None:
        """Drop the whole value, and the holds on its allocations."""
        held, entry.held, entry.is_whole = entry.held, [], False
        self.set_aside.pop(entry.key, None)
        nbytes = 0
        for allocation in held:
            allocation.keys.pop(entry.key, None)
            nbytes += allocation.span[1]
        if entry.value is not None:
            self.background.discard(entry.value, nbytes)
            entry.value = None
        self.ledger.release(held)

    def drop_spilled(self, entry: StoredValue) -> None:
        spilled, entry.spilled = entry.spilled, None
        if spilled is not None:
            del spilled.positions[entry.key]
            if not spilled.positions:
                spilled.discard()
                for link in cast(list[Link], spilled.links):
                    link.users -= 1
                    if not link.users:
                        self.delete(cast(Key, link))

    def link(self, item: object, spans: dict[Span, Account], ready: Fence) -> Key:
        """Store an object that spilled values share under a `Link` key; add a user."""
        known = filter(None, map(self.ledger.allocations.get, islice(spans, 1)))
        links = (
            k for allocation in known for k in allocation.keys if isinstance(k, Link)
        )
        key: Any = next((k for k in links if self.entries[k].value is item), None)
        if key is None:
            key = Link()
            entry = self.entries[key] = StoredValue(key, ready)
            self.make_whole(entry, item, spans)
        key.users += 1
        return cast(Key, key)

    def with_links(self, keys: Iterable[Key]) -> list[StoredValue]:
        """The entries of ``keys``, and of the shared objects that they link to."""
        found, pending = {}, list(keys)
        for key in pending:
            if key not in found and (entry := self.entries.get(key)):
                found[key] = entry
                pending += entry.spilled.links if entry.spilled else ()
        return list(found.values())

    def kept_bytes(self, keys: Iterable[Key]) -> int:
        """The bytes that cannot leave while a task has ``keys``. It takes the lock."""
        with self.lock:
            held = {
                a for e in filter(None, map(self.entries.get, keys)) for a in e.held
            }
            return sum(a.span[1] for a in held.union(self.ledger.staying))

    def note_stay(self, allocation: Allocation, stay: Stay) -> None:
        self.has_new_stay |= stay.may_end and allocation not in self.ledger.staying
        self.ledger.note_stay(allocation, stay)
        if not stay.may_end:  # other reasons often pass within a moment
            self.faults.report_stay(stay)

    def requeue_held(self) -> None:
        """Make the values that other code was holding candidates for eviction again."""
        set_aside, self.set_aside = self.set_aside, {}
        for key, entry in set_aside.items():
            entry.is_unfenced = True  # that code may have queued kernels
            self.touch(key, entry)
        for allocation, stay in self.ledger.staying.items():
            if stay.may_end and not allocation.holders:
                allocation.used = allocation.written = fences.upcoming()
                allocation.account.loose[allocation] = None

    def take_over(self, keys: Iterable[Key], limits: Sequence[Limit]) -> None:
        """Adopt the host's device values: those in memory now, the rest when read."""
        self.is_in_charge, known = True, len(self.accounts)
        # A worker's GPUs change only before CUDA starts, when there are no values.
        self.accounts += [Account(n, self.schedule) for n in range(known, len(limits))]
        del self.accounts[len(limits) :]
        for account, limit in zip(self.accounts, limits, strict=True):
            account.limit = limit
        for key in keys:
            if key not in self.entries:
                self.unseen.add(key)
                if self.host.in_memory(key):
                    self.adopt(key, self.host.peek(key))

    def hand_back(self) -> None:
        """Move whole values to the host tier. Spilled ones return one at a time."""
        self.is_in_charge = False
        for account in self.accounts:
            account.limit = Limit(0, account.limit.memory)
        self._sampled.clear()
        self.unseen.clear()
        for key, entry in list(self.entries.items()):
            if entry.is_whole and not isinstance(key, Link):
                try:
                    self.host.put(key, entry.value)
                except Exception as error:  # the worker's store may be the user's own
                    self.faults.report("A value cannot be handed back", error, key)
                else:
                    self.delete(key)

    def adopt(self, key: Key, value: object, contents: Contents | None = None) -> Sizes:
        """Move a value from the host tier to this one, if it belongs here."""
        self.unseen.discard(key)
        contents = contents or self.examine(key, value)
        if contents.spans is None:
            if contents.is_sampled:
                self._sampled.add(key)
            return {}
        self.host.delete(key)
        sizes = self.put(key, value, contents)
        if entry := self.entries.get(key):
            entry.is_unfenced = self.schedule.in_use(key)
        return sizes

    def written(self, key: Key, entry: StoredValue) -> dict[Span, Fence]:
        """For each allocation of a whole value, the fence after its last write."""
        if entry.is_unfenced:
            entry.is_unfenced = self.schedule.in_use(key)
            self.note_use(entry)
        return {allocation.span: allocation.written for allocation in entry.held}

    def search_host(self) -> bool:
        """The last resort: search in full the host values that were only sampled.

        Return True if device memory was found. Call this without the lock.
        """
        found = False
        while True:
            with self.lock:
                if not self._sampled:
                    return found
                key = self._sampled.pop()
                if not self.host.in_memory(key):
                    continue
                value = self.host.peek(key)
            contents = self.examine(key, value, whole=True)
            with self.lock:
                is_there = key not in self.entries and self.host.has(key, value)
                if contents.spans and is_there and self.is_in_charge:
                    found |= bool(self.adopt(key, value, contents))

    def _write(self, allocation: Allocation, fence: Fence) -> None:
        if allocation.used.number < fence.number:
            allocation.used = allocation.written = fence
        if not self.immutable:
            self.ledger.expose(allocation)
