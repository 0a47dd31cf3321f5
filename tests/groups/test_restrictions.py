"""`restrict` and `reserve_workers`, with Dask's optimisers left on."""

import asyncio
import functools

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Event, get_worker

from dask_gpusetup import (
    ConfigError,
    WorkerGroup,
    reserve_workers,
    restrict,
    worker_groups,
)
from tests.groups.work import BIG, GPU, QUICKLY, decisions, group_name, hold, jobs
from tests.harness import wait_until

FRAME = pd.DataFrame({"a": np.arange(40) % 7, "b": np.arange(40.0)})
_visits = {}


def visit(value, step):
    """Note which group's worker does a step. They are all in this process."""
    try:
        get_worker()
    except ValueError:
        return value
    _visits.setdefault(step, set()).add(group_name())
    return value


def where(*collections):
    _visits.clear()
    return dask.compute(*collections), dict(_visits)


KINDS = {
    "array": (
        lambda: da.arange(40.0, chunks=5),
        da.Array.map_blocks,
        np.ndarray.tolist,
    ),
    "frame": (lambda: dd.from_pandas(FRAME, 8).b, dd.Series.map_partitions, list),
    "bag": (lambda: db.from_sequence(range(40), npartitions=8), db.Bag.map, list),
    "delayed": (
        lambda: dask.delayed(range)(40),
        lambda x, f, **kwargs: dask.delayed(f)(x, **kwargs),
        list,
    ),
}


def test_every_kind_of_collection(groups, client):
    for kind, (source, apply, as_list) in KINDS.items():
        mapped = apply(apply(source(), restrict(visit), step="gpu"), visit, step="next")
        (result,), seen = where(mapped)
        assert (as_list(result), seen["gpu"]) == (list(range(40)), {"gpu"}), kind

        if kind == "bag":
            continue

        loaded = restrict(apply(source(), visit, step="load"), {})
        on_gpu = restrict(apply(apply(loaded, visit, step="one"), visit, step="two"))
        on_big = restrict(apply(on_gpu, visit, step="three"), BIG)
        assert type(on_big) is type(mapped)
        reserve_workers(client, ["GPU", "MEMORY"])
        (result,), seen = where(apply(on_big, visit, step="last"))
        reserve_workers(client, [])
        assert as_list(result) == list(range(40)), kind
        assert seen == {
            "load": {"cpu"},
            "one": {"gpu"},
            "two": {"gpu"},
            "three": {"big"},
            "last": {"cpu"},
        }, kind


def test_it_outlasts_conversion_persisting_and_twins(groups, client):
    frame = restrict(dd.from_pandas(FRAME, 8).map_partitions(visit, step="frame"))
    assert frame.divisions == dd.from_pandas(FRAME, 8).divisions
    assert where(frame.b.to_dask_array().sum()) == ((780,), {"frame": {"gpu"}})
    assert where(restrict(frame.b.sum(), BIG)) == ((780,), {"frame": {"gpu"}})

    plain = da.ones(8, chunks=1).map_blocks(visit, step="array", dtype=float).persist()
    twin = da.ones(8, chunks=1).map_blocks(visit, step="array", dtype=float)
    plain.compute()
    assert where(dd.from_dask_array(restrict(twin)).sum()) == ((8,), {"array": {"gpu"}})
    after = restrict(plain.map_blocks(visit, step="after", dtype=float))
    assert where(after.sum()) == ((8,), {"after": {"gpu"}})
    frame = dd.from_pandas(FRAME, 8).persist().map_partitions(visit, step="after")
    assert where(restrict(frame).b.sum()) == ((780,), {"after": {"gpu"}})

    with dask.annotate(resources=BIG):
        first = dask.delayed(visit)(1, step="first")
    second = restrict(dask.delayed(visit)(first, step="second"))
    assert where(second) == ((1,), {"first": {"big"}, "second": {"gpu"}})


