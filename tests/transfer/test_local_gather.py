"""A task that gathers values of its own worker."""

import threading

import pytest
from distributed import Client, Future, get_worker, wait, worker_client

from dask_gpusetup import SpillPolicy
from tests.pieces.test_spill_policy import fill, until, worker_with
from tests.store.arrays import MiB, checksum, expected, numba_array
from tests.store.simulated import gpu_process, on_gpu
from tests.transfer.blocked import answers, blocked

__all__ = ["gpu_process"]

#: The worker is in the test's own process, and tasks refer to this module by name.
READY, GO = threading.Event(), threading.Event()


def gather_when_told(names):
    keys = names.split()  # as one string, or Dask would pass the values
    with worker_client() as client:
        futures = [Future(key, client) for key in keys]
        for future in futures:
            client._send_to_scheduler({"op": "report-key", "key": future.key})
        wait(futures)
        READY.set()
        assert GO.wait(120)
        values = client.gather({"all": futures})["all"]
    store = get_worker().data
    assert all(value is store[key] for key, value in zip(keys, values, strict=True))
    return list(map(checksum, values[:-1])), values[-1]


@on_gpu
async def test_the_loop_answers_while_spilled_values_wait_for_a_kernel():
    async with worker_with(SpillPolicy(8 * MiB)) as (client, worker):
        futures = [*await fill(client, 3), client.submit(dict)]
        await wait(futures)
        task = client.submit(gather_when_told, " ".join(f.key for f in futures))
        await until(READY.is_set)
        await worker.data.in_thread(worker.data.spill_on_demand, 2**40)
        assert worker.data.is_spilled(futures[0].key)
        with blocked(0) as release:
            GO.set()
            await answers(client)
            assert release()
        assert await task == ([expected(i) for i in range(3)], {})


def gather_beside_failure(errors):
    with worker_client() as client:
        futures = [client.submit(numba_array, 1), client.submit(divmod, 1, 0)]
        return list(map(checksum, client.gather(futures, errors=errors)))


@on_gpu
async def test_errors_are_raised_or_skipped_as_on_stock_dask():
    stock = Client._gather
    async with worker_with(SpillPolicy(0)) as (client, _):
        assert await client.submit(gather_beside_failure, "skip") == [expected(1)]
        with pytest.raises(ZeroDivisionError):
            await client.submit(gather_beside_failure, "raise")
    assert Client._gather is stock
