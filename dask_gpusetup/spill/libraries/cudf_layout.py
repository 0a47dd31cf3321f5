"""Taking a cuDF table apart by its buffers, without allocating on the device.

A *table* is a frame, a series or an index. Its *layout* is plain data, which names
each buffer by its position in a list of frames. ``cudf_rebuild.py`` is the inverse.

A sliced column is the buffers of a longer one, with an offset and a size. Its values
and characters become frames over just its own bytes. Its null mask may start within a
byte, and its offsets count from the start of the longer column, so those two are
copied to the host and shifted there. Every column thus returns with no offset.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from dask_gpusetup.hardware.cuda import copies

#: The releases of cuDF whose private attributes this has been checked against.
_RELEASES = ("26.10.",)
_INDEXES = ("Categorical", "Datetime", "Interval", "Multi", "Range", "Timedelta", "")
_TABLES = {"DataFrame", "Series", *(f"{kind}Index" for kind in _INDEXES)}
#: libcudf reads a null mask in blocks of this many bytes.
_MASK_BLOCK = 64


class NotUnderstood(Exception):
    """Only cuDF's own serializer can be trusted with this value."""


class _Rows(NamedTuple):
    """The layout of a ``pylibcudf.Column``. It is kept as a plain tuple."""

    data_type: Any
    size: int
    data: int | None
    mask: int | None
    null_count: int
    children: list[tuple[Any, ...]]


def split(table: Any) -> tuple[dict[str, Any], list[Any]]:
    """Return a layout, and frames: new cuDF buffers over the table's, or host bytes.

    The kernels that write the table must have ended.
    """
    if not sys.modules["cudf"].__version__.startswith(_RELEASES):
        raise NotUnderstood
    splitter = _Splitter()
    return splitter.table(table), splitter.frames


