"""Making room on the device."""

from __future__ import annotations

import functools
import gc
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.hardware.cuda.copies import CaptureError, CopyError
from dask_gpusetup.spill import captures, stays
from dask_gpusetup.spill.device_tier import STAYS, DeviceTier
from dask_gpusetup.spill.faults import is_out_of_memory
from dask_gpusetup.spill.ledger import Account, Allocation, Sizes
from dask_gpusetup.spill.moves import Uncopied
from dask_gpusetup.spill.references import memory_is_shared
from dask_gpusetup.spill.stays import Stay
from dask_gpusetup.spill.take_apart import Busy, take_apart

#: How long to wait for `Evictor.turn`, in seconds. Waiting for ever could deadlock: the
#: waiter may hold a library's lock that the thread with the turn needs.
_PATIENCE = 120.0
#: The largest fraction of time to spend in `gc.collect`, looking for dead holders.
_COLLECTING_SHARE = 0.05


class Forecast(Protocol):
    """The memory that coming tasks will need, which may change during an eviction."""

    def needs(self, account: Account) -> int:
        """The bytes that are still to come to a GPU. It is asked before each spill."""

    def after_spill(self) -> None:
        """Called without the lock, whenever there may be more room."""


class _ThreadState(threading.local):
    #: How many nested `Evictor.turn` blocks this thread is in.
    turns = 0
    #: Whether this thread's allocations are to fail rather than spill.
    evicts_nothing = False


