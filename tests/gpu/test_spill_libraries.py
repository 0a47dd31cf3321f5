"""CuPy, Numba, PyTorch, cuDF and RMM through spilling, while their streams are busy."""

import asyncio
import operator
import sys

import numpy as np
import pytest
from distributed import wait

from dask_gpusetup import DeviceAssignment, GPUSetup, RMMPool, SpillPolicy
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from tests.gpu.ramps import (
    MAKE,
    NBYTES,
    elements,
    is_ramp,
    libraries,
    library_of,
    on_device,
)
from tests.harness import MiB, in_process
from tests.simulator.calls import allocate, cu, ok, require, use_gpu
from tests.store.simulated import put, round_trip

pytestmark = pytest.mark.timeout(900)


@libraries()
def test_copies_are_ordered_against_busy_streams(machine, library):
    require(library)

    def main():
        cls = type(first := MAKE[library](0))
        assert is_ramp(first, 0)
        for start, pinned_limit in [(10, 0), (20, 2**30)]:
            store = DeviceStore({}, Limit(0), pinned_limit=pinned_limit)
            seeds = range(start, start + 4)
            for seed in seeds:
                put(store, seed, MAKE[library](seed))
            now = store.statistics()
            assert (now.device_bytes, now.host_bytes) == (0, 4 * NBYTES)
            for seed in seeds:
                back = store[seed]
                assert type(back) is cls
                assert is_ramp(back, seed, settle=False), (seed, pinned_limit)

    machine(main)


SQUARE = np.arange(4096, dtype="f4").reshape(64, 64)
VIEWS = [np.s_[3:9, 5:20:3], np.s_[:0], np.s_[1, 2]]


def _cupy_layouts():
    import cupy

    views = map(operator.itemgetter, [*VIEWS, np.s_[::-1, ::-2]])
    # Each takes an array of either library, and is given one that nothing else holds.
    for view in [*views, np.transpose, lambda a: np.broadcast_to(a[0], (999, 64))]:
        for host in (SQUARE, SQUARE > 7):
            back = round_trip(view(cupy.asarray(host)))
            strides = view(cupy.asarray(host)).strides
            assert (type(back), back.strides) == (cupy.ndarray, strides)
            np.testing.assert_array_equal(elements(back), view(host), strict=True)
            assert back.data.mem.size <= host.nbytes
    whole, part = round_trip((lambda a: [a, a[1]])(cupy.asarray(SQUARE)))
    assert part.data.ptr == whole[1].data.ptr


def _torch_layouts():
    import torch

    views = map(operator.itemgetter, VIEWS)
    for view in [*views, torch.t, lambda t: t[0].expand(999, 64)]:
        for host in map(torch.from_numpy, (SQUARE, SQUARE > 7)):
            back, wanted = round_trip(view(host.cuda())), view(host)
            assert (back.is_cuda, back.stride()) == (True, wanted.stride())
            np.testing.assert_array_equal(elements(back), wanted.numpy(), strict=True)
    halves = torch.from_numpy(SQUARE).bfloat16()
    torch.testing.assert_close(round_trip(halves.cuda()).cpu(), halves, rtol=0, atol=0)

    def weight():
        made = torch.nn.Parameter(torch.from_numpy(SQUARE).cuda())
        made.grad = torch.from_numpy(2 * SQUARE).cuda()
        return made

    back = round_trip(weight())
    assert (type(back), back.requires_grad) == (torch.nn.Parameter, True)
    np.testing.assert_array_equal(elements(back.grad), 2 * SQUARE)

    store = DeviceStore({}, Limit(0))
    put(store, "x", weight().clone())
    assert store["x"].grad_fn is not None
    assert "autograd history" in store.staying()[0].cause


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
    for part in [
        lambda table: table,
        lambda table: table.iloc[1:3],
        lambda table: table.set_index("text"),
        lambda table: table.set_index(["n", "text"]).index,
        lambda table: table["text"],
    ]:
        back = round_trip(part(frame.copy()))
        assert type(back) is type(part(frame))
        assert_eq(back.to_pandas(), part(frame).to_pandas())


LAYOUTS = {"cupy": _cupy_layouts, "torch": _torch_layouts, "cudf": _cudf_layouts}


