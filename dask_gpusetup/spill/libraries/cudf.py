"""cuDF's frames, series and indexes, and the buffers that they are made of."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.device_type import DeviceType
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.spill.serialized_types import CudaSerialized, HostSerialized

cudf = sys.modules["cudf"]
_buffers = sys.modules["cudf.core.buffer"]
_spilling = sys.modules["cudf.core.buffer.spill_manager"]
_TABLES = (cudf.DataFrame, cudf.Series, cudf.Index)


class _BecomesPandas(DeviceType):
    has_host_form = True

    def host_form(self, value: Any) -> Any:
        return value.to_pandas() if isinstance(value, _TABLES) else None


class SpilledByCuDF(_BecomesPandas, HostSerialized):
    """An object made while cuDF's own spilling is on: cuDF moves its buffers."""

    spills = False

    def allocations(self, value: Any) -> list[Span]:
        return []


class CuDFObject(_BecomesPandas, CudaSerialized):
    module = "rmm"

    def of(self, value: Any) -> DeviceType:
        return self if _spilling.get_global_manager() is None else _SPILLED_BY_CUDF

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
        is_buffer = isinstance(frame, _buffers.Buffer)
        return self.locate(frame.owner if is_buffer else frame)

    def allocate(self, nbytes: int) -> Any:
        return _buffers.as_buffer(sys.modules["rmm"].DeviceBuffer(size=nbytes))


_SPILLED_BY_CUDF = SpilledByCuDF()


def _buffers_of(table: Any) -> Iterator[Any]:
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


def device_type_of(cls: type) -> DeviceType | None:
    serializable = sys.modules["cudf.core.abc"].Serializable
    return CuDFObject(frame_type) if issubclass(cls, serializable) else None
