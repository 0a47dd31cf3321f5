"""cuDF's tables through a spill and a send, on cuDF's own classes."""

import numpy as np
import pyarrow as pa
import pytest

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.cudf_tables import ways
from tests.cudf_tables.columns import KINDS, PIECES, ROWS, column
from tests.cudf_tables.simulated import (
    DeviceBuffer,
    cut,
    download,
    import_cudf,
    numbers,
    numbers_in,
    rows_of,
    upload,
    write,
)
from tests.cudf_tables.ways import PEER, stored
from tests.harness import MiB
from tests.store.simulated import (
    gpu_process,
    logged,
    on_gpu,
    on_the_wire,
    put,
    sent,
)

__all__ = ["gpu_process"]

pytestmark = [pytest.mark.rapids, pytest.mark.slow]


def over_ucx(store, key):
    """As `sent`, but each device frame arrives in a new buffer of RMM's."""
    from distributed import protocol

    def received(frame):
        if interface := getattr(frame, "__cuda_array_interface__", None):
            return DeviceBuffer(ptr=interface["data"][0], size=frame.nbytes)
        return bytearray(frame)

    families = "cuda", "dask", "pickle"
    frames = on_the_wire(store, key, direct=True, serializers=families, **PEER)
    assert any(hasattr(frame, "__cuda_array_interface__") for frame in frames)
    return protocol.loads(list(map(received, frames)))[0]


WAYS = {**ways.WAYS, "ucx": lambda make: over_ucx(stored(make()), "x")}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("nulls", [False, True])
@on_gpu
def test_every_kind_of_column_returns_whole_and_sliced(way, nulls):
    cudf = import_cudf()
    arrays = {kind: column(kind, nulls) for kind in KINDS}

    def whole():
        return cudf.DataFrame._from_data({k: upload(a) for k, a in arrays.items()})

    dtypes = {k: c.dtype for k, c in whole()._data.items() if k != "category"}
    for ranges in (PIECES, [(0, ROWS)], [(0, ROWS), (0, ROWS), (5, 700), (600, 900)]):

        def make(ranges=ranges):
            frame = whole()
            return [rows_of(frame, *rows) for rows in ranges]

        with logged() as messages:
            back = WAYS[way](make)
        assert messages == []
        for frame, (start, stop) in zip(back, ranges, strict=True):
            for kind, array in arrays.items():
                found = frame._data[kind]
                assert download(found, array.type) == array[start:stop].to_pylist(), (
                    kind
                )
                assert found.dtype == dtypes[kind] if kind in dtypes else found.ordered


def _labelled():
    import pandas as pd
    from cudf.core.column_accessor import ColumnAccessor

    cudf = import_cudf()

    def part(kind):
        return cut(upload(column(kind, False)), 5, 9)

    labels = pd.MultiIndex.from_tuples([("a", np.int8(1))], names=["x", "y"])
    data = ColumnAccessor({labels[0]: part("int8")}, True, ("x", "y"))
    data.to_pandas_index = labels
    dates = cudf.DatetimeIndex._from_column(part("datetime"), name="t", freq="1ms")
    frame = cudf.DataFrame._from_data(data, dates, None, {"unit": "m"}, False)
    levels = [cudf.Index._from_column(upload(column("string", False)))] * 2
    names = pd.core.indexes.frozen.FrozenList(["same", "same"])
    both = ColumnAccessor({0: part("string"), 1: part("string")})
    multi = cudf.MultiIndex._simple_new(both, levels, [part("int8")] * 2, names)
    steps = cudf.RangeIndex(10, 2, -2, name="r")
    series = cudf.Series._from_column(part("string"), name=("s", 1), index=steps)
    indexes = [cudf.Index._from_column(part(k)) for k in ("category", "timedelta")]
    ends = upload(pa.array([{"left": n, "right": n + 1} for n in range(9)]))
    intervals = ends.create(ends.plc_column, cudf.IntervalDtype("int64", "both"))
    indexes.append(cudf.Index._from_column(cut(intervals, 7, 8)))
    return [frame, multi, series, *indexes]


@pytest.mark.parametrize("way", ["spill", "send", "send spilled", "ucx"])
@on_gpu
def test_labels_and_indexes_return(way):
    cudf = import_cudf()
    frame, multi, series, *indexes = back = WAYS[way](_labelled)
    before = _labelled()
    assert list(map(type, back)) == list(map(type, before))
    assert frame.columns.equals(before[0].columns)
    assert (frame.attrs, frame.flags.allows_duplicate_labels) == ({"unit": "m"}, False)
    assert (frame.index.name, frame.index._freq) == ("t", before[0].index._freq)
    assert list(multi.names) == ["same", "same"]
    assert [len(level) for level in multi._levels] == [ROWS, ROWS]
    assert download(multi._codes[1], KINDS["int8"][0]) == [5, 6, 7, 8]
    assert (series.name, series.index.name) == (("s", 1), "r")
    assert (type(series.index), series.index._range) == (
        cudf.RangeIndex,
        range(10, 2, -2),
    )
    assert download(indexes[0]._column, KINDS["category"][0]) == list("zxyz")
    assert indexes[2].dtype == cudf.IntervalDtype("int64", "both")
    ends = pa.struct({"left": pa.int64(), "right": pa.int64()})
    assert download(indexes[2]._column, ends) == [{"left": 7, "right": 8}]


