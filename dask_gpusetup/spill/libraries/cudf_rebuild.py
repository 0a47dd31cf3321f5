"""Putting a cuDF table together from the layout and frames of ``cudf_layout.py``.

This module is sent as source text with each table. Nothing in it reads or computes on
the device.
"""

import pickle
from typing import Any

from distributed.protocol import cuda_deserialize


class Table:
    """The type that a header names, so that Dask deserializes with `_load`."""


@cuda_deserialize.register(Table)  # type: ignore[untyped-decorator]
def _load(header: dict[str, Any], frames: list[Any]) -> Any:
    layout = header["layout"]
    return rebuild(pickle.loads(layout) if type(layout) is bytes else layout, frames)


def rebuild(layout: dict[str, Any], frames: list[Any]) -> Any:
    """Return a table over its device frames, and over uploads of its host frames."""
    from cudf.core.buffer import as_buffer

    name = "__cuda_array_interface__"  # asked of the class: reading it is a write
    buffers = [
        as_buffer(f if hasattr(type(f), name) else memoryview(f)) for f in frames
    ]
    return _table(layout, buffers)


def _table(layout: dict[str, Any], buffers: list[Any]) -> Any:
    from cudf.core.column_accessor import ColumnAccessor

    cls = layout["class"]
    if "range" in layout:
        return cls(layout["range"], name=layout["name"])
    columns = [_column(column, buffers) for column in layout["columns"]]
    by_label = dict(zip(layout["labels"], columns, strict=True))
    data = ColumnAccessor(by_label, **layout["labelling"])
    vars(data).update(layout["cached"])
    if "index" in layout:
        index = _table(layout["index"], buffers)
        return cls._from_data(data, index=index, **layout["options"])
    if "levels" in layout:
        levels, codes = layout["levels"], layout["codes"]
        return cls._simple_new(
            data,
            levels=levels and [_table(level, buffers) for level in levels],
            codes=codes and [_column(column, buffers) for column in codes],
            **layout["options"],
        )
    index = cls._from_data(data)
    vars(index).update(layout["options"])
    return index


def _column(layout: Any, buffers: list[Any]) -> Any:
    from cudf.core.column import ColumnBase

    rows, dtype = layout
    return ColumnBase.create(_rows(rows, buffers), _dtype(dtype, buffers))


def _dtype(layout: Any, buffers: list[Any]) -> Any:
    import cudf

    kind, inner, *options = layout
    if kind == "category":
        return cudf.CategoricalDtype(_table(inner, buffers), *options)
    if kind == "interval":
        return cudf.IntervalDtype(inner, *options)
    if kind == "list":
        return cudf.ListDtype(_dtype(inner, buffers))
    if kind == "struct":
        return cudf.StructDtype({k: _dtype(v, buffers) for k, v in inner.items()})
    return inner


def _rows(layout: Any, buffers: list[Any]) -> Any:
    import pylibcudf

    data_type, size, data, mask, null_count, children = layout
    data, mask = (None if n is None else buffers[n] for n in (data, mask))
    children = [_rows(child, buffers) for child in children]
    return pylibcudf.Column(data_type, size, data, mask, null_count, 0, children, False)
