"""cuDF's frames, series and indexes, and the buffers that they are made of."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from distributed.protocol import Serialized, serialize

from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_type import DeviceType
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
    module = "rmm"
    copies_on_write = True

    def of(self, value: Any) -> DeviceType:
        manager = sys.modules[f"{_BUFFERS}.spill_manager"].get_global_manager()
        return self if manager is None else _SPILLED_BY_CUDF

    def allocations(self, value: Any) -> list[Span]:
        # Serializing would copy every column that is a slice, or is shared.
        try:
            return [self.allocation(buffer) for buffer in _buffers_of(value)]
        except AttributeError:  # not a table, or a release laid out otherwise
            return super().allocations(value)

    def locate(self, frame: Any) -> Span:
        # Unlike the array interface, this does not count as a write.
        if hasattr(frame, "ptr"):
            return frame.ptr, frame.size
        return super().locate(frame)

    def allocation(self, frame: Any) -> Span:
        is_buffer = isinstance(frame, sys.modules[_BUFFERS].Buffer)
        return self.locate(frame.owner if is_buffer else frame)

    def allocate(self, nbytes: int) -> Any:
        memory = sys.modules["rmm"].DeviceBuffer(size=nbytes)
        return sys.modules[_BUFFERS].as_buffer(memory)


_SPILLED_BY_CUDF = SpilledByCuDF()


def _with_plain_buffers(header: Any) -> Any:
    """Return a header that can be read where cuDF's spilling is off.

    As it is, each buffer's part names classes that need a spill manager.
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
    columns = [column.plc_column for column in table._columns]
    for column in table._columns:
        if isinstance(column.dtype, cudf.CategoricalDtype):
            columns.append(column.categories.plc_column)
    while columns:
        column = columns.pop()
        yield from (b for b in (column.data(), column.null_mask()) if b is not None)
        columns += column.children()


def device_type_of(cls: type, frame_type: Any) -> DeviceType | None:
    serializable = sys.modules["cudf.core.abc"].Serializable
    return CuDFObject(frame_type) if issubclass(cls, serializable) else None
