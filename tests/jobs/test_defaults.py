"""What ``dask worker --preload dask_gpusetup`` does when its GPU of 64 MiB is full."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from dask.utils import format_bytes
from distributed import Client, Event, wait

from tests.harness import PRELOAD, Cluster, MiB, wait_until
from tests.jobs.workers import ARITHMETIC, environment, simulated, spilled_bytes
from tests.simulator.calls import require

pytestmark = pytest.mark.cupy

GPU, ARRAY = 64 * MiB, 8 * MiB
# Six arrays are below the spill limit, and leave no room for this.
SPIKE = 40 * MiB
TIMEOUT = 60


@contextmanager
def default_worker(directory, threads):
    with simulated(GPU) as env, Cluster(directory) as cluster:
        with environment(directory, env):
            cluster.worker(*PRELOAD, *ARITHMETIC, "--nthreads", threads)
        cluster.wait_for_plugins(1)
        yield cluster


@pytest.fixture(scope="module")
def one_thread(tmp_path_factory):
    with default_worker(tmp_path_factory.mktemp("defaults"), 1) as cluster:
        yield cluster


def empty_the_gpu(dask_worker):
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return not dask_worker.state.tasks


@pytest.fixture
def client(one_thread):
    """Closing it drops its futures, even those that a failure's traceback holds."""
    with Client(one_thread.address) as client:
        yield client
    run = one_thread.client.run
    wait_until(lambda: all(run(empty_the_gpu).values()), "an empty worker")


def spilled(client):
    (worker,) = client.nthreads()
    return spilled_bytes(client, worker)


