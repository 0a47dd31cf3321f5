"""Which device allocations the store keeps alive, and where their bytes are.

Memory is freed an allocation at a time, and any number of values may share one. So a
value that is taken apart leaves its *frames*, or buffers, on their allocation. They are
copied only when nothing *holds* the allocation: no intact ("whole") value, and no load
or copy in progress. Frames that overlap go to the host as one *segment*, and come back
as views of one allocation.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from dask.typing import Key

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.copies import CopyError
from dask_gpusetup.spill import fences
from dask_gpusetup.spill.array_interface import Span, has_address, hull
from dask_gpusetup.spill.background import Background
from dask_gpusetup.spill.captures import Graph
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.eviction import EvictionOrder, Schedule
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.spill.statistics import Staying
from dask_gpusetup.spill.stays import Stay


class Account:
    """One GPU's bytes, limit and order of eviction, changed under the store's lock.

    Room is made on each GPU by itself. A value that lies on several is taken apart as
    a whole, but its bytes leave only the GPUs that are short of room.
    """

    def __init__(self, position: int, schedule: Schedule) -> None:
        #: The index of the GPU among the worker's GPUs.
        self.position = position
        self.limit = Limit(None)
        self.order = EvictionOrder(schedule)
        self.nbytes = 0
        #: The size of the allocations that are being copied out.
        self.leaving_bytes = 0
        #: Allocations that only frames keep alive, so that a spill would free them.
        self.loose: OrderedDict[Allocation, None] = OrderedDict()

    @property
    def ordinal(self) -> int:
        return driver.own_ordinal() + self.position

    def is_over_limit(self) -> bool:
        limit = self.limit.nbytes
        return limit is not None and self.nbytes > limit

    def excess(self, size: int) -> int:
        """How far ``size`` more bytes would take the GPU above its limit."""
        limit = self.limit.nbytes
        return 0 if limit is None else max(0, self.nbytes + size - limit)


#: Bytes by GPU. A GPU with none is left out.
Sizes: TypeAlias = dict[Account, int]


def totals(sizes: Iterable[tuple[Account, int]]) -> Sizes:
    found: Sizes = {}
    for account, nbytes in sizes:
        if nbytes:
            found[account] = found.get(account, 0) + nbytes
    return found


def note_arrival(sizes: Sizes) -> None:
    """Tell the limits, once, of a value that is new on the device or about to be."""
    for account, size in sizes.items():
        account.limit.note_arrival(size)


def can_ever_fit(sizes: Sizes) -> bool:
    """Whether ``sizes`` would be within the limits if nothing else were stored."""
    limits = ((account.limit.nbytes, size) for account, size in sizes.items())
    return all(limit is None or size <= limit for limit, size in limits)


class Source(NamedTuple):
    """The bytes of a segment that are to be copied to ``address``."""

    segment: Segment
    start: int
    stop: int
    address: int
    #: The library's object, without which the memory could be freed in mid-copy.
    block: Any


class Allocation:
    """One device allocation, with the values and frames that use it."""

    __slots__ = (
        "account",
        "frames",
        "graphs",
        "holders",
        "is_changed",
        "keys",
        "source",
        "span",
        "used",
        "written",
    )

    def __init__(self, span: Span, account: Account, fence: Fence) -> None:
        self.span = span
        self.account = account
        self.holders = 0
        #: The keys of the whole values that hold it.
        self.keys: dict[Key, None] = {}
        self.frames: dict[Frame, None] = {}
        #: The CUDA graphs captured by tasks that used it, which may keep its address.
        self.graphs: tuple[Graph, ...] = ()
        #: The fences after the last kernel that may write it, and that may use it.
        self.written = self.used = fence
        #: Set while it has been allocated for a segment, and has yet to be filled.
        self.source: Source | None = None
        #: Whether a task may have written to it since its spill began.
        self.is_changed = False

    def is_captured(self) -> bool:
        """Whether a graph may still use its address."""
        self.graphs = tuple(graph for graph in self.graphs if graph.is_alive())
        return bool(self.graphs)


class Segment:
    __slots__ = ("account", "frames", "name")

    def __init__(self, name: Key, account: Account) -> None:
        self.name = name
        #: The GPU that it left, and returns to.
        self.account = account
        #: Where in the segment each frame starts.
        self.frames: dict[Frame, int] = {}

    def missing(self) -> tuple[int, int, list[Frame]]:
        """The range that covers the frames not on the device, and those frames."""
        frames = [frame for frame in self.frames if frame.allocation is None]
        return *hull([(self.frames[f], f.nbytes) for f in frames]), frames


class Frame:
    """Bytes of a spilled value: on the device, in a segment, or both."""

    __slots__ = ("address", "allocation", "device", "nbytes", "owner", "segment")

    def __init__(self, owner: DeviceType, address: int, nbytes: int) -> None:
        self.owner = owner
        self.address = address
        self.nbytes = nbytes
        self.device: Any = None
        self.allocation: Allocation | None = None
        self.segment: Segment | None = None


class Ledger:
    """Bookkeeping, under the store's lock. No method waits."""

    def __init__(self, host: HostTier, background: Background) -> None:
        #: In the order of the worker's GPUs.
        self.accounts: list[Account] = []
        self._host = host
        self._background = background
        self.allocations: dict[Span, Allocation] = {}
        #: The sum over all accounts.
        self.device_bytes = 0
        #: The total size of all the allocations that have been released.
        self.freed_bytes = 0
        #: The allocations that could not spill at the last attempt, with the reason.
        self.staying: dict[Allocation, Stay] = {}

    def account_of(self, kind: DeviceType, value: Any, span: Span) -> Account:
        """Find the GPU of one of a value's allocations. Call this without the lock.

        Memory on a GPU that is not the worker's is counted under the first GPU.
        """
        accounts = self.accounts
        if len(accounts) > 1:
            with suppress(CopyError):
                if 0 <= (ordinal := kind.ordinal(value, span)) < len(accounts):
                    return accounts[ordinal]
        return accounts[0]

    def gpu_of(self, kind: DeviceType, value: Any) -> Account:
        """The GPU that must be current while a value is taken apart or rebuilt."""
        if len(self.accounts) == 1:
            return self.accounts[0]
        largest = max(kind.allocations(value), key=itemgetter(1), default=(0, 0))
        return self.account_of(kind, value, largest)

    def new_bytes(self, spans: dict[Span, Account]) -> Sizes:
        """The sizes of the ``spans`` that are not counted yet. It needs no lock."""
        new = (span for span in spans if span not in self.allocations)
        return totals((spans[span], span[1]) for span in new)

    def add(
        self, span: Span, account: Account, fence: Fence | None = None
    ) -> Allocation:
        """`hold` an allocation. ``account`` and ``fence`` are for one that is new."""
        allocation = self.allocations.get(span)
        if allocation is not None:
            return self.hold(allocation)
        fence = (fence or fences.upcoming()) if has_address(span) else fences.NEEDLESS
        allocation = Allocation(span, account, fence)
        allocation.holders = 1
        self.allocations[span] = allocation
        self.device_bytes += span[1]
        account.nbytes += span[1]
        return allocation

    def hold(self, allocation: Allocation) -> Allocation:
        """Keep an allocation counted, and on the device."""
        if not allocation.holders:
            allocation.account.loose.pop(allocation, None)
        allocation.holders += 1
        return allocation

    def release(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            allocation.holders -= 1
            self._settle(allocation)

    def note_stay(self, allocation: Allocation, stay: Stay | None) -> None:
        if stay is None:
            self.staying.pop(allocation, None)
        else:
            self.staying[allocation] = stay

    def staying_by_reason(self) -> list[Staying]:
        """The bytes that could not spill, by reason. This needs no lock."""
        found: Counter[Stay] = Counter()
        for allocation, stay in self.staying.copy().items():
            found[stay] += allocation.span[1]
        return [Staying(n, why.cause, why.fix) for why, n in found.most_common() if n]

    def expose(self, allocation: Allocation) -> None:
        """Forget the host's copies of an allocation that is about to be written to."""
        allocation.is_changed = True
        for frame in allocation.frames:
            self._leave_segment(frame)

    def filled(self, allocation: Allocation) -> None:
        self._background.discard(allocation.source)
        allocation.source = None

    def attach(self, frame: Frame, device: Any, allocation: Allocation) -> None:
        frame.device = device
        frame.allocation = allocation
        allocation.frames[frame] = None

    def detach(self, frame: Frame) -> None:
        allocation, frame.allocation = frame.allocation, None
        if allocation is not None:
            self._background.discard(frame.device)
            frame.device = None
            del allocation.frames[frame]
            if not allocation.frames:
                self._settle(allocation)

    def drop(self, frame: Frame) -> None:
        self.detach(frame)
        self._leave_segment(frame)

    def _leave_segment(self, frame: Frame) -> None:
        segment, frame.segment = frame.segment, None
        if segment is not None:
            del segment.frames[frame]
            if not segment.frames:
                self._host.release(segment.name)

    def _settle(self, allocation: Allocation) -> None:
        if allocation.holders:
            return
        if allocation.frames:
            allocation.account.loose[allocation] = None
        else:
            allocation.account.loose.pop(allocation, None)
            allocation.account.nbytes -= allocation.span[1]
            del self.allocations[allocation.span]
            self.staying.pop(allocation, None)
            if allocation.source is not None:
                self.filled(allocation)
            self.device_bytes -= allocation.span[1]
            self.freed_bytes += allocation.span[1]


def missing_segments(frames: Iterable[Frame]) -> list[Segment]:
    """The segments that must return for all of ``frames`` to be on the device."""
    return list({f.segment: None for f in frames if f.segment and not f.allocation})


def missing_bytes(frames: Iterable[Frame]) -> Sizes:
    spans = ((s.account, s.missing()) for s in missing_segments(frames))
    return totals((account, stop - start) for account, (start, stop, _) in spans)