class Evictor:
    """Spills values in the thread that calls it, which must not hold the tier's lock.

    Several threads may evict at once. A lock, the `turn`, lets one at a time choose a
    value and take it apart; their copies then run in parallel. The lock is reentrant,
    since an allocation that fails under it calls back here to make room.
    """

    def __init__(self, tier: DeviceTier) -> None:
        self._tier = tier
        self._turn = threading.RLock()
        self.thread = _ThreadState()
        #: By thread id: `Ledger.freed_bytes` at that thread's last `free`. It is not
        #: thread-local, since a C thread gets new thread-local data at each callback.
        self._freed: Counter[int] = Counter()
        self._next_collection = self._next_check = 0.0
        self._failure: str | None = None

    @property
    def failing(self) -> str | None:
        """Why the device stays above its limit, if a fault keeps it there."""
        return self._failure if self._tier.is_over_limit() else None

    @contextmanager
    def turn(self, patience: float = _PATIENCE) -> Iterator[bool]:
        """Hold the lock for splitting values or allocating; yield False on timeout."""
        if not self._turn.acquire(timeout=patience):
            yield False
            return
        self.thread.turns += 1
        try:
            yield True
        finally:
            self.thread.turns -= 1
            self._turn.release()

    @contextmanager
    def evicting_nothing(self) -> Iterator[None]:
        """Within a block, let this thread's allocations fail rather than spill."""
        before, self.thread.evicts_nothing = self.thread.evicts_nothing, True
        try:
            yield
        finally:
            self.thread.evicts_nothing = before

    def reserve(
        self,
        sizes: Sizes,
        evict: bool = True,
        *,
        allocated: bool = False,
        spare: Container[Key] = (),
        forecast: Forecast | None = None,
    ) -> bool:
        """Make room under the limits for ``sizes`` more bytes; say whether they fit.

        Parameters
        ----------
        sizes
            The bytes for each GPU. With none, every GPU is brought within its limit.
        evict
            If False, nothing is spilled, and only the answer is given.
        allocated
            Whether the bytes are allocated already, but not yet in the ledger.
        spare
            Keys that must not leave.
        forecast
            Further bytes, which are needed after the running tasks. The limits are then
            not recomputed, since what those tasks hold would look like a shortage.
        """
        fits = True
        for account in sizes or self._tier.accounts:
            size = sizes.get(account, 0)
            if forecast is None:
                self._update_limit(account, size, allocated)
            excess = functools.partial(_above_limit, account, size, forecast)
            if evict:
                self._evict(account, excess, spare, forecast)
            fits &= not excess()
        return fits

    def _update_limit(self, account: Account, size: int, allocated: bool) -> None:
        try:
            account.limit.update(account.nbytes + (size if allocated else 0), size)
        except Exception as error:  # keep the old limit, and fail no task
            self._tier.faults.report("Free GPU memory cannot be measured", error)

    def free(self, sizes: Sizes) -> bool:
        """Give ``sizes`` back to the allocators, whatever the limits are.

        Return whether an allocation that has failed may now succeed.
        """
        tier, thread = self._tier, threading.get_ident()
        if self.thread.evicts_nothing:
            return False
        tier.background.free_now()  # a deleted value may hold a part of another
        with tier.lock:
            tier.requeue_held()
        for account, nbytes in sizes.items():
            if not account.nbytes:
                tier.search_host()
            target = account.nbytes - max(1, nbytes)
            self._evict(account, functools.partial(_above, account, target))
        # This counts room that another thread made while this one waited, too.
        before, self._freed[thread] = self._freed[thread], tier.ledger.freed_bytes
        tier.background.free_now()
        tier.release_caches()
        return self._freed[thread] != before

    def check_stays(self) -> None:
        """Check, at intervals, whether other code still holds what could not spill."""
        tier, now = self._tier, time.monotonic()
        if not tier.ledger.staying or now < self._next_check:
            return
        # Each check walks a value, so many are checked less often.
        self._next_check = now + max(1, len(tier.ledger.staying) / 100)
        with self.turn(patience=0) as has_turn:
            if not has_turn:
                return
            with tier.lock:
                tier.requeue_held()
                held = [a for a, stay in tier.ledger.staying.items() if stay.may_end]
                keys = {key for allocation in held for key in allocation.keys}
                for allocation in held:
                    if not (allocation.holders or _why_it_stays(allocation)):
                        tier.ledger.note_stay(allocation, None)
            for key in keys:  # nothing is copied before its room is needed
                self._take_apart(key)

    def _evict(
        self,
        account: Account,
        wanted: Callable[[], int],
        spare: Container[Key] = (),
        forecast: Forecast | None = None,
    ) -> None:
        """Spill from a GPU until no more bytes are ``wanted``, or no more can go."""
        tier = self._tier

        def excess() -> int:
            return min(wanted(), account.nbytes)

        with tier.lock:
            if excess() <= 0:
                return
        postponed: list[Key] = []
        with ExitStack() as stack:
            stack.callback(self._put_back, account, postponed)
            with suppress(CopyError):  # each step then reports it
                stack.enter_context(copies.worker_context)  # once for all steps
            while (
                self._step(account, excess, spare, postponed) or self._collect_garbage()
            ):
                if forecast is not None:
                    forecast.after_spill()
                with tier.lock:
                    if excess() <= 0:
                        break
        tier.background.empty_trash()
        tier.host.trim()

    def _collect_garbage(self) -> bool:
        """Collect garbage if a value was newly found held: a dead cycle may hold it."""
        tier, start = self._tier, time.monotonic()
        if not tier.has_new_stay or start < self._next_collection:
            return False
        tier.has_new_stay = False
        tier.background.empty_all_trash()
        gc.collect()
        self._next_collection = start + (time.monotonic() - start) / _COLLECTING_SHARE
        with tier.lock:
            tier.requeue_held()
        return True

    def _step(
        self,
        account: Account,
        excess: Callable[[], int],
        spare: Container[Key],
        postponed: list[Key],
    ) -> bool:
        """Make one move, or wait for one. Return False if there is no more to do."""
        tier, moves = self._tier, self._tier.moves
        spill, spared, has_emptied = None, [], False
        with self.turn() as has_turn:
            while has_turn:
                with tier.lock:
                    if excess() <= account.leaving_bytes:
                        break
                    allocation = next(iter(account.loose), None)
                    if allocation is None:
                        key = account.order.pop()
                    elif not (stay := _why_it_stays(allocation)):
                        tier.ledger.note_stay(allocation, None)
                        spill = allocation, moves.reserve_spill(allocation)
                        break
                    elif has_emptied:
                        del account.loose[allocation]
                        tier.note_stay(allocation, stay)
                if allocation is not None:
                    # What holds it may only be waiting to be freed by the store.
                    has_emptied = not has_emptied
                    if has_emptied and not captures.is_open():
                        tier.background.free_now()
                elif key is None:
                    if not tier.search_host():
                        break
                elif key in spare:
                    spared.append(key)
                elif not self._take_apart(key):
                    postponed.append(key)
            # Requeue spared keys at once, since another thread may need their room.
            self._put_back(account, spared)
        if spill:
            return self._spill(*spill)
        with tier.lock:
            if excess() <= 0 or not has_turn:
                return False
            # A value that was being prefetched can leave once its copy has ended.
            if account.leaving_bytes or (moves.filling and not spare):
                return moves.ended.wait(_PATIENCE)
            return bool(account.loose)

    def _put_back(self, account: Account, keys: list[Key]) -> None:
        if not keys:
            return
        with self._tier.lock:
            for key in filter(self._tier.entries.__contains__, keys):
                account.order.touch(key)

    def _take_apart(self, key: Key) -> bool:
        """Split a value into buffers to spill. Return False to try it again later."""
        tier = self._tier
        try:
            # A serializer that allocates would otherwise come back here, for each key.
            with self.evicting_nothing():
                take_apart(tier, key)
        except Busy:
            return False
        except Exception as error:  # a serializer may raise anything; the value stays
            self._failure = tier.faults.report_spill(STAYS, error, key)
            if isinstance(error, OSError | CaptureError) or is_out_of_memory(error):
                return False
            with tier.lock:
                entry = tier.entries.get(key)
                for allocation in entry.held if entry else ():
                    tier.ledger.note_stay(allocation, stays.refused(error))
        return True

    def _spill(self, allocation: Allocation, uncopied: Uncopied) -> bool:
        """Copy an allocation out. Return False if that cannot work for now."""
        tier = self._tier
        try:
            tier.moves.spill(allocation, uncopied)
        except Exception as error:  # the bytes are still on the device
            self._failure = tier.faults.report_spill(STAYS, error)
            if type(error) is not CopyError:
                return False
            with tier.lock:
                allocation.account.loose.pop(allocation, None)
        tier.background.empty_trash()
        tier.host.trim()
        return True


def _above_limit(account: Account, size: int, forecast: Forecast | None) -> int:
    return account.excess(size + (0 if forecast is None else forecast.needs(account)))


def _above(account: Account, target: int) -> int:
    return account.nbytes - target


def _why_it_stays(allocation: Allocation) -> Stay | None:
    """Why memory that no whole value needs cannot leave. Call this under the lock."""
    if allocation.source is not None:  # no task has had it yet
        return None
    if allocation.is_captured():
        return stays.CAPTURED
    if len({frame.owner.module for frame in allocation.frames} - {None}) > 1:
        return stays.TWO_LIBRARIES
    arrays = (f.device for f in allocation.frames if not f.owner.copies_on_write)
    return stays.VIEWED if memory_is_shared(arrays, or_arrays=True) else None