@on_gpu
def test_slices_leave_without_allocating_and_take_only_their_own_bytes():
    cudf = import_cudf()
    arrays = {kind: column(kind, True) for kind in KINDS}
    table = cudf.DataFrame._from_data({k: upload(a) for k, a in arrays.items()})
    store = stored(rows_of(table, 0, 11))
    store["y"] = rows_of(table, 500, 511)
    del table
    held, before = store.statistics().device_bytes, DeviceBuffer.allocated
    on_the_wire(store, "x", **PEER)
    assert store.spill_on_demand(held, 0)
    assert (store.statistics().device_bytes, DeviceBuffer.allocated) == (0, before)
    assert store.statistics().spill_bytes < held / 40
    assert len(store["y"]) == 11
    assert DeviceBuffer.allocated - before < held / 40


@pytest.mark.parametrize("way", WAYS)
@on_gpu
def test_a_write_to_one_table_does_not_reach_another_over_the_same_bytes(way):
    def make():
        frame = numbers(0, 800)
        return [frame, frame.copy(deep=False), rows_of(frame, 10, 20)]

    for writer in range(3):
        back = WAYS[way](make)
        with back[writer]._data["n"].access(mode="write") as target:
            write(target.data.ptr, np.array([-1]))
        for n, (frame, rows) in enumerate(zip(back, make(), strict=True)):
            expected = numbers_in(rows)
            expected[0] = -1 if n == writer else expected[0]
            assert numbers_in(frame).tolist() == expected.tolist()


@on_gpu
def test_sending_copies_no_column_that_is_shared():
    store = stored(numbers(0, MiB), 0)
    store.tier.accounts[0].limit = Limit(None)
    sent(store, "x")  # for a client it returns, and shares with its spilled form
    store["y"] = store["x"].copy(deep=False)
    address = store["x"]._data["n"].data.ptr
    for key in "xy":
        before = DeviceBuffer.allocated
        on_the_wire(store, key)
        assert DeviceBuffer.allocated == before
        over_ucx(store, key)
        assert DeviceBuffer.allocated == before + MiB  # the receiver's
        assert store[key]._data["n"].data.ptr == address
    assert store.statistics().device_bytes == MiB


@on_gpu
def test_a_piece_that_never_left_is_counted_with_its_table():
    table = numbers(0, MiB)
    store = DeviceStore({}, Limit(0))
    store["x"], store["table"] = rows_of(table, 8, 16), table
    put(store, "other", None)
    before = DeviceBuffer.allocated
    store.tier.accounts[0].limit = Limit(None)
    assert numbers_in(store["x"]).tolist() == list(range(8, 16))
    assert (DeviceBuffer.allocated, store.statistics().device_bytes) == (before, MiB)
    del table, store["table"]
    assert store.statistics().device_bytes == MiB
    assert store.spill_on_demand(1, 0)
    assert (store.statistics().device_bytes, store.statistics().spill_bytes) == (0, 64)
    assert numbers_in(store["x"]).tolist() == list(range(8, 16))


@pytest.mark.parametrize("way", ["spill", "send", "ucx"])
@on_gpu
def test_another_release_goes_by_cudfs_own_serializer(way):
    cudf = import_cudf()

    def make():
        frame = numbers(0, 800)
        frame.attrs = {"that serializer": "drops these"}
        return frame

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudf, "__version__", "99.02.00")
        back = WAYS[way](make)
    assert (numbers_in(back).tolist(), back.attrs) == (list(range(100)), {})


@on_gpu
def test_a_column_whose_rows_are_in_doubt_is_not_taken_apart():
    import pylibcudf as plc

    from dask_gpusetup.spill.libraries import cudf_layout

    cudf = import_cudf()
    whole = upload(column("uint64", False))
    field, data = cut(whole, 4, 8).plc_column, whole.data
    struct = plc.Column(plc.DataType(plc.TypeId.STRUCT), 4, None, None, 0, 0, [field])
    short = plc.Column(field.type(), 4, data[:32], None, 0, 4, [])
    for rows, dtype in [(struct, cudf.StructDtype({"a": "u8"})), (short, whole.dtype)]:
        with pytest.raises(cudf_layout.NotUnderstood):
            cudf_layout.split(cudf.Series._from_column(whole.create(rows, dtype)))
