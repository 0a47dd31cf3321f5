"""CuPy, Numba, PyTorch and cuDF on the pool, with real kernels and streams."""

import asyncio
import sys

import pytest
from distributed import get_worker

from dask_gpusetup import RMMPool, SetupError
from tests.harness import in_process
from tests.simulator.calls import require

pytestmark = pytest.mark.gpu

ITEMS = 2**21
NBYTES = 8 * ITEMS


def in_pool():
    return get_worker().metrics["rmm"](None)["rmm-used"]


# Each sums ITEMS times `value`, and says how much of the pool was in use meanwhile.


def with_cupy(value):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.ones(ITEMS, "i8") * value
        return int(array.sum()), in_pool()


def with_numba(value):
    from numba import cuda

    @cuda.jit
    def fill(array, value):
        array[cuda.grid(1)] = value

    stream = cuda.stream()
    array = cuda.device_array(ITEMS, "i8", stream=stream)
    fill[ITEMS // 256, 256, stream](array, value)
    values = array.copy_to_host(stream=stream)
    stream.synchronize()
    return int(values.sum()), in_pool()


def with_torch(value):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.ones(ITEMS, dtype=torch.int64, device="cuda") * value
        return tensor.sum().item(), in_pool()


def with_cudf(value):
    import cudf
    import numpy as np

    frame = cudf.DataFrame(
        {"key": np.arange(ITEMS) % 7, "value": np.full(ITEMS, value)}
    )
    return int(frame.groupby("key")["value"].sum().sum()), in_pool()


WORK = {"cupy": with_cupy, "numba": with_numba, "torch": with_torch, "cudf": with_cudf}


@pytest.mark.parametrize("kind", ["pool", "async"])
@pytest.mark.parametrize("library", WORK)
def test_a_routed_library_computes_in_the_pool(on_host, library, kind):
    require("rmm", library)

    async def main():
        libraries = ["torch"] if library == "torch" else "auto"
        pool = RMMPool("256MiB", "1GiB", kind, libraries=libraries)
        async with in_process(plugins=[pool], nthreads=4) as (client, _):
            assert (library in sys.modules) == (library == "torch")
            total, used = await client.submit(WORK[library], 3)
            assert total == 3 * ITEMS
            assert used >= NBYTES

            # Blocks that one thread's stream has freed go to another's.
            results = await client.gather(client.map(WORK[library], range(32)))
            assert [total for total, _ in results] == [n * ITEMS for n in range(32)]

    on_host(lambda: asyncio.run(main()))


@pytest.mark.parametrize("library", ["cupy", "numba", "torch"])
def test_a_library_that_is_not_listed_stays_out(on_host, library):
    require("rmm", library)

    async def main():
        async with in_process(plugins=[RMMPool("64MiB", libraries=[])]) as (client, _):
            return await client.submit(WORK[library], 1)

    assert on_host(lambda: asyncio.run(main())) == (ITEMS, 0)


def test_what_cupy_has_cached_goes_to_the_pool(on_host):
    require("rmm", "cupy")

    async def main():
        import cupy

        cupy.empty(NBYTES, "u1")
        cache = cupy.get_default_memory_pool()
        before = cache.total_bytes()
        async with in_process(plugins=[RMMPool("64MiB")]):
            return before, cache.total_bytes()

    assert on_host(lambda: asyncio.run(main())) == (NBYTES, 0)


def test_torch_that_has_used_the_gpu_is_too_late(on_host):
    require("rmm", "torch")

    async def main():
        import torch

        tensor = torch.ones(8, device="cuda")
        async with in_process() as (client, _):
            with pytest.raises(SetupError, match="torch cannot be routed"):
                await client.register_plugin(RMMPool("64MiB", libraries=["torch"]))
        return tensor.sum().item()

    assert on_host(lambda: asyncio.run(main())) == 8


def test_a_tensor_is_never_freed_into_a_pool_that_it_is_not_from(on_host):
    require("rmm", "torch")

    async def main():
        pool = RMMPool("64MiB", libraries=["torch"])
        async with in_process() as (client, _):
            await client.register_plugin(pool, name="pool")
            await client.unregister_worker_plugin("pool")
            tensor = sys.modules["torch"].ones(ITEMS, device="cuda")
            with pytest.raises(SetupError, match="still in use"):
                await client.register_plugin(pool, name="pool")
            del tensor
            await client.register_plugin(pool, name="pool")
            return await client.submit(with_torch, 1)

    total, used = on_host(lambda: asyncio.run(main()))
    assert total == ITEMS
    assert used >= NBYTES
