"""Whose requests are kept undecoded, in a process that has more than one worker."""

import numpy as np
from distributed import Worker

from dask_gpusetup import SpillPolicy
from tests.harness import LOOPBACK, MiB
from tests.pieces.test_spill_policy import worker_with
from tests.store.arrays import checksum, expected, numba_array
from tests.store.simulated import gpu_process, on_gpu

__all__ = ["gpu_process"]


class Named:
    """Its pickle has the sign of CuPy's data, and it holds none."""

    def __init__(self):
        self.name, self.array = "cupy._core.core", np.arange(3)


@on_gpu
async def test_a_connection_that_is_older_than_the_piece_is_read_too():
    async with worker_with() as (client, worker):
        await client.scatter(1, direct=True)
        await client.register_plugin(SpillPolicy(8 * MiB))
        future = await client.scatter(numba_array(1), direct=True)
        assert worker.data.is_spilled(future.key)
        assert await client.submit(checksum, future) == expected(1)


@on_gpu
async def test_a_stock_neighbour_and_a_false_sign_change_no_value():
    async with (
        worker_with(plugins=[SpillPolicy(8 * MiB)]) as (client, worker),
        Worker(client.scheduler.address, dashboard=False, **LOOPBACK) as stock,
    ):
        for each in (stock, worker):
            future = await client.scatter(Named(), workers=each.address, hash=False)
            assert each.data[future.key].array.tolist() == [0, 1, 2]
            assert (await future).name == Named().name
