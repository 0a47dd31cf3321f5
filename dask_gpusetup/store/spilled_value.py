"""A value that has been taken apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, SupportsIndex

from dask.typing import Key
from distributed.protocol import Serialized, dask_serialize, deserialize
from distributed.sizeof import safe_sizeof

from dask_gpusetup.store import containers
from dask_gpusetup.store.array_interface import is_device_frame
from dask_gpusetup.store.device_type import DeviceType, HeaderAndFrames
from dask_gpusetup.store.host_buffers import HostBytes
from dask_gpusetup.store.host_tier import HostTier
from dask_gpusetup.store.ledger import Frame, Ledger, Segment
from dask_gpusetup.store.registry import frame_type


class _Hole:
    """Stands where a device value stood in its container."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Leaf(NamedTuple):
    type: DeviceType
    description: Any
    #: A number stands for one of the host frames.
    frames: list[Frame | int]


class _Rest:
    """What of a value was on the host all along. It may be large, and go to disk."""

    def __init__(self, outline: Any, frames: list[HostBytes]) -> None:
        self.outline = outline
        self.frames = frames

    def __sizeof__(self) -> int:
        return safe_sizeof(self.outline) + sum(f.capacity for f in self.frames)


_BARE = _Rest(_Hole(0), [])


class SpilledValue:
    """The frames of a value, and what it takes to put the value together again."""

    __slots__ = ("_host", "_leaves", "_ledger", "_rest")

    def __init__(self, value: object, ledger: Ledger, host: HostTier) -> None:
        """Take ``value`` apart. If that fails, nothing has changed."""
        self._ledger = ledger
        self._host = host
        self._leaves: list[_Leaf] = []
        self._rest: Key | None = None
        try:
            self._split(value)
        except BaseException:
            self.discard()
            raise

    def _split(self, value: object) -> None:
        found = [leaf for leaf in containers.find(value) if leaf[0].spills]
        holes = {id(item): _Hole(n) for n, (_, item) in enumerate(found)}
        outline = containers.substitute(value, lambda item: holes.get(id(item), item))
        # Serializers may allocate, and so cause a flush: add no frame before they end.
        pieces = [(kind, *kind.split(item)) for kind, item in found]
        host_frames: list[HostBytes] = []
        for kind, description, frames in pieces:
            leaf = _Leaf(kind, description, [])
            self._leaves.append(leaf)
            for frame in frames:
                if is_device_frame(frame):
                    leaf.frames.append(self._ledger.add(frame_type(frame), frame))
                else:
                    leaf.frames.append(len(host_frames))
                    host_frames.append(HostBytes(frame))
        if host_frames or type(outline) is not _Hole:
            nbytes = sum(frame.capacity for frame in host_frames)
            self._rest = self._host.add_part(_Rest(outline, host_frames), nbytes)

    def frames(self) -> Iterator[Frame]:
        for leaf in self._leaves:
            yield from (frame for frame in leaf.frames if isinstance(frame, Frame))

    def join(self, empty: Callable[[DeviceType], Any]) -> Any:
        """The value. Its frames must be on the device; ``empty`` makes one of none."""
        rest = self._read_rest()

        def device_frame(frame: Frame | int) -> Any:
            if isinstance(frame, int):
                return rest.frames[frame].view
            return frame.device if frame.nbytes else empty(frame.owner)

        values = [
            leaf.type.join(leaf.description, [device_frame(f) for f in leaf.frames])
            for leaf in self._leaves
        ]
        return _fill(rest.outline, values.__getitem__)

    def for_sending(self) -> Any:
        """A stand-in that Dask serializes as it would the value, or None."""
        rest = self._read_rest()
        parts: dict[Segment, memoryview] = {}
        messages = []
        for leaf in self._leaves:
            frames = [
                rest.frames[f].view
                if isinstance(f, int)
                else self._ledger.read(f, parts)
                for f in leaf.frames
            ]
            message = leaf.type.for_sending(leaf.description, frames)
            if message is None:
                return None
            messages.append(message)
        return _fill(rest.outline, lambda number: _Message(messages[number]))

    def discard(self) -> None:
        for frame in self.frames():
            self._ledger.drop(frame)
        if self._rest is not None:
            self._host.delete_part(self._rest)

    def _read_rest(self) -> _Rest:
        return _BARE if self._rest is None else self._host.peek(self._rest)


def _fill(outline: Any, content: Callable[[int], Any]) -> Any:
    return containers.substitute(
        outline, lambda item: content(item.number) if type(item) is _Hole else item
    )


class _Message(Serialized):
    """One device value, ready for the wire, wherever in a container it stands.

    Dask passes it through where it serializes items one by one. Where it pickles the
    container whole, it becomes a call of Dask's own deserializer.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, message: HeaderAndFrames) -> None:
        # Dask writes a dict's key into the header, so each place needs its own.
        super().__init__(dict(message[0]), list(message[1]))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        frames = [
            HostBytes(frame).__reduce_ex__(protocol)[1][0] for frame in self.frames
        ]
        return deserialize, (self.header, frames)


# Dask goes through a container's items only if the first has a serializer.
dask_serialize.register(_Message, lambda message: (message.header, message.frames))
