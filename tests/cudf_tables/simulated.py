"""cuDF's own frames, columns and buffers on the simulator, where libcudf cannot run.

Only RMM's ``DeviceBuffer`` is replaced. Columns are uploaded from Arrow's buffers, are
sliced as libcudf slices them, and are read back through Arrow.
"""

import functools

import numpy as np
import pyarrow as pa

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.device_bytes import DeviceBytes


class DeviceBuffer:
    """Takes its memory from RMM's resource if one is set, or else from the driver."""

    #: How many bytes all of them have allocated so far.
    allocated = 0

    def __init__(self, *, ptr=0, size=0):
        with copies.worker_context:
            self._bytes = DeviceBytes.allocate(size)
        DeviceBuffer.allocated += size
        self.ptr, self.size, self.nbytes = self._bytes.address, size, size
        if ptr:
            write(self.ptr, read(ptr, size))

    @classmethod
    def to_device(cls, data):
        buffer = cls(size=memoryview(data).nbytes)
        write(buffer.ptr, data)
        return buffer

    @property
    def __cuda_array_interface__(self):
        return self._bytes.__cuda_array_interface__


def read(address, nbytes):
    host = np.empty(nbytes, "u1")
    if nbytes:
        with copies.worker_context, copies.Stream() as stream:
            stream.to_host(host.data, address)
    return host


def write(address, data):
    if memoryview(data).nbytes:
        with copies.worker_context, copies.Stream() as stream:
            stream.to_device(address, memoryview(bytearray(data)))


@functools.cache
def import_cudf():
    import cudf
    import rmm

    def copy_ptr_to_host(address, host):
        host[:] = read(address, host.nbytes).data

    rmm.DeviceBuffer = DeviceBuffer
    rmm.pylibrmm.device_buffer.copy_ptr_to_host = copy_ptr_to_host
    # libcudf makes the pandas form, and the text that Dask's errors have.
    for cls in (cudf.DataFrame, cudf.Series, cudf.Index, cudf.MultiIndex):
        cls.to_pandas = lambda table: "the pandas form"
        cls.__repr__ = object.__repr__
    return cudf


def _buffer(data, multiple=1):
    data = bytes(data)
    padding = b"\xff" * (-len(data) % multiple)
    return import_cudf().core.buffer.as_buffer(memoryview(data + padding))


def _dtype(array):
    from cudf.utils.dtypes import cudf_dtype_from_pa_type

    if pa.types.is_dictionary(array.type):
        return import_cudf().CategoricalDtype(upload(array.dictionary), ordered=True)
    return cudf_dtype_from_pa_type(array.type)


def _rows(array):
    import pylibcudf as plc
    from cudf.utils.dtypes import dtype_to_pylibcudf_type

    if pa.types.is_dictionary(array.type):
        array = array.indices
    (mask, *own), data, children = array.buffers(), b"", []
    if pa.types.is_struct(array.type):
        children = [array.field(n) for n in range(array.type.num_fields)]
    elif pa.types.is_list(array.type):
        children = [array.offsets, array.values]
    elif array.type in (pa.string(), pa.large_string()):
        offsets = pa.int32() if array.type == pa.string() else pa.int64()
        children = [pa.Array.from_buffers(offsets, len(array) + 1, [None, own[0]])]
        data = own[1]
    else:
        data = array.cast("u1").buffers()[1] if array.type == pa.bool_() else own[0]
    return plc.Column(
        dtype_to_pylibcudf_type(_dtype(array)),
        len(array),
        _buffer(data),
        _buffer(mask, 64) if array.null_count else None,
        array.null_count,
        0,
        list(map(_rows, children)),
    )


def upload(array):
    """Return a cuDF column of an Arrow array."""
    create = import_cudf().core.column.ColumnBase.create
    return create(_rows(array), _dtype(array))


def cut(column, start, stop):
    """Slice a column: the same buffers and children, with an offset and a size."""
    import pylibcudf as plc

    old, size = column.plc_column, stop - start
    first = old.offset() + start
    nulls = size - _validity(old, first, size).sum()
    buffers = old.data(), old.null_mask()
    new = plc.Column(old.type(), size, *buffers, nulls, first, old.children())
    return column.create(new, column.dtype)


def _validity(rows, first, size):
    if (mask := rows.null_mask()) is None:
        return np.ones(size, bool)
    assert (mask.ptr % 4, mask.size % 64) == (0, 0), "libcudf reads whole blocks"
    bits = np.unpackbits(read(mask.ptr, mask.size), bitorder="little")
    return bits[first : first + size].astype(bool)


def _arrow(rows, arrow_type):
    """Read a column that has no offset in its children, checking every bound."""
    first, size = rows.offset(), rows.size()
    if not size:
        return pa.array([], arrow_type)
    assert rows.null_count() == size - _validity(rows, first, size).sum()
    mask, data = (
        None if b is None else pa.py_buffer(read(b.ptr, b.size))
        for b in (rows.null_mask(), rows.data())
    )
    stored, buffers, children = arrow_type, [mask, data], None
    if pa.types.is_struct(arrow_type):
        pairs = zip(rows.children(), arrow_type, strict=True)
        buffers, children = [mask], [_arrow(child, f.type) for child, f in pairs]
    elif rows.children():
        offsets, *items = rows.children()
        offsets = _arrow(offsets, offsets.type().to_arrow())
        if items:
            buffers = [mask, offsets.buffers()[1]]
            children = [_arrow(items[0], arrow_type.value_type)]
        else:
            buffers.insert(1, offsets.buffers()[1])
            stored = pa.string() if offsets.type == pa.int32() else pa.large_string()
    else:
        stored = pa.uint8() if arrow_type == pa.bool_() else arrow_type
    array = pa.Array.from_buffers(stored, size, buffers, -1, first, children)
    array.validate(full=True)
    return array.cast(arrow_type)


def download(column, arrow_type):
    """Return a column's values as a list, read through cuDF's ``to_pylibcudf``."""
    rows = column.to_pylibcudf()
    if not pa.types.is_dictionary(arrow_type):
        return _arrow(rows, arrow_type).to_pylist()
    categories = download(column.categories, arrow_type.value_type)
    codes = _arrow(rows, arrow_type.index_type).to_pylist()
    return [None if code is None else categories[code] for code in codes]


def numbers(first, nbytes):
    """A frame whose column ``n`` counts up from ``first``."""
    values = pa.array(np.arange(first, first + nbytes // 8))
    return import_cudf().DataFrame._from_data({"n": upload(values)})


def numbers_in(frame):
    column = frame._data["n"]
    with column.access(mode="read", scope="internal"):
        return read(column.data.ptr + 8 * column.offset, 8 * len(column)).view("i8")


def rows_of(frame, start, stop):
    columns = {name: cut(c, start, stop) for name, c in frame._data.items()}
    return frame._from_data(columns)