@libraries(*LAYOUTS)
def test_values_come_back_as_they_were(machine, library):
    require(library)
    machine(LAYOUTS[library])


@pytest.mark.gpu
def test_a_sparse_matrix_comes_back(on_host):
    require("cupy", "scipy")

    def main():
        import cupy
        from cupyx.scipy import sparse

        return round_trip(sparse.csr_matrix(cupy.asarray(SQUARE))).toarray().get()

    np.testing.assert_array_equal(on_host(main), SQUARE)


async def work_through(client, library, count):
    """Make ``count`` values, and check each of them twice."""
    futures = client.map(MAKE[library], range(count))
    await wait(futures)
    for _ in range(2):
        checks = client.map(is_ramp, futures, range(count), pure=False)
        assert await client.gather(checks) == [True] * count
    return futures


@libraries()
def test_default_allocators_survive_four_times_the_free_memory(machine, library):
    require(library)
    # A real driver takes memory of its own as work goes on.
    room = (128 if machine.simulator else 1024) * MiB

    async def main():
        use_gpu()
        assert is_ramp(MAKE[library](0), 0)  # a library's first use takes memory too
        allocate(ok(cu.cuMemGetInfo())[0] - room)
        async with in_process(plugins=[SpillPolicy()], memory_limit=0) as (
            client,
            worker,
        ):
            await work_through(client, library, 4 * room // NBYTES)
            assert worker.data.statistics().spill_bytes >= 3 * room

    machine(lambda: asyncio.run(main()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pool", "async"])
@libraries()
def test_a_failed_allocation_spills_on_demand(on_host, library, kind):
    require("rmm", library)

    async def main():
        routed = ["torch"] if library == "torch" else "auto"
        pool = RMMPool("512MiB", "512MiB", kind, libraries=routed)
        setup = GPUSetup(pool, SpillPolicy(None))
        async with in_process(plugins=[setup], nthreads=2, memory_limit=0) as (
            client,
            worker,
        ):
            await work_through(client, library, 1536 * MiB // NBYTES)
            assert worker.data.statistics().spill_bytes >= 1024 * MiB

    on_host(lambda: asyncio.run(main()))


@pytest.mark.gpu
def test_cudf_is_left_to_its_own_spilling(on_host):
    require("cudf")

    async def main():
        policy = SpillPolicy(cudf=True, cudf_statistics=1)
        setup = GPUSetup(RMMPool("512MiB", "512MiB"), policy)
        async with in_process(plugins=[setup], memory_limit=0) as (client, worker):
            await work_through(client, "cudf", 1536 * MiB // NBYTES)
            assert worker.data.statistics().spill_count == 0
            manager = sys.modules["cudf.core.buffer.spill_manager"].get_global_manager()
            nbytes, _ = manager.statistics.spill_totals["gpu", "cpu"]
            assert nbytes >= 1024 * MiB

    on_host(lambda: asyncio.run(main()))


ON_A_CPU = {"cupy": "numpy", "torch": "torch", "cudf": "pandas", "rmm": None}


def _look(value, seed):
    return library_of(value), on_device(value), is_ramp(value, seed)


@libraries(*ON_A_CPU)
def test_values_reach_a_cpu_worker_and_return(machine, cluster, library):
    require(library)
    for name, devices in [("gpu", None), ("cpu", [])]:
        setup = GPUSetup(DeviceAssignment(devices), SpillPolicy(NBYTES + MiB))
        env = setup.worker_options()["env"]
        cluster.worker("--name", name, "--preload", "dask_gpusetup", env=env)
    cluster.wait_for(2)
    client, scheduler = cluster.client, cluster.scheduler
    values = client.map(MAKE[library], range(2), workers=["gpu"])
    wait(values)  # one is spilled, and one on the device

    for seed, value in enumerate(values):
        found = client.submit(_look, value, seed, workers=["cpu"], pure=False)
        if ON_A_CPU[library] is None:
            with pytest.raises(TypeError, match="DeviceBuffer cannot be rebuilt"):
                found.result()
        else:
            assert found.result() == (ON_A_CPU[library], False, True)

    keys = [value.key for value in values]
    client.sync(scheduler.delete_worker_data, scheduler.aliases["gpu"], keys, "test")
    found = client.gather(client.map(_look, values, range(2), workers=["gpu"]))
    assert found == [(library, True, True)] * 2