def test_shuffles_stay_where_they_belong(groups, client):
    def shuffled():
        frame = dd.from_pandas(FRAME, 8).shuffle("a", shuffle_method="p2p")
        return frame.map_partitions(visit, step="after")

    assert where(restrict(shuffled()).b.sum()) == ((780,), {"after": {"gpu"}})
    turned = da.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p")
    fused = turned.map_blocks(restrict(visit), step="after", dtype=float)
    assert where(fused.sum()) == ((64,), {"after": {"gpu"}})
    reserve_workers(client, ["GPU", "MEMORY"])
    assert where(shuffled().a.sum()) == ((FRAME.a.sum(),), {"after": {"cpu"}})


async def _name_async():
    await asyncio.sleep(0)
    return 1


def test_functions(groups, client, threads):
    on_gpu = restrict(group_name)
    assert set(client.gather(client.map(on_gpu, range(20)))) == {"gpu"}
    future = client.submit(functools.partial(restrict(group_name, BIG), 1))
    assert (future.result(), future.key.split("-")[0]) == ("big", "group_name")
    assert (
        client.submit(on_gpu, 1).key != client.submit(restrict(group_name, BIG), 1).key
    )
    assert restrict(abs)(-1) == 1
    future = client.submit(restrict(_name_async))
    assert (future.result(), client.who_has(future)[future.key]) == (
        1,
        tuple(groups["gpu"].workers),
    )

    hidden = client.submit(lambda: on_gpu(), workers=groups["gpu"].workers)
    with pytest.raises(RuntimeError, match="Restrict the outermost function"):
        hidden.result()
    assert client.submit(restrict(lambda: on_gpu())).result() == "gpu"


def test_a_delayed_function(groups):
    pair = restrict(dask.delayed(lambda: (group_name(), 1), pure=True, nout=2), BIG)
    name, _ = pair()
    assert (name.compute(), pair().key) == ("big", pair().key)
    twice = restrict(restrict(group_name), {"GPU": 0.5})
    assert dask.delayed(twice)().compute() == "gpu"


def test_what_cannot_be_restricted(groups, client):
    for work, resources, message in [
        (client.submit(abs, 1), None, "submitted already"),
        (da.ones(4).persist(), None, "submitted or restricted already"),
        (restrict(da.ones(4)), BIG, "submitted or restricted already"),
        (dd.from_pandas(FRAME, 2).persist(), None, "submitted or restricted already"),
        (restrict(dd.from_pandas(FRAME, 2)), BIG, "submitted or restricted already"),
        (dask.delayed("a").upper, None, "Restrict the call"),
        (db.range(4, 2), None, "This Bag cannot be restricted"),
        (FRAME, None, "A DataFrame cannot be restricted"),
        (abs, "GPU", "resources='GPU' is not a mapping"),
    ]:
        with pytest.raises(ConfigError, match=message):
            restrict(work, resources)
    with pytest.raises(ConfigError, match="are not names"):
        reserve_workers(client, True)


def test_reserved_workers_take_no_unrestricted_work(threads, client):
    groups = worker_groups(threads)
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    reserve_workers(client)
    gpu.adapt(minimum=1, maximum=2, **QUICKLY)
    early = client.submit(group_name)
    made_on_gpu = client.submit(bytes, 10**6, resources=GPU)
    loose = client.submit(
        group_name, workers=["nobody"], allow_other_workers=True, pure=False
    )
    groups.add(WorkerGroup("cpu", count=1))
    many = client.map(hold, range(30))
    wait_until(lambda: threads.scheduler.queued, "Dask to go on queuing")
    decisions(groups)
    assert jobs(gpu) == 1
    Event("go").set()
    beside_data = client.submit(group_name, made_on_gpu)
    assert set(client.gather([early, beside_data, loose, *many])) == {"cpu"}
    assert client.submit(group_name, 1, workers=gpu.workers).result() == "gpu"

    threads.scheduler.WORKER_SATURATION = float("inf")
    assert set(client.gather(client.map(group_name, range(30, 60)))) == {"cpu"}

    client.cancel([early, made_on_gpu, beside_data, loose, *many])
    groups["cpu"].scale(0)
    wait_until(lambda: not groups["cpu"].workers)
    waiting = client.submit(group_name, "freed")
    wait_until(lambda: threads.scheduler.unrunnable)
    reserve_workers(client, [])
    assert waiting.result() == "gpu"
