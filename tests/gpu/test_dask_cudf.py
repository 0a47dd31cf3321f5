"""cuDF's tables in libcudf's own hands, after spills and sends, and dask-cudf jobs."""

import numpy as np
import pytest

from dask_gpusetup import local_cluster, visible_devices
from tests.harness import LOOPBACK, MiB
from tests.jobs.workers import spilled_bytes
from tests.simulator.calls import require

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def every_kind(nulls):
    import cudf
    import pandas as pd

    from tests.cudf_tables.columns import KINDS, ROWS, column

    frame = cudf.DataFrame({k: cudf.Series(column(k, nulls)) for k in KINDS})
    frame["interval"] = cudf.Series(pd.Series(pd.interval_range(0, ROWS)))
    frame["nullable"] = frame["int8"].astype("Int64")
    frame["row"] = np.arange(ROWS)
    return frame


def _by_text(frame):
    return frame.set_index("string")


def _by_two(frame):
    return frame.set_index(["int8", "category"])


def _assert_same(found, expected):
    """Read both as they are, after a copy by libcudf, and after a join of two."""
    import cudf

    assert list(map(str, found.dtypes)) == list(map(str, expected.dtypes))
    assert list(found.index.names) == list(expected.index.names)
    for use in (lambda f: f, cudf.DataFrame.copy, lambda f: cudf.concat([f, f])):
        ours, theirs = (use(frame).reset_index() for frame in (found, expected))
        for name in theirs.columns:
            assert ours[name].null_count == theirs[name].null_count, name
            rows = ours[name].to_arrow().to_pylist()
            assert rows == theirs[name].to_arrow().to_pylist(), name


def _round_trips(way, nulls):
    from tests.cudf_tables.columns import CUTS, PIECES, ROWS
    from tests.cudf_tables.ways import WAYS

    for indexed in (lambda frame: frame, _by_text, _by_two):

        def make(indexed=indexed):
            frame = indexed(every_kind(nulls))
            targets = np.searchsorted(CUTS, np.arange(ROWS), "right") - 1
            slices = [frame.iloc[start:stop] for start, stop in PIECES]
            return [*slices, *frame.scatter_by_map(targets, len(PIECES))]

        def whole(indexed=indexed):
            return [indexed(every_kind(nulls))]

        for tables, ranges in [(make, 2 * PIECES), (whole, [(0, ROWS)])]:
            (original,) = whole()
            found = WAYS[way](tables)
            for table, rows in zip(found, ranges, strict=True):
                # The order of rows within a scattered piece is not defined.
                order = table["row"].to_arrow().to_pylist()
                assert sorted(order) == list(range(*rows))
                _assert_same(table, original.take(np.array(order, "i4")))


@pytest.mark.parametrize("way", ["spill", "beside a sibling", "send", "send spilled"])
@pytest.mark.parametrize("nulls", [False, True])
def test_every_kind_of_column_returns_whole_and_sliced(on_host, way, nulls):
    require("cudf")
    on_host(_round_trips, way, nulls)


def _merge(left, right, **method):
    return left.merge(right, on="key", **method)


def _set_index(left, right, **method):
    return left.set_index("row", **method).reset_index()


def _shuffle(left, right, **method):
    return left.shuffle("key", **method) if method else left


def _run(job, method):
    import dask.dataframe as dd
    import pandas as pd

    random, rows, keys = np.random.default_rng(0), 2**21, 2**16
    left = pd.DataFrame({"row": random.permutation(rows)})
    left["key"] = random.integers(keys, size=rows)
    left["text"] = left["row"].astype(str).where(left["row"] % 5 > 0)
    left["share"] = (left["row"] / 2).where(left["row"] % 7 > 0)
    right = pd.DataFrame({"key": np.arange(keys), "other": np.arange(keys) * 3})
    options = {
        "n_workers": 2,
        "workers_per_gpu": 1 if len(visible_devices()) > 1 else 2,
        "rmm_pool_size": "512MiB",
        "device_memory_limit": 8 * MiB,
    }
    with (
        local_cluster(**options, **LOOPBACK) as cluster,
        cluster.get_client() as client,
    ):
        tables = [
            dd.from_pandas(frame, 16).to_backend("cudf").persist()
            for frame in (left, right)
        ]
        result = job(*tables, shuffle_method=method)
        found = result.map_partitions(lambda part: part.to_pandas()).compute()
        assert sum(spilled_bytes(client, w) for w in client.nthreads()) > 16 * MiB
    if job is _set_index:
        assert found["row"].is_monotonic_increasing
    found, expected = (
        frame.sort_values("row", ignore_index=True)
        for frame in (found, job(left, right))
    )
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


@pytest.mark.parametrize("method", ["tasks", "p2p"])
@pytest.mark.parametrize("job", [_merge, _set_index, _shuffle])
def test_a_job_of_several_times_the_limit_agrees_with_pandas(on_host, job, method):
    require("dask_cudf")
    on_host(_run, job, method)