class _Splitter:
    def __init__(self) -> None:
        self.frames: list[Any] = []
        self._cudf = sys.modules["cudf"]
        self._plc = sys.modules["pylibcudf"]
        self._numpy = sys.modules["numpy"]

    def table(self, table: Any) -> dict[str, Any]:
        cudf, cls = self._cudf, type(table)
        if cls.__name__ not in _TABLES or cls is not getattr(cudf, cls.__name__):
            raise NotUnderstood
        if cls is cudf.RangeIndex:
            return {"class": cls, "range": table._range, "name": table.name}
        data = table._data
        label_dtypes = data.label_dtype, *(data._level_dtypes or ())
        if any(isinstance(dtype, cudf.CategoricalDtype) for dtype in label_dtypes):
            raise NotUnderstood
        layout = {
            "class": cls,
            "labels": data.names,
            "columns": [self._column(column) for column in data.columns],
            "labelling": {
                "multiindex": data.multiindex,
                "level_names": data._level_names,
                "rangeindex": data.rangeindex,
                "label_dtype": data.label_dtype,
                "level_dtypes": data._level_dtypes,
            },
            # The cached pandas index may know more than the labels, such as ``freq``.
            "cached": _attribute(data, "to_pandas_index"),
        }
        if cls is cudf.MultiIndex:
            levels, codes = table._levels, table._codes
            layout["levels"] = levels and [self.table(level) for level in levels]
            layout["codes"] = codes and [self._column(column) for column in codes]
            layout["options"] = {"names": table._names, "name": table._name}
        elif isinstance(table, cudf.Index):
            layout["options"] = _attribute(table, "_freq")
        else:
            layout["index"] = self.table(table.index)
            layout["options"] = {
                "attrs": table.attrs,
                "allows_duplicate_labels": table.flags.allows_duplicate_labels,
            }
        return layout

    def _column(self, column: Any) -> tuple[Any, ...]:
        return self._whole(column.plc_column), self._dtype(column.dtype)

    def _dtype(self, dtype: Any) -> tuple[Any, ...]:
        """cuDF's dtypes may hold device data, and lose inner types when pickled."""
        cudf = self._cudf
        if isinstance(dtype, cudf.CategoricalDtype):
            return "category", self.table(dtype.categories), dtype.ordered
        if isinstance(dtype, cudf.IntervalDtype):
            return "interval", dtype.subtype, dtype.closed
        if isinstance(dtype, cudf.ListDtype):
            return "list", self._dtype(dtype.element_type)
        if isinstance(dtype, cudf.StructDtype):
            return "struct", {k: self._dtype(v) for k, v in dtype.fields.items()}
        return "plain", dtype

    def _whole(self, column: Any) -> tuple[Any, ...]:
        return self._rows(column, column.offset(), column.size())

    def _rows(self, column: Any, first: int, size: int) -> tuple[Any, ...]:
        """Describe ``size`` rows, counting ``first`` from the start of the buffers."""
        types, data_type = self._plc.TypeId, column.type()
        data, children = column.data(), column.children()
        # libcudf's functions disagree on whether a child's own offset counts.
        if any(child.offset() for child in children):
            raise NotUnderstood
        start, stop, parts = 0, 0, []
        if data_type.id() == types.STRUCT:
            parts = [self._rows(child, first, size) for child in children]
        elif data_type.id() == types.LIST:
            offsets, items = children
            part, reach = self._offsets(offsets, first, size)
            low, high = reach or (0, items.size())
            parts = [part, self._rows(items, low, high - low)]
        elif data_type.id() == types.STRING and children:
            part, reach = self._offsets(children[0], first, size)
            start, stop = reach or (0, 0 if data is None else data.size)
            parts = [part]
        elif children or (size and data_type.id() in (types.EMPTY, types.STRING)):
            raise NotUnderstood
        elif size:
            width = self._plc.types.size_of(data_type)
            start, stop = first * width, (first + size) * width
        own = self._add(_part(data, start, stop)) if data is not None or stop else None
        mask, null_count = self._mask(column, first, size)
        return tuple(_Rows(data_type, size, own, mask, null_count, parts))

    def _offsets(
        self, offsets: Any, first: int, size: int
    ) -> tuple[tuple[Any, ...], tuple[int, int] | None]:
        """Describe some rows' offsets, and the child range they span (None for all)."""
        if not size:
            return self._rows(offsets, 0, 0), (0, 0)
        if first == 0 and offsets.size() == size + 1:
            return self._whole(offsets), None
        plc, width = self._plc, self._plc.types.size_of(offsets.type())
        own = _part(offsets.data(), first * width, (first + size + 1) * width)
        values = self._download(own).view(f"i{width}")
        low, high = int(values[0]), int(values[-1])
        # As in libcudf's own copies, offsets are 64-bit only if they must be.
        data_type = plc.DataType(
            plc.TypeId.INT32 if high - low < 2**31 else plc.TypeId.INT64
        )
        values = (values - low).astype(f"i{plc.types.size_of(data_type)}", copy=False)
        frame = self._add(values.view("u1").data)
        return tuple(_Rows(data_type, size + 1, frame, None, 0, [])), (low, high)

    def _mask(self, column: Any, first: int, size: int) -> tuple[int | None, int]:
        """Return the frame of the null mask of some rows, and how many are null."""
        mask, numpy = column.null_mask(), self._numpy
        if mask is None or not size:
            return None, 0
        nbytes = -(-size // (8 * _MASK_BLOCK)) * _MASK_BLOCK
        if first == 0 and size == column.size():
            own = _part(mask, 0, min(nbytes, mask.size))
            return self._add(own), column.null_count()
        packed = self._download(_part(mask, first // 8, -(-(first + size) // 8)))
        bits = numpy.unpackbits(packed, bitorder="little")[first % 8 :][:size]
        null_count = size - int(numpy.count_nonzero(bits))
        if not null_count:
            return None, 0
        shifted = numpy.packbits(bits, bitorder="little")
        padded = numpy.pad(shifted, (0, nbytes - len(shifted)))
        return self._add(padded.data), null_count

    def _download(self, buffer: Any) -> Any:
        host = self._numpy.empty(buffer.size, "u1")
        with copies.Stream() as stream:
            stream.to_host(host.data, buffer.ptr)
        return host

    def _add(self, frame: Any) -> int:
        self.frames.append(frame)
        return len(self.frames) - 1


def _part(buffer: Any, start: int, stop: int) -> Any:
    """Return a slice of a buffer. While the slice lives, cuDF copies on write."""
    is_plain = type(buffer) is sys.modules["cudf.core.buffer"].Buffer
    if not (is_plain and 0 <= start <= stop <= buffer.size):
        raise NotUnderstood
    return buffer[start:stop]


def _attribute(item: Any, name: str) -> dict[str, Any]:
    return {name: vars(item)[name]} if name in vars(item) else {}
