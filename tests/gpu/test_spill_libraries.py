"""CuPy, Numba, PyTorch, cuDF and RMM through spilling, with real kernels and streams.

A value of ``seed`` holds ITEMS integers: seed, seed + 1, and so on.
"""

import asyncio
import functools
import sys

import numpy as np
import pytest
from distributed import wait

from dask_gpusetup import DeviceAssignment, GPUSetup, RMMPool, SpillPolicy
from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.harness import MiB, in_process
from tests.simulator.calls import require
from tests.store.simulated import logged, round_trip

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

ITEMS = 2**22
NBYTES = 8 * ITEMS


def expected(seed):
    return ITEMS * seed + ITEMS * (ITEMS - 1) // 2


# Each returns while its stream, which waits for no other, is still busy. A copy that
# is not ordered after that stream reads zeros.


@functools.cache
def _cupy_stream():
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)


def with_cupy(seed):
    import cupy

    fill = cupy.ElementwiseKernel(
        "int64 seed",
        "int64 out",
        "if (i == 0) { long long t = clock64(); while (clock64() - t < 50000000); }"
        "out = seed + i",
        "slow_fill",
    )
    with _cupy_stream():
        return fill(seed, cupy.zeros(ITEMS, "i8"))


def with_numba(seed):
    import cupy
    from numba import cuda

    array = cuda.device_array(ITEMS, "i8")
    target = cupy.asarray(array)
    with _cupy_stream():
        target[...] = with_cupy(seed)
    return array


def with_rmm(seed):
    import cupy
    import rmm

    buffer = rmm.DeviceBuffer(size=NBYTES)
    target = cupy.asarray(buffer).view("i8")
    with _cupy_stream():
        target[...] = with_cupy(seed)
    return buffer


@functools.cache
def _torch_stream():
    return sys.modules["torch"].cuda.Stream()


def with_torch(seed):
    import torch

    with torch.cuda.stream(_torch_stream()):
        tensor = torch.zeros(ITEMS, dtype=torch.int64, device="cuda")
        torch.cuda._sleep(50_000_000)
        return torch.arange(seed, seed + ITEMS, out=tensor)


def with_cudf(seed):
    import cudf

    return cudf.DataFrame({"n": np.arange(ITEMS)}) + seed


MAKE = {
    "cupy": with_cupy,
    "numba": with_numba,
    "rmm": with_rmm,
    "torch": with_torch,
    "cudf": with_cudf,
}


def needs(library):
    require(library, *(["cupy"] if library in ("numba", "rmm") else []))


def total(value, *, settle=True):
    """The sum, by a kernel of the value's library."""
    if settle:  # as a user's task must, for an input that another stream made
        copies.wait()
    package = type(value).__module__.partition(".")[0]
    if package == "cudf":
        return int(value["n"].sum())
    if package == "torch":
        import torch

        assert value.is_cuda
        with torch.cuda.stream(_torch_stream()):
            return value.sum().item()
    import cupy

    array = cupy.asarray(value).view("i8")
    with _cupy_stream():
        return int(array.sum())


@pytest.mark.parametrize("pinned_limit", [0, 2**30], ids=["pageable", "pinned"])
@pytest.mark.parametrize("library", MAKE)
def test_copies_are_ordered_against_busy_streams(on_host, library, pinned_limit):
    needs(library)

    def main():
        store = DeviceStore({}, Limit(0), pinned_limit=pinned_limit)
        cls = type(MAKE[library](0))  # and the kernels are compiled
        for seed in range(4):
            store[seed] = MAKE[library](seed)
        now = store.statistics()
        assert (now.device_bytes, now.host_bytes) == (0, 4 * NBYTES)
        assert all(type(store[seed]) is cls for seed in range(4))
        return [total(store[seed], settle=False) for seed in range(4)]

    assert on_host(main) == list(map(expected, range(4)))


def _cupy_layouts():
    import cupy
    from cupyx.scipy import sparse

    square = cupy.arange(4096, dtype="f4").reshape(64, 64)
    for array in [
        square.T,
        square[3:9, 5:20:3],
        square[::-1, ::-2],
        square[:0],
        square[1, 2],
        square > 7,
        cupy.broadcast_to(square[0], (1000, 64)),
    ]:
        back = round_trip(array)
        assert (back.dtype, back.strides) == (array.dtype, array.strides)
        cupy.testing.assert_array_equal(back, array)
        assert back.data.mem.size <= square.nbytes
    whole, part = round_trip([square, square[1]])
    assert cupy.shares_memory(whole, part)
    matrix = round_trip(sparse.csr_matrix(square))
    cupy.testing.assert_array_equal(matrix.toarray(), square)


def _torch_layouts():
    import torch

    square = torch.arange(4096.0, device="cuda").reshape(64, 64)
    for tensor in [
        square.T,
        square[3:9, 5:20:3],
        square[:0],
        square[1, 2],
        square > 7,
        square.bfloat16(),
        square[0].expand(1000, 64),
    ]:
        back = round_trip(tensor)
        torch.testing.assert_close(back, tensor, rtol=0, atol=0, check_stride=True)
    weight = torch.nn.Parameter(square.clone())
    (weight * 2).sum().backward()
    back = round_trip(weight)
    assert (type(back), back.requires_grad) == (torch.nn.Parameter, True)
    assert torch.equal(back.grad, weight.grad)

    store = DeviceStore({}, Limit(0))
    with logged() as messages:
        store["x"] = result = weight * 2
    assert store["x"] is result
    assert "autograd history" in messages[0]


