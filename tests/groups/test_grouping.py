"""Steps that only group restricted data, as XGBoost's do, and `dask.annotate`."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Event, wait

from dask_gpusetup import WorkerGroup, reserve_workers, restrict
from tests.groups.test_restrictions import visit, where
from tests.groups.work import BIG, GPU, group_name, hold
from tests.harness import wait_until
from tests.simulator.calls import require


@pytest.fixture(autouse=True)
def _two_reserved_gpu_workers(groups, client):
    groups["gpu"].scale(2)
    wait_until(lambda: len(groups["gpu"].workers) == 2)
    reserve_workers(client, ["GPU", "MEMORY"])


def holders(client, future):
    wait(future, timeout=60)
    workers = client.cluster.scheduler.tasks[future.key].who_has
    return {worker.name.partition("-")[0] for worker in workers}


def test_xgboost_trains_on_the_gpu_workers(groups, client):
    require("xgboost")
    from xgboost import collective
    from xgboost import dask as dxgb

    rows = np.random.default_rng(0).random((320, 3))
    x = da.from_array(rows, chunks=(20, 3))
    y = x[:, 0] > 0.5
    frame = dd.from_dask_array(x, columns=list("abc"))
    for data, label in [
        (restrict(frame).persist(), restrict(frame.a > 0.5).persist()),
        (restrict(x), y),
        (restrict(x), restrict(y)),
    ]:
        matrix = dxgb.DaskDMatrix(client, data, label)
        assert set(matrix.worker_map) <= set(groups["gpu"].workers)
        assert sum(map(len, matrix.worker_map.values())) == 16

    tracker = collective.Config(tracker_host_ip="127.0.0.1")
    trained = dxgb.train(client, {}, matrix, num_boost_round=5, coll_cfg=tracker)
    predicted = trained["booster"].inplace_predict(rows) > 0.5
    assert (predicted == (rows[:, 0] > 0.5)).mean() > 0.95


def test_only_mere_grouping_of_restricted_data_stays_with_it(groups, client):
    on_gpu = client.submit(restrict(abs), -1)
    on_big = client.submit(restrict(abs, BIG), -2)
    annotated = client.submit(abs, -3, resources=GPU)
    fresh = restrict(dask.delayed(abs)(-4))
    for step, expected in [
        (dask.delayed({"a": [on_gpu, 1]}), "gpu"),
        (dask.delayed([dask.delayed((fresh, 1)), 2]), "gpu"),
        (dask.delayed(sum)([on_gpu]), "cpu"),
        (dask.delayed([annotated]), "cpu"),
        # No worker has both resources.
        (dask.delayed([on_gpu, on_big]), "cpu"),
    ]:
        assert holders(client, client.compute(step)) == {expected}


def test_grouping_waits_for_no_gpu_worker_that_has_gone(groups, client):
    on_gpu = client.submit(restrict(group_name))
    late = client.submit(hold)
    before = client.compute(dask.delayed([on_gpu, late]))
    on_gpu.result()
    wait_until(lambda: before.key in client.cluster.scheduler.tasks)
    groups["gpu"].scale(0)
    wait_until(lambda: not groups["gpu"].workers)
    Event("go").set()
    assert before.result(timeout=60) == ["gpu", "cpu"]
    assert client.compute(dask.delayed([on_gpu])).result(timeout=60) == ["gpu"]


def test_restricting_inside_an_annotation(groups):
    groups.add(WorkerGroup("both", count=1, resources=GPU | BIG))
    with dask.annotate(resources=GPU):
        array = restrict(da.ones(4, chunks=2))
    with dask.annotate(resources=BIG):
        first = dask.delayed(visit)(1, step="first")
        inside = restrict(dask.delayed(visit)(first, step="inside"))
        made = dask.delayed(visit)(1, step="after")
    results, seen = where(array.sum(), inside, restrict(made))
    assert results == (4, 1, 1)
    assert seen == dict.fromkeys(["first", "inside", "after"], frozenset({"both"}))
