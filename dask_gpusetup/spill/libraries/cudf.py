"""cuDF's frames, series and indexes, and the buffers that they are made of."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from distributed.protocol import Serialized, pickle, serialize

from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.runtime import cudf_spilling
from dask_gpusetup.spill.array_interface import Span, is_device_frame
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.libraries import cudf_layout, cudf_rebuild
from dask_gpusetup.spill.serialized_types import CudaSerialized, HostSerialized

_BUFFERS = "cudf.core.buffer"
#: A buffer's header in a process where cuDF does not spill. Any process can read it:
#: a frame marked ``is-cuda`` is made a buffer of the reader's own kind, and used as is.
_PLAIN_BUFFER = {
    "type-serialized-name": "Buffer",
    "owner-type-serialized-name": "BufferOwner",
    "is-cuda": (True,),
}


class _BecomesPandas(DeviceType):
    has_host_form = True

    def host_form(self, value: Any) -> Any:
        cudf = sys.modules["cudf"]
        is_table = isinstance(value, cudf.DataFrame | cudf.Series | cudf.Index)
        return value.to_pandas() if is_table else None


class SpilledByCuDF(_BecomesPandas, HostSerialized):
    """An object made while cuDF's own spilling is on: cuDF moves its buffers."""

    spills = False

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        (cls, header), frames = super().split(value)
        return (cls, _with_plain_buffers(header)), frames

    def for_dask(self, value: Any, serializers: Any) -> Any:
        header, frames = serialize(value, serializers)
        return Serialized(_with_plain_buffers(header), frames)

    def allocations(self, value: Any) -> list[Span]:
        return []


class CuDFObject(_BecomesPandas, CudaSerialized):
    """A cuDF object that the store spills. Its description holds a Dask header.

    cuDF's serializer copies, on the device, each column that is a slice or is shared.
    So it is used only for objects that ``cudf_layout.split`` refuses.
    """

    module = "rmm"
    copies_on_write = True

    def of(self, value: Any) -> DeviceType:
        return self if cudf_spilling.manager() is None else _SPILLED_BY_CUDF

    def split(self, value: Any) -> tuple[Any, list[Any]]:
        try:
            layout, frames = cudf_layout.split(value)
        except cudf_layout.NotUnderstood:
            return super().split(value)
        return (type(value), _header(layout, frames)), frames

    def join(self, description: Any, frames: list[Any]) -> Any:
        frames = [_standing_alone(f) if is_device_frame(f) else f for f in frames]
        if layout := description[1].get("sub-header", {}).get("layout"):
            return cudf_rebuild.rebuild(layout, frames)
        return super().join(description, frames)

    def for_dask(self, value: Any, serializers: Any) -> Any:
        if "cuda" in serializers:
            with suppress(cudf_layout.NotUnderstood), copies.worker_context:
                layout, frames = cudf_layout.split(value)
                frames = [_Bytes(f) if is_device_frame(f) else f for f in frames]
                return Serialized(_header(pickle.dumps(layout), frames), frames)
        return value

    def allocations(self, value: Any) -> list[Span]:
        try:
            return [self.allocation(buffer) for buffer in _buffers_of(value)]
        except AttributeError:  # not a table, or cuDF's internals differ
            return super().allocations(value)

    def locate(self, frame: Any) -> Span:
        # Unlike the array interface, this does not count as a write.
        if hasattr(frame, "ptr"):
            return frame.ptr, frame.size
        return super().locate(frame)

    def allocation(self, frame: Any) -> Span:
        if not isinstance(frame, sys.modules[_BUFFERS].Buffer):
            return self.locate(frame)
        while type(frame.owner.owner) is _Bytes:
            frame = frame.owner.owner.buffer
        return self.locate(frame.owner)

    def allocate(self, nbytes: int) -> Any:
        memory = sys.modules["rmm"].DeviceBuffer(size=nbytes)
        return sys.modules[_BUFFERS].as_buffer(memory)


_SPILLED_BY_CUDF = SpilledByCuDF()


class _Bytes:
    """A cuDF buffer's bytes. Unlike the buffer, it can be read without being copied."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.ptr = buffer.ptr
        self.size = self.nbytes = buffer.size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "data": (self.ptr, False),
            "shape": (self.size,),
            "strides": None,
            "typestr": "|u1",
            "version": 3,
        }


def _standing_alone(buffer: Any) -> Any:
    """Return a buffer over the same bytes, with an owner of exactly that size.

    ``to_pylibcudf`` hands out a buffer's owner, and forgets where in it the buffer is.
    """
    if buffer.size == buffer.owner.size:
        return buffer
    alone = sys.modules[_BUFFERS].as_buffer(_Bytes(buffer))
    # cuDF writes in place to an owner's only buffer, and others may share these bytes.
    alone.owner._slices.add(buffer)
    return alone


def _header(layout: Any, frames: list[Any]) -> dict[str, Any]:
    """Return a header that Dask deserializes wherever there is cuDF."""
    return {
        "serializer": "cuda",
        "type-serialized": _pickled_type(),
        "sub-header": {"layout": layout},
        "compression": (False,) * len(frames),
    }


@functools.cache
def _pickled_type() -> bytes:
    return bytes(pickle.dumps(FunctionSource(cudf_rebuild.Table)))


def _with_plain_buffers(header: Any) -> Any:
    """Return a header that can be read where cuDF's spilling is off.

    cuDF's own header names, for each buffer, classes that need a spill manager.
    """
    if type(header) in (list, tuple):
        return type(header)(map(_with_plain_buffers, header))
    if type(header) is not dict:
        return header
    if "owner-type-serialized-name" in header:
        return {**header, **_PLAIN_BUFFER}
    return {name: _with_plain_buffers(item) for name, item in header.items()}


def _buffers_of(table: Any) -> Iterator[Any]:
    cudf = sys.modules["cudf"]
    if isinstance(table, cudf.RangeIndex):
        return
    if isinstance(table, cudf.DataFrame | cudf.Series):
        yield from _buffers_of(table.index)
    own = list(table._columns)
    if isinstance(table, cudf.MultiIndex):
        own += table._codes or ()
        for level in table._levels or ():
            yield from _buffers_of(level)
    columns = [column.plc_column for column in own]
    for column in own:
        if isinstance(column.dtype, cudf.CategoricalDtype):
            columns.append(column.categories.plc_column)
    while columns:
        column = columns.pop()
        yield from (b for b in (column.data(), column.null_mask()) if b is not None)
        columns += column.children()


def device_type_of(cls: type, frame_type: Any) -> DeviceType | None:
    serializable = sys.modules["cudf.core.abc"].Serializable
    return CuDFObject(frame_type) if issubclass(cls, serializable) else None