def filled(value, nbytes=ARRAY):
    import cupy

    return cupy.asarray(np.full(nbytes // 8, value))


def distinct(array):
    return np.unique(array.get()).tolist()


def results(client, function, futures):
    return [future.result(TIMEOUT) for future in client.map(function, futures)]


@contextmanager
def full_gpu(client):
    """Stored values fill the GPU. They must give way, and come back as they were."""
    stored = client.map(filled, range(6), pure=False)
    wait(stored, TIMEOUT)
    before = spilled(client)
    yield
    assert spilled(client) > before
    assert results(client, distinct, stored) == [[i] for i in range(6)]


def add_row(path):
    with open(path, "a") as file:
        print("row", file=file)


def rows(path):
    return len(path.read_text().splitlines())


def allocate(library="cupy", nbytes=SPIKE):
    if library == "cupy":
        import cupy

        return cupy.empty(nbytes, "u1").nbytes
    from numba import cuda

    size = cuda.device_array(nbytes, "u1").nbytes
    cuda.current_context().deallocations.clear()
    return size


def test_a_task_that_changes_its_input_and_needs_room_runs_once(client, tmp_path):
    def task(x, path):
        x += 1
        add_row(path)
        allocate()
        return distinct(x)

    zeros = client.submit(filled, 0, MiB)
    wait(zeros, TIMEOUT)
    with full_gpu(client):
        found = client.submit(task, zeros, tmp_path / "rows").result(TIMEOUT)
        assert (found, rows(tmp_path / "rows")) == ([1], 1)


def test_a_persisted_partition_is_multiplied_once(client):
    import dask.dataframe as dd
    import pandas as pd

    def to_cents(df):
        df["price"] *= 100
        allocate()
        return df

    prices = pd.DataFrame({"price": [1] * 40})
    frame = client.persist(dd.from_pandas(prices, npartitions=4))
    wait(frame, TIMEOUT)
    with full_gpu(client):
        total = frame.map_partitions(to_cents, meta=prices[:0])["price"].sum()
        assert client.compute(total).result(TIMEOUT) == 4000


def test_the_text_of_an_error_does_not_run_a_task_again(client, tmp_path):
    def task(path):
        add_row(path)
        raise RuntimeError("server said: CUDA out of memory")

    stored = client.map(filled, range(6))
    wait(stored, TIMEOUT)
    with pytest.raises(RuntimeError, match="server said"):
        client.submit(task, tmp_path / "rows").result(TIMEOUT)
    assert rows(tmp_path / "rows") == 1


def test_batches_of_nested_records_spill(client):
    def batch(i):
        arrays = (filled(32 * i + j, ARRAY // 32) for j in range(32))
        return [{"id": j, "inputs": {"x": x}} for j, x in enumerate(arrays)]

    def read(records):
        return [(record["id"], distinct(record["inputs"]["x"])) for record in records]

    before, batches = spilled(client), client.map(batch, range(16))
    wait(batches, TIMEOUT)
    assert [future.status for future in batches] == ["finished"] * 16
    assert spilled(client) - before >= 16 * ARRAY - GPU
    expected = [[(j, [32 * i + j]) for j in range(32)] for i in range(16)]
    assert results(client, read, batches) == expected


def test_xarrays_data_arrays_spill(client):
    require("xarray")

    def labelled(i):
        import xarray

        return xarray.DataArray(filled(i), dims="time", name=f"field-{i}")

    def read(field):
        return field.name, field.dims, distinct(field.data)

    before, fields = spilled(client), client.map(labelled, range(12))
    wait(fields, TIMEOUT)
    assert [future.status for future in fields] == ["finished"] * 12
    assert spilled(client) - before >= 12 * ARRAY - GPU
    expected = [(f"field-{i}", ("time",), [i]) for i in range(12)]
    assert results(client, read, fields) == expected


def test_inputs_that_exceed_the_gpu_are_named_with_their_total(client):
    inputs = client.map(filled, range(10))
    wait(inputs, TIMEOUT)
    task = client.submit(lambda *arrays: len(arrays), *inputs, key="takes-too-much")
    error = task.exception(TIMEOUT)
    assert isinstance(error, MemoryError)
    assert "takes-too-much" in str(error)
    assert format_bytes(10 * ARRAY) in str(error)
    assert results(client, distinct, inputs) == [[i] for i in range(10)]


def allocate_once(library, path):
    add_row(path)
    return allocate(library)


class Allocator:
    def allocate(self, library, path):
        return allocate_once(library, path)


def in_an_actor(client, *args):
    actor = client.submit(Allocator, actor=True, pure=False).result(TIMEOUT)
    return actor.allocate(*args).result(TIMEOUT)


def in_client_run(client, *args):
    (size,) = client.run(allocate_once, *args).values()
    return size


def in_a_thread_of_a_task(client, *args):
    def task(*args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(allocate_once, *args).result()

    return client.submit(task, *args).result(TIMEOUT)


@pytest.mark.parametrize("library", ["cupy", "numba"])
@pytest.mark.parametrize("call", [in_an_actor, in_client_run, in_a_thread_of_a_task])
def test_a_failed_allocation_spills_and_succeeds(client, tmp_path, call, library):
    require(library)
    with full_gpu(client):
        assert call(client, library, tmp_path / "rows") == SPIKE
        assert rows(tmp_path / "rows") == 1


def in_one_piece():
    return allocate(nbytes=4 * GPU)


def as_a_growing_list():
    import cupy

    return len([cupy.empty(ARRAY, "u1") for _ in range(4 * GPU // ARRAY)])


@pytest.mark.parametrize("ask", [in_one_piece, as_a_growing_list])
def test_a_waiting_task_holds_back_neither_an_error_nor_other_work(tmp_path, ask):
    def waiter():
        Event("started").set()
        return Event("go").wait()

    def greedy(path):
        add_row(path)
        return ask()

    with default_worker(tmp_path, 3) as cluster:
        client, path = cluster.client, tmp_path / "rows"
        stored = client.map(filled, range(3))
        wait(stored, TIMEOUT)
        waiting = client.submit(waiter)
        assert Event("started", client).wait(TIMEOUT)
        failing = client.submit(greedy, path)
        wait_until(path.exists, "the task to start")
        # Nothing ends the waiter until these have answered.
        assert client.submit(abs, -1).result(TIMEOUT / 2) == 1
        assert isinstance(failing.exception(TIMEOUT / 2), MemoryError)
        assert client.submit(abs, -2).result(TIMEOUT / 2) == 2
        Event("go", client).set()
        assert waiting.result(TIMEOUT)
        assert rows(path) == 1
        assert results(client, distinct, stored) == [[0], [1], [2]]
