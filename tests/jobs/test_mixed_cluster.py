"""CuPy's arrays beside CPU workers: in results, in graphs, and through a rechunk.

One of those workers has neither this package nor CuPy, so tasks are lambdas.
"""

import os
import sys

import numpy as np
import pytest

from tests.harness import PRELOAD, MiB, wait_until
from tests.jobs.mixed import (
    CLIENTS_GPU_BYTES,
    CPU_WORKERS,
    GPU_BYTES,
    GPU_WORKERS,
    here,
    mixed_cluster,
)

pytestmark = pytest.mark.cupy

SMALL = np.arange(1600.0).reshape(40, 40)
#: Dask puts the array's ``meta`` into the tasks of each of these.
WITH_META = {
    "zeros_like": lambda xp, x: xp.zeros_like(x),
    "pad": lambda xp, x: xp.pad(x, 2),
    "tril": lambda xp, x: xp.tril(x),
    "cumsum": lambda xp, x: xp.cumsum(x, axis=0),
    "map_overlap": lambda xp, x: (
        x if xp is np else x.map_overlap(lambda b: b, depth=1, boundary=0.0)
    ),
}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with mixed_cluster(tmp_path_factory.mktemp("mixed")) as both:
        yield both


@pytest.fixture
def in_client(started):
    return started[1]


def reserve(resources):
    from dask_gpusetup import reserve_workers

    reserve_workers(here.client, resources)


@pytest.fixture(params=[False, True], ids=["free", "reserved"])
def is_reserved(request, in_client):
    in_client(reserve, ["GPU"] if request.param else [])
    yield request.param
    in_client(reserve, [])


def persisted(data, chunks=None):
    import cupy
    import dask.array as da
    from distributed import wait

    from dask_gpusetup import restrict

    x = da.from_array(data, chunks) if chunks else data
    x = x.map_blocks(cupy.asarray, meta=cupy.empty((0, 0)))
    wait(x := restrict(x).persist())
    return x


def of_each_block(x, function):
    def describe(block):
        return np.array([[function(block)]], object)

    chunks = tuple((1,) * n for n in x.numblocks)
    found = x.map_blocks(describe, chunks=chunks, meta=np.empty((0, 0), object))
    return set(found.compute().flat)


def libraries(x):
    return of_each_block(x, lambda block: type(block).__module__)


def on_host(x):
    return x.map_blocks(lambda block: block.get(), meta=np.empty((0, 0))).compute()


def compute_with_meta(is_reserved):
    import dask.array as da

    scattered = [here.client.scatter(name, workers=[name]) for name in CPU_WORKERS]
    x = persisted(SMALL, (10, 20))
    for name, step in WITH_META.items():
        assert float(step(da, x).sum().compute()) == step(np, SMALL).sum(), name
        assert libraries(step(da, x)) == {"numpy" if is_reserved else "cupy"}, name
    assert here.client.gather(scattered) == CPU_WORKERS


def test_steps_that_hold_a_meta_give_the_sum_and_one_type(in_client, is_reserved):
    in_client(compute_with_meta, is_reserved)


def see_types():
    import cupy
    import dask.array as da

    x = persisted(SMALL, (1, 40))
    assert libraries(x) == {"cupy"}
    # Dask takes many tasks with one input for roots, which any worker may have.
    client = here.client
    holder = client.submit(lambda: {"x": [cupy.zeros(3)]}, resources={"GPU": 1})
    seen = client.map(lambda _, held: type(held["x"][0]), range(40), held=holder)
    assert set(client.gather(seen)) == {cupy.ndarray}
    weights = cupy.zeros(3)
    seen = client.map(lambda _: type(weights), range(40))
    assert set(client.gather(seen)) == {cupy.ndarray}
    pinned = client.submit(lambda held: type(held["x"][0]), holder, workers=["cpu"])
    assert pinned.result() is np.ndarray
    pids = of_each_block(da.ones((40, 1), chunks=1), lambda _: os.getpid())
    assert len(pids) == 4


def test_work_follows_its_data_and_other_work_goes_anywhere(in_client):
    in_client(see_types)