def _cudf_layouts():
    import cudf
    from cudf.testing import assert_eq

    frame = cudf.DataFrame(
        {
            "n": [1, None, 3, 4],
            "text": ["a", None, "", "dd"],
            "lists": [[1], [], None, [2, 3]],
            "kind": cudf.Series(list("xyxy"), dtype="category"),
        }
    )
    for table in [
        frame,
        frame.iloc[1:3],
        frame.set_index("text"),
        frame.set_index(["n", "text"]).index,
        frame["text"],
    ]:
        wanted = table.to_pandas()
        back = round_trip(table)
        assert type(back) is type(table)
        assert_eq(back.to_pandas(), wanted)


LAYOUTS = {"cupy": _cupy_layouts, "torch": _torch_layouts, "cudf": _cudf_layouts}


@pytest.mark.parametrize("library", LAYOUTS)
def test_values_come_back_as_they_were(on_host, library):
    needs(library)
    on_host(LAYOUTS[library])


async def work_through(client, library, count):
    """Make ``count`` values, and check each of them twice."""
    futures = client.map(MAKE[library], range(count))
    await wait(futures)
    for _ in range(2):
        sums = await client.gather(client.map(total, futures, pure=False))
        assert sums == list(map(expected, range(count)))
    return futures


@pytest.mark.parametrize("library", MAKE)
def test_default_allocators_survive_four_times_the_free_memory(on_host, library):
    needs(library)

    async def main():
        total(MAKE[library](0))  # loading kernels takes memory too
        neighbour = copies.allocate_device(driver.free_memory() - 1024 * MiB)
        async with in_process(plugins=[SpillPolicy()], memory_limit=0) as (
            client,
            worker,
        ):
            await work_through(client, library, 4096 * MiB // NBYTES)
            assert worker.data.statistics().spill_bytes >= 3072 * MiB
        del neighbour

    on_host(lambda: asyncio.run(main()))


@pytest.mark.parametrize("kind", ["pool", "async"])
@pytest.mark.parametrize("library", MAKE)
def test_a_failed_allocation_spills_on_demand(on_host, library, kind):
    require("rmm")
    needs(library)

    async def main():
        setup = GPUSetup(RMMPool("512MiB", "512MiB", kind), SpillPolicy(None))
        async with in_process(plugins=[setup], nthreads=2, memory_limit=0) as (
            client,
            worker,
        ):
            await work_through(client, library, 48)
            assert worker.data.statistics().spill_bytes >= 1024 * MiB

    on_host(lambda: asyncio.run(main()))


def test_cudf_is_left_to_its_own_spilling(on_host):
    require("cudf")

    async def main():
        policy = SpillPolicy(cudf=True, cudf_statistics=1)
        setup = GPUSetup(RMMPool("512MiB", "512MiB"), policy)
        async with in_process(plugins=[setup], memory_limit=0) as (client, worker):
            await work_through(client, "cudf", 48)
            assert worker.data.statistics().spill_count == 0
            manager = sys.modules["cudf.core.buffer.spill_manager"].get_global_manager()
            nbytes, _ = manager.statistics.spill_totals["gpu", "cpu"]
            assert nbytes >= 1024 * MiB

    on_host(lambda: asyncio.run(main()))


def on_the_host(value):
    column = value["n"] if hasattr(value, "columns") else value
    return type(value).__module__.partition(".")[0], int(np.asarray(column).sum())


@pytest.mark.parametrize(
    ("library", "arrives_as"),
    [("cupy", "numpy"), ("torch", "torch"), ("cudf", "pandas"), ("rmm", None)],
)
def test_values_reach_a_cpu_worker_and_return(cluster, library, arrives_as):
    needs(library)
    for name, devices in [("gpu", None), ("cpu", [])]:
        setup = GPUSetup(DeviceAssignment(devices), SpillPolicy(NBYTES + MiB))
        env = setup.worker_options()["env"]
        cluster.worker("--name", name, "--preload", "dask_gpusetup", env=env)
    cluster.wait_for(2)
    client, scheduler = cluster.client, cluster.scheduler
    values = client.map(MAKE[library], range(2), workers=["gpu"])
    wait(values)  # one is spilled, and one on the device

    for seed, value in enumerate(values):
        found = client.submit(on_the_host, value, workers=["cpu"])
        if arrives_as is None:
            with pytest.raises(TypeError, match="DeviceBuffer cannot be rebuilt"):
                found.result()
        else:
            assert found.result() == (arrives_as, expected(seed))

    keys = [value.key for value in values]
    client.sync(scheduler.delete_worker_data, scheduler.aliases["gpu"], keys, "test")
    sums = client.gather(client.map(total, values, workers=["gpu"]))
    assert sums == list(map(expected, range(2)))
