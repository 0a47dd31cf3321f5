"""A value taken apart into *frames* (its buffers) and an outline of its containers."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import captures
from dask_gpusetup.spill.array_interface import Span, is_device_frame, overlapping
from dask_gpusetup.spill.device_type import DeviceType, HostCopy, HostFrame
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.host_buffers import HostBytes
from dask_gpusetup.spill.host_tier import HostTier
from dask_gpusetup.spill.ledger import Account, Allocation, Frame, Ledger, Sizes, totals
from dask_gpusetup.spill.libraries.rmm import RMMBuffer
from dask_gpusetup.spill.libraries.torch import TorchTensor
from dask_gpusetup.spill.outline import BARE, Outline
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.spill.search import Leaves, find
from dask_gpusetup.spill.serialized_types import HostSerialized
from dask_gpusetup.spill.strided_array import StridedArray
from dask_gpusetup.spill.survey import Survey


def may_use_gpu(leaves: Leaves) -> bool:
    """Whether taking these values apart may make their library use the GPU."""
    plain = StridedArray, RMMBuffer
    return not all(isinstance(k, plain) or type(k) is TorchTensor for k, _ in leaves)


class _Leaf(NamedTuple):
    type: DeviceType
    description: Any
    #: A number is an index into the frames of the `_HostPart`.
    frames: list[Frame | int]
    account: Account


class _HostPart:
    """The containers and host buffers of a spilled value. They may go to disk."""

    def __init__(self, outline: Outline, frames: list[HostBytes]) -> None:
        self.outline = outline
        self.frames = frames

    def __sizeof__(self) -> int:
        return self.outline.__sizeof__() + sum(f.capacity for f in self.frames)


_BARE = _HostPart(BARE, [])


class SpilledValue:
    """The frames of a value, and what it takes to put the value together again.

    It may stand for several values that share objects, each under its own key.
    Objects in it that cannot be taken apart are kept as they are, and their device
    memory stays counted. Objects that something else holds too become stored values of
    their own, its `links`, so that they can leave and return without it.
    """

    __slots__ = (
        "_held",
        "_host",
        "_kept",
        "_leaves",
        "_ledger",
        "_lock",
        "_part",
        "has_pickling_hooks",
        "links",
        "positions",
        "unframed_bytes",
    )

    def __init__(
        self,
        survey: Survey,
        written: Iterable[Fence],
        ledger: Ledger,
        host: HostTier,
        lock: threading.RLock,
    ) -> None:
        """Take values apart, without ``lock``. If that fails, nothing has changed.

        The other methods are called under the lock.
        """
        #: For each key that is still stored, the index of its value in `Snapshot.join`.
        self.positions: dict[Key, int] = {}
        #: The keys of the objects that were split off, as something else holds them.
        self.links: list[Key] = []
        #: The device data that the value's own serializers copied to the host.
        self.unframed_bytes: Sizes = {}
        self._ledger = ledger
        self._host = host
        self._lock = lock
        self._leaves: list[_Leaf] = []
        self._held: list[Allocation] = []
        self._part: Key | None = None
        try:
            self._split(survey, written)
        except BaseException:
            with lock:
                self.discard()
            raise

    def needs_only(self, allocations: list[Allocation]) -> bool:
        """Whether it can be joined from these alone, with no work for the GPU."""
        is_plain = not may_use_gpu([(leaf.type, None) for leaf in self._leaves])
        if not is_plain or self.links or len(self.positions) > 1:
            return False
        held = set(allocations)
        return all(frame.allocation in held for frame in self.frames())

    def _split(self, survey: Survey, written: Iterable[Fence]) -> None:
        found, containers = survey.leaves(), survey.containers()
        apart = survey.kept(apart=True)
        holes = [item for _, item in found] + apart + survey.kept(apart=False)
        is_bare = len(survey.values) == 1 and not containers
        outline = BARE if is_bare else Outline(survey.values, holes, containers)
        self._kept = holes[len(found) + len(apart) :]
        self.has_pickling_hooks = outline.has_pickling_hooks
        staying = find(self._kept) if self._kept else ()
        ledger = self._ledger
        kept = {
            span: ledger.account_of(kind, item, span)
            for kind, item in staying
            for span in kind.allocations(item)
        }
        copied = [k.allocation(i) for k, i in found if isinstance(k, HostSerialized)]
        if may_use_gpu(found):
            for fence in written:
                fence.wait()
            captures.wait()
        # Serializers may allocate, and so cause a spill: add no frame before they end.
        pieces = []
        unframed: list[tuple[Account, int]] = []
        for kind, item in found:
            account = ledger.gpu_of(kind, item)
            with copies.on_gpu(account.ordinal):
                pieces.append((kind, account, *kind.split(item)))
            for span in kind.allocations(item) if kind.returns_as_allocated else ():
                unframed.append((ledger.account_of(kind, item, span), span[1]))
        host_frames: list[HostBytes] = []
        on_device: list[tuple[Frame, Any, Span, Account]] = []
        for kind, account, description, frames in pieces:
            leaf = _Leaf(kind, description, [], account)
            self._leaves.append(leaf)
            for data in frames:
                if not is_device_frame(data):
                    leaf.frames.append(len(host_frames))
                    host_frames.append(HostBytes(data))
                    if not kind.returns_as_allocated:
                        unframed.append((account, host_frames[-1].capacity))
                    continue
                owner = frame_type(data)
                leaf.frames.append(frame := Frame(owner, *owner.locate(data)))
                if frame.nbytes:
                    span = owner.allocation(data)
                    home = ledger.account_of(owner, data, span)
                    on_device.append((frame, data, span, home))
        with self._lock:
            self._held = [ledger.add(*each) for each in kept.items()]
            for frame, data, span, home in on_device:
                allocation = ledger.add(span, home)
                ledger.attach(frame, data, allocation)
                ledger.release([allocation])
        if kept or len(found) > 1:
            self._refuse_foreign_views(set(kept), copied)
        if host_frames or outline is not BARE:
            self.unframed_bytes = totals(unframed)
            nbytes = sum(frame.capacity for frame in host_frames)
            self._part = self._host.add_part(_HostPart(outline, host_frames), nbytes)

    def _refuse_foreign_views(self, kept: set[Span], copied: list[Span]) -> None:
        """Raise if bytes are shared in a way that would not come back from the host.

        Only frames of one library, on one allocation, return as views of each other.
        """
        frames = [(f, f.allocation.span) for f in self.frames() if f.allocation]
        users: list[tuple[Span, object]] = [
            ((f.address, f.nbytes), on if on in kept else (f.owner, on))
            for f, on in frames
        ]
        users += [(span, None) for span in kept.difference(on for _, on in frames)]
        users += [(span, number) for number, span in enumerate(copied)]
        for group in overlapping(users, lambda user: user[0]):
            if len({how for _, how in group}) > 1:
                raise TypeError(
                    "it has arrays of different kinds over the same memory, which "
                    "would come back as separate copies; return one of the views"
                )

    def frames(self) -> Iterator[Frame]:
        for leaf in self._leaves:
            yield from (frame for frame in leaf.frames if isinstance(frame, Frame))

    @property
    def is_all_on_host(self) -> bool:
        """False while a view, or a part that stays, keeps some of it on the device."""
        return not self._held and all(f.segment or not f.nbytes for f in self.frames())

    @property
    def has_host_form(self) -> bool:
        return any(leaf.type.has_host_form for leaf in self._leaves)

    def snapshot(self, *, prefer_host: bool) -> Snapshot:
        """Say where the bytes are now, so that they can be read without the lock."""
        places: dict[Frame, Any] = {}
        allocations = set(self._held)
        for frame in self.frames():
            if frame.segment and (prefer_host or not frame.allocation):
                places[frame] = _InPart(frame.segment.name, frame.segment.frames[frame])
            elif frame.allocation:
                places[frame] = frame.device
                allocations.add(frame.allocation)
        written = {allocation.span: allocation.written for allocation in allocations}
        return Snapshot(self, places, written)

    def discard(self) -> None:
        for frame in self.frames():
            self._ledger.drop(frame)
        self._ledger.release(self._held)
        if self._part is not None:
            self._host.release(self._part)


class _InPart(NamedTuple):
    name: Key
    start: int


class Snapshot:
    """Keeps a spilled value readable for a ``with`` block, even if it is deleted."""

    def __init__(
        self,
        spilled: SpilledValue,
        places: dict[Frame, Any],
        written: dict[Span, Fence],
    ) -> None:
        self._spilled = spilled
        self._places = places
        #: For each allocation still on the device, the fence to wait for before a read.
        self.written = written
        self._names = {p.name for p in places.values() if type(p) is _InPart}
        if spilled._part is not None:
            self._names.add(spilled._part)
        for name in self._names:
            spilled._host.retain(name)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        for name in self._names:
            self._spilled._host.release(name)

    def join(self, linked: list[Any]) -> list[Any]:
        """Return the values. All of their frames must have been on the device."""
        spilled, part = self._spilled, self._read_part()

        def whole(frame: Frame | int) -> Any:
            if isinstance(frame, int):
                return part.frames[frame].view
            return self._places[frame] if frame.nbytes else frame.owner.allocate(0)

        if may_use_gpu([(leaf.type, None) for leaf in spilled._leaves]):
            captures.wait()
        values = []
        with copies.worker_context:
            for leaf in spilled._leaves:
                with copies.on_gpu(leaf.account.ordinal):
                    frames = [whole(frame) for frame in leaf.frames]
                    values.append(leaf.type.join(leaf.description, frames))
        return part.outline.build(values + linked + spilled._kept)

    def for_sending(self) -> list[Any]:
        """Return values without links, with a `HostCopy` for each device value."""
        spilled, part = self._spilled, self._read_part()
        views: dict[Key, memoryview] = {}  # so that no file is read twice

        def locate(frame: Frame | int) -> Any:
            if isinstance(frame, int):
                return part.frames[frame].view
            if not frame.nbytes:
                return HostFrame(frame.owner, memoryview(bytearray()), 0, 0)
            if type(place := self._places[frame]) is not _InPart:
                return place  # another value holds its memory, or it is in flight
            if place.name not in views:
                views[place.name] = spilled._host.peek(place.name).view
            return HostFrame(frame.owner, views[place.name], place.start, frame.nbytes)

        content = [
            HostCopy(
                leaf.type,
                leaf.description,
                list(map(locate, leaf.frames)),
                leaf.account.position,
            )
            for leaf in spilled._leaves
        ]
        return part.outline.build(content + spilled._kept)

    def _read_part(self) -> _HostPart:
        name = self._spilled._part
        return _BARE if name is None else self._spilled._host.peek(name)