def pass_arguments():
    import cupy

    client, array = here.client, cupy.asarray(SMALL).T

    async def coroutine(x):
        return type(x).__module__, x.tolist()

    for name in (*GPU_WORKERS, *CPU_WORKERS):
        library = "cupy" if name in GPU_WORKERS else "numpy"
        for task in (coroutine, lambda x: (type(x).__module__, x.tolist())):
            future = client.submit(task, array, workers=[name], pure=False)
            assert future.result() == (library, SMALL.T.tolist())

    actor = client.submit(list, [array], actor=True).result()
    assert actor.pop().result().shape == SMALL.shape
    with pytest.raises(ImportError, match="cupy"):
        client.submit(cupy.asarray, [1], workers=["stock-cpu"]).result()
    too_large = cupy.zeros(2 * GPU_BYTES, "u1")
    with pytest.raises(MemoryError):
        client.submit(len, too_large, workers=["gpu"], pure=False).result()


def test_an_argument_suits_its_worker_or_fails_only_its_task(in_client):
    in_client(pass_arguments)


def fill_the_clients_gpu():
    import cupy

    client, argument = here.client, cupy.zeros(MiB, "u1")
    future = client.submit(cupy.zeros, MiB, "u1", resources={"GPU": 1})
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    filling = cupy.empty(CLIENTS_GPU_BYTES - pool.total_bytes() - MiB // 2, "u1")
    with pytest.raises(MemoryError, match=r"client's GPU has no room.*cupy\.asnumpy"):
        future.result()
    assert client.submit(cupy.asnumpy, future).result().shape == (MiB,)
    with pytest.raises(RuntimeError, match="The scheduler has no room on its GPU"):
        client.submit(len, argument, pure=False).result()
    del filling
    assert type(future.result()) is cupy.ndarray


def test_a_full_gpu_of_the_client_or_the_scheduler_is_named(in_client):
    in_client(fill_the_clients_gpu)


def rechunk_twice():
    import dask.array as da

    data = da.random.default_rng(0).random((2048, 4096), chunks=(64, -1))
    assert data.nbytes == 4 * GPU_BYTES * len(GPU_WORKERS)
    columns = persisted(data).rechunk((-1, 128))
    rows = (columns + 1).rechunk((64, -1))
    assert "p2p" in columns.name
    assert "p2p" in rows.name
    assert np.array_equal(on_host(rows), data.compute(scheduler="sync") + 1)


def test_a_rechunk_four_times_the_gpu_stays_on_the_gpu_workers(in_client):
    in_client(rechunk_twice)


def rechunk_what_is_never_stored():
    import cupy
    import dask.array as da

    from dask_gpusetup import restrict

    # Dask fuses each upload with the task that cuts the chunk.
    upload = restrict(lambda block: cupy.asarray(block))
    x = da.ones((40, 40), chunks=(4, -1)).map_blocks(upload, meta=np.empty((0, 0)))
    assert libraries(x.rechunk((-1, 4), method="p2p")) == {"cupy"}


def test_a_rechunk_follows_a_restricted_function(in_client):
    in_client(rechunk_what_is_never_stored)


def keep_rows():
    here.rows = persisted(SMALL, (4, -1))


def rechunk_rows():
    from distributed import wait

    here.columns = here.rows.rechunk((-1, 4), method="p2p").persist()
    wait(here.columns)


def check_columns():
    assert np.array_equal(on_host(here.columns), SMALL)
    assert of_each_block(here.columns, lambda block: block.dtype.metadata) == {None}
    del here.rows, here.columns


def test_a_rechunk_copies_each_chunk_once_each_way(started):
    simulator, in_client = started
    # Or else a chunk might be fetched by another worker first.
    in_client(set_stealing, False)
    in_client(keep_rows)
    simulator.reset_copies()
    in_client(rechunk_rows)
    copies = simulator.copies()
    in_client(set_stealing, True)
    assert (copies.to_host, copies.bytes_to_host) == (10, SMALL.nbytes)
    assert (copies.to_device, copies.bytes_to_device) == (10, SMALL.nbytes)
    in_client(check_columns)


def set_stealing(is_on):
    stealing = here.scheduler.extensions["stealing"]
    here.client.sync(stealing.start if is_on else stealing.stop)


def rechunk_on_named_workers():
    import cupy
    import dask
    import dask.array as da

    def upload(block):
        with cupy.cuda.Device(1):
            return cupy.asarray(block, "c8", order="F")[::-1]

    def where(block):
        gpu = block.device.id if type(block) is not np.ndarray else None
        return gpu, block.dtype.str, block.dtype.metadata

    client, chunks = here.client, ((0, *[4] * 10), (40,))
    x = da.from_array(SMALL, chunks).map_blocks(upload, meta=np.empty((0, 0), "c8"))
    x = client.persist(x, workers=["two-gpus"])
    expected = np.concatenate([block[::-1] for block in np.split(SMALL, 10)])
    for size, name, gpu in (4, "two-gpus", 1), (5, "gpu", 0), (8, "cpu", None):
        with dask.config.set({"optimization.fuse.active": False}):
            y = client.persist(x.rechunk((-1, size), method="p2p"), workers=[name])
        blocks = client.futures_of(y)
        found = client.gather(client.map(where, blocks, workers=[name]))
        assert set(found) == {(gpu, "<c8", None)}, found
        values = client.map(lambda block: block.tolist(), blocks, workers=[name])
        assert np.array_equal(np.hstack(client.gather(values)), expected)


def test_a_rechunked_array_is_on_the_gpu_of_the_same_number(in_client):
    in_client(rechunk_on_named_workers)


def submit_an_array(scheduler_file):
    import cupy
    from distributed import Client

    with Client(scheduler_file=scheduler_file, timeout=100) as client:
        return str(client.submit(len, cupy.zeros(3)).exception())


def test_a_scheduler_without_a_gpu_says_that_it_needs_one(simulator, cluster, tmp_path):
    file = tmp_path / "scheduler.json"
    argv = [sys.executable, "-m", "dask", "scheduler", "--scheduler-file", file]
    argv += ["--host", "127.0.0.1", "--port", "0", "--no-dashboard"]
    argv += ["--dashboard-address", "127.0.0.1:0", *PRELOAD]
    scheduler = cluster.run(*argv, env={"CUDA_VISIBLE_DEVICES": ""})
    wait_until(lambda: "Scheduler at" in scheduler.output, "the scheduler")
    message = simulator.run(submit_an_array, str(file))
    assert message.startswith("The scheduler has no GPU")
    assert "Give the scheduler a GPU" in message


def read_on_a_cpu_worker_and_tidy_up():
    import cupy
    from distributed import wait

    client, scheduler = here.client, here.scheduler
    on = {name: {"workers": [name], "pure": False} for name in here.addresses}
    arrays = [client.submit(lambda: cupy.asarray(SMALL), **on["gpu"]) for _ in range(8)]
    wait([client.submit(len, array, **on["stock-cpu"]) for array in arrays])
    read = [
        client.submit(lambda a: type(a).__module__, a, **on["two-gpus"]) for a in arrays
    ]
    found = set(client.gather(read))

    def is_tidy():
        client.amm.run_once()
        return all(len(scheduler.tasks[a.key].who_has) == 1 for a in arrays)

    wait_until(is_tidy)
    holders = {w.name for a in arrays for w in scheduler.tasks[a.key].who_has}
    return found, holders - set(GPU_WORKERS)


def test_a_cpu_workers_copy_does_not_replace_the_gpus(in_client, is_reserved):
    assert in_client(read_on_a_cpu_worker_and_tidy_up) == ({"cupy"}, set())


def scatter_to_any_worker():
    import cupy

    arrays = here.client.scatter([cupy.asarray(SMALL + n) for n in range(16)])
    read = here.client.map(lambda a: type(a).__module__, arrays, resources={"GPU": 1})
    return set(here.client.gather(read))


def test_scattered_arrays_reach_a_gpu_task_as_they_were(in_client, is_reserved):
    assert in_client(scatter_to_any_worker) == {"cupy"}


def rechunk_a_structure():
    data = np.arange(3200, dtype="i4").view([("a", "i4"), ("b", "f4")]).reshape(40, 40)
    x = persisted(data, (4, 40)).rechunk((40, 4), method="p2p")
    return of_each_block(
        x, lambda block: block.dtype.names and "".join(block.dtype.names)
    )


def test_a_rechunk_keeps_the_fields_of_a_structure(in_client):
    assert in_client(rechunk_a_structure) == {"ab"}


def what_is_taken_for_device_data():
    import pickle

    import cupy

    from dask_gpusetup.scheduling.plugin.device_tasks import names_gpu_library
    from dask_gpusetup.transfer.signs import libraries_in

    values = ["seats to occupy", "File cudf.core.frame", cupy.empty(1)]
    pickles = [pickle.dumps(value, 5) for value in values]
    header = {"serializer": "pickle"}
    return [(names_gpu_library(p), libraries_in(header, [p])) for p in pickles]


def test_text_that_mentions_a_library_is_host_data(in_client):
    expected = [(False, set()), (False, set()), (True, {"cupy"})]
    assert in_client(what_is_taken_for_device_data) == expected
